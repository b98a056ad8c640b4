import re
from datetime import timedelta
from uuid import UUID

import pytest
from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from access.models import User
from audiences.models import Delivery, Subscription
from audiences.subscriptions import signed_link
from jobs.models import Job
from pipeline.drain import drain_once
from tests.support.pages import browsing
from tests.support.recent import recent_run

RUNS = "/ingest/v1/etl/runs"


def subjects(mailbox):
    return sorted(mail["Subject"] for mail in mailbox.mails)


def job_id(api, name):
    return next(job["id"] for job in api.list("jobs/") if job["name"] == name)


@pytest.fixture
def reader(api):
    return api.user("viewer", all_domains=True)


def test_a_subscriber_gets_each_message_once(api, etl, reader, mailbox):
    api.push_job(etl, "orders", tags=["tier:gold"])
    reader.create("subscriptions/", report="fail", jobs=[job_id(api, "orders")], channels=["email"])
    reader.create("subscriptions/", report="fail", tags=["Tier:Gold"])
    event = recent_run("orders", tasks={"load": "failed"}, error="Duplicate key")
    api.push_runs(etl, event, event, recent_run("other"))
    api.push_runs(etl, event)
    (mail,) = mailbox.to(reader.account["email"])
    assert all(
        word in mail.get_body(["plain"]).get_content() for word in ("Fail: orders", "load", "Duplicate key")
    )


def test_the_admin_does_not_link_to_the_page_of_another_users_subscription(admin_client, reader):
    pk = reader.create("subscriptions/", report="fail")["id"]
    page = admin_client.get(f"/admin/audiences/subscription/{pk}/change/")
    assert page.status_code == 200 and f'href="/subscriptions/{pk}/"' not in page.text


def test_a_run_that_turns_green_after_its_end_is_a_success_once(api, etl, reader, mailbox):
    for report in ("fail", "success"):
        reader.create("subscriptions/", report=report, integration=etl["id"])
    failed = recent_run("orders")
    green = {**failed, "status": "success", "event_time": timezone.now().isoformat()}
    for event in (failed, green, green):
        api.push_runs(etl, event)
    assert subjects(mailbox) == ["Fail: orders", "Success: orders"]


def test_a_platform_covers_its_later_jobs_and_narrows_tags(api, etl, reader, mailbox):
    other = api.integration()
    reader.create("subscriptions/", report="fail", integration=etl["id"])
    reader.create("subscriptions/", report="success", integration=other["id"], tags=["gold"])
    for integration, job in ((etl, "here"), (other, "there")):
        api.push_job(integration, job, tags=["gold"])
        api.push_runs(integration, recent_run(job), recent_run(job, "success"))
    assert subjects(mailbox) == ["Fail: here", "Success: there"]


def test_a_subscription_whose_jobs_are_gone_covers_nothing(api, etl, reader, mailbox):
    api.push_job(etl, "orders")
    subscription = reader.create("subscriptions/", report="fail", jobs=[job_id(api, "orders")])
    Job.objects.all().delete()
    reader.patch(f"subscriptions/{subscription['id']}/", paused=False)
    api.push_runs(etl, recent_run("other"))
    assert mailbox.mails == []


def test_resuming_brings_no_backlog(api, etl, reader, mailbox):
    path = f"subscriptions/{reader.create('subscriptions/', report='fail', paused=True)['id']}/"
    missed = recent_run("while-paused")
    api.push_runs(etl, missed)
    api.expect(202, "POST", RUNS, {"events": [recent_run("still-in-the-inbox")]}, key=etl["key"])
    reader.patch(path, paused=False)
    api.push_runs(etl, missed, recent_run("afterwards"))
    reader.expect(204, "DELETE", path)
    api.push_runs(etl, recent_run("unsubscribed"))
    assert subjects(mailbox) == ["Fail: afterwards"]


def test_the_window_counts_back_from_arrival(api, etl, reader, mailbox, wait):
    reader.create("subscriptions/", report="fail")
    events = [recent_run(f"{hours}-hours", at=timezone.now() - timedelta(hours=hours)) for hours in (11, 13)]
    api.expect(202, "POST", RUNS, {"events": events}, key=etl["key"])
    wait(days=2)
    assert subjects(mailbox) == ["Fail: 11-hours"]


def test_people_get_messages_only_about_what_they_may_still_see(api, etl, mailbox):
    domain = api.create("domains/", name="finance", integrations=[etl["id"]])
    stays, leaves, deactivated = people = [api.user("viewer", domains=[domain["id"]]) for _ in range(3)]
    for person in people:
        person.create("subscriptions/", report="fail")
    api.push_runs(etl, recent_run("first"))
    api.patch(f"users/{leaves.account['id']}/", domains=[])
    api.patch(f"users/{deactivated.account['id']}/", is_active=False)
    api.push_runs(etl, recent_run("second"))
    api.push_runs(api.integration(), recent_run("elsewhere"))
    assert [len(mailbox.to(person.account["email"])) for person in people] == [2, 1, 1]
    stays.expect(400, "POST", "subscriptions/", {"report": "fail", "jobs": [job_id(api, "elsewhere")]})


def test_subscriptions_are_personal(api, reader):
    path = f"subscriptions/{reader.create('subscriptions/', report='fail')['id']}/"
    other = api.user("editor", all_domains=True)
    assert other.list("subscriptions/") == []
    other.expect(404, "PATCH", path, {"paused": True})


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"report": "nothing"}, "does not exist"),
        ({"report": {"a": 1}}, "report"),
        ({"channels": []}, "one or more"),
        ({"channels": ["pagerduty"]}, "valid choice"),
        ({"channels": ["sms"]}, "phone number"),
        ({"jobs": ["x"]}, "UUID"),
        ({"jobs": ["x"] * 1001}, "at most 1,000"),
        ({"tags": "gold"}, "list"),
    ],
)
def test_bad_input_is_refused_with_its_cause(reader, fields, cause):
    assert cause in str(reader.expect(400, "POST", "subscriptions/", {"report": "fail", **fields}))


def test_the_signed_link_acts_only_on_a_post(api, etl, reader, mailbox):
    reader.create("subscriptions/", report="fail")
    api.push_runs(etl, recent_run("orders"))
    link, stranger = mailbox.mails[0]["List-Unsubscribe"].strip(" <>"), Client(enforce_csrf_checks=True)

    def paused():
        return [subscription["paused"] for subscription in reader.list("subscriptions/")]

    assert "Unsubscribe" in stranger.get(link, {"do": "unsubscribe"}).text
    assert stranger.post(re.sub(r"/link/.", "/link/f", link), {"do": "unsubscribe"}).status_code == 404
    assert paused() == [False]
    stranger.post(link, {"do": "pause"})
    assert paused() == [True]
    stranger.post(link, {"do": "resume"})
    assert paused() == [False]
    stranger.post(link, {"List-Unsubscribe": "One-Click"})
    assert paused() == []
    assert "has ended" in stranger.get(link).text


def test_the_pages_subscribe_edit_and_pause(api, etl, reader, client):
    api.push_job(etl, "orders", tags=["gold"])
    api.push_job(etl, "billing")
    orders = job_id(api, "orders")
    client.force_login(User.objects.get(pk=reader.account["id"]))
    assert re.search(rf'value="{orders}" checked', client.get(f"/subscriptions/add/?jobs={orders}").text)
    found = client.get("/subscriptions/interfaces/", {"q": "bil", "tags": "gold"}).text
    assert ("billing" in found, "gold" in found, "orders" in found) == (True, True, False)
    form = {"reports": ["fail", "sla_miss"], "jobs": [orders], "channels": ["email"]}
    assert "phone number" in client.post("/subscriptions/add/", {**form, "channels": ["sms"]}).text
    client.post("/subscriptions/add/", form)
    late, fail = reader.list("subscriptions/")
    assert (late["report"], fail["report"], fail["jobs"]) == ("sla_miss", "fail", [orders])
    client.post(f"/subscriptions/{late['id']}/act/", {"do": "unsubscribe"})
    client.post(f"/subscriptions/{fail['id']}/", {"reports": "success", "tags": "gold", "channels": "email"})
    assert "Paused" in client.post(f"/subscriptions/{fail['id']}/act/", {"do": "pause"}, follow=True).text
    assert reader.list("subscriptions/") == [
        {**fail, "report": "success", "jobs": [], "tags": ["gold"], "paused": True}
    ]


def test_more_subscribers_and_events_take_no_more_queries(api, etl):
    counts = []
    for size in (1, 6):
        for _ in range(size):
            api.user("viewer", all_domains=True).create("subscriptions/", report="fail")
        api.push_runs(etl, recent_run("warm-up"))
        api.expect(
            202,
            "POST",
            RUNS,
            {"events": [recent_run(f"job-{size}-{n}") for n in range(size)]},
            key=etl["key"],
        )
        with CaptureQueriesContext(connection) as queries:
            drain_once()
        # Whether the time of the last push is stored depends on the clock.
        counts.append(sum('SET "last_push_at"' not in query["sql"] for query in queries))
    assert counts[0] == counts[1]


def link_in(mail):
    return mail["List-Unsubscribe"].strip(" <>")


def test_a_repeated_subscription_is_not_made_twice(api, etl, reader):
    api.push_job(etl, "orders")
    wish = {"report": "fail", "jobs": [job_id(api, "orders")]}
    first = reader.create("subscriptions/", **wish, paused=True)
    second = reader.create("subscriptions/", **wish, integration=etl["id"])
    assert (second["id"], second["paused"]) == (first["id"], False)
    assert "already" in second["warnings"][0]
    form = {"reports": ["fail"], "channels": ["email"], "jobs": wish["jobs"]}
    assert (
        "You had this subscription already"
        in browsing(reader).post("/subscriptions/add/", form, follow=True).text
    )
    assert len(reader.list("subscriptions/")) == 1

    wider = reader.create("subscriptions/", report="fail")
    assert "already sends Fail for some of these jobs" in wider["warnings"][0]
    assert "already have" in str(reader.expect(400, "PATCH", f"subscriptions/{wider['id']}/", wish))
    assert reader.create("subscriptions/", report="success", tags=["typo"])["warnings"] == [
        "No job that you can see has the tag typo."
    ]


def test_unsubscribing_stops_every_subscription_that_sent_the_mail(api, etl, reader, mailbox):
    api.push_job(etl, "orders", tags=["gold"])
    for interfaces in ({"jobs": [job_id(api, "orders")]}, {"tags": ["gold"]}, {"tags": ["other"]}):
        reader.create("subscriptions/", report="fail", **interfaces)
    api.push_runs(etl, recent_run("orders"))
    page = Client().post(link_in(mailbox.mails[0]), {"List-Unsubscribe": "One-Click"})
    assert "You still get Fail through 1 other subscription." in page.text
    api.push_runs(etl, recent_run("orders"))
    assert len(mailbox.mails) == 1
    assert [own["tags"] for own in reader.list("subscriptions/")] == [["other"]]


@pytest.mark.parametrize("route", ["link", "page", "api"])
def test_unsubscribing_ends_stored_repeats_and_waiting_mail(api, etl, reader, mailbox, route):
    pk = reader.create("subscriptions/", report="fail")["id"]
    Subscription.objects.create(
        **Subscription.objects.values("user_id", "report_id", "covers_all", "channels").get()
    )
    api.expect(202, "POST", RUNS, {"events": [recent_run("orders")]}, key=etl["key"])
    drain_once()
    assert Delivery.objects.filter(state="pending").count() == 1
    if route == "link":
        Client().post(signed_link([UUID(pk)], ""), {"do": "unsubscribe"})
    elif route == "page":
        browsing(reader).post(f"/subscriptions/{pk}/act/", {"do": "unsubscribe"})
    else:
        reader.expect(204, "DELETE", f"subscriptions/{pk}/")
    api.push_runs(etl, recent_run("orders"))
    assert mailbox.mails == []


def test_a_link_ends_with_the_address_that_it_was_sent_to(api, etl, reader, mailbox):
    reader.create("subscriptions/", report="fail")
    api.push_runs(etl, recent_run("orders"))
    api.patch(f"users/{reader.account['id']}/", email="new@example.com")
    page = Client().post(link_in(mailbox.mails[0]), {"do": "unsubscribe"})
    assert (page.status_code, "Unsubscribed" in page.text) == (410, False)
    api.push_runs(etl, recent_run("orders"))
    (mail,) = mailbox.to("new@example.com")
    assert "Unsubscribed" in Client().post(link_in(mail), {"do": "unsubscribe"}).text
