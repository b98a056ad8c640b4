import re
from datetime import timedelta

import pytest
import time_machine
from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from pipeline.deadlines.lost_runs import end_lost_runs
from pipeline.drain import drain_once
from pipeline.models import Pulse
from tests.support.samples import dbt_artifacts

FINANCE, MARKETING = "finance@example.com", "marketing@example.com"
PROGRESS = "/ingest/v1/dbt/progress"


@pytest.fixture
def mixed():
    return dbt_artifacts("11_mixed")


def invocation(artifacts):
    at = timezone.now().isoformat()
    return {"id": artifacts["run_results"]["metadata"]["invocation_id"], "started_at": at, "at": at}


def progress(artifacts, *words):
    results = [r for r in artifacts["run_results"]["results"] if any(w in r["unique_id"] for w in words)]
    told = {"invocation": invocation(artifacts), "results": results, "excerpt": artifacts["manifest"]}
    return {"job": "nightly", "project": "shop", **told}


def end(api, dbt, artifacts):
    api.push_dbt(dbt, artifacts, invocation=invocation(artifacts), ending={"failed": True})


def subjects(outbox, address):
    return [mail.subject for mail in outbox if mail.to == [address]]


def link_in(mail):
    return re.search(r"/owners/preferences/\S+", mail.body)[0]


def test_notices_are_off_until_an_admin_enables_them(api, dbt, mixed, mailoutbox):
    assert api.get("settings/")["model_notifications"] == []
    api.push_dbt(dbt, mixed)
    assert mailoutbox == []
    assert api.user("editor", all_domains=True).request("PATCH", "settings/", {}).status_code == 403
    for bad in (["failed"], "fails", None, [["fails"]]):
        assert "model_notifications" in api.expect(400, "PATCH", "settings/", {"model_notifications": bad})
    assert api.patch("settings/", model_notifications=["fails"])["model_notifications"] == ["fails"]


def test_an_owner_gets_the_first_result_then_nothing_then_one_list(api, dbt, mixed, mailoutbox):
    api.patch("settings/", model_notifications=["fails", "warning"])
    api.push(dbt, PROGRESS, progress(mixed, "seed.", "model.shop.payments_eur"))
    assert [mail.subject for mail in mailoutbox] == ["payments_eur failed in nightly"]
    assert "Binder Error" in mailoutbox[0].body

    api.push(dbt, PROGRESS, progress(mixed, "unique_orders", "model.shop.payments_eur"))
    assert len(mailoutbox) == 1

    end(api, dbt, mixed)
    api.push_dbt(dbt, mixed)
    api.push(dbt, PROGRESS, progress(mixed, "shop.customers_history"))
    assert subjects(mailoutbox, FINANCE) == ["payments_eur failed in nightly", "nightly ended: 3 failed"]
    assert subjects(mailoutbox, MARKETING) == ["nightly ended: 1 failed, 1 warned"]
    assert all("payments_eur" not in mail.body for mail in mailoutbox if mail.to == [MARKETING])


@pytest.mark.parametrize("batch_weight", [1, 10**6])
def test_a_result_just_before_the_end_is_two_mails_in_order(
    api, dbt, mixed, mailoutbox, monkeypatch, batch_weight
):
    monkeypatch.setattr("pipeline.turns.MAX_WEIGHT", dict.fromkeys(["sqlite", "postgresql"], batch_weight))
    api.patch("settings/", model_notifications=["warning"])
    api.expect(202, "POST", PROGRESS, progress(mixed, "segment_is_known"), key=dbt["key"])
    with time_machine.travel(timezone.now(), tick=False) as clock:
        end(api, dbt, mixed)
        clock.shift(2)
        api.settle()
    assert [mail.subject for mail in mailoutbox] == [
        "segment_is_known warned in nightly",
        "nightly ended: 1 warned",
    ]


@pytest.mark.parametrize(
    ("statuses", "finance", "marketing"),
    [
        (["fails"], ["3 failed"], ["1 failed"]),
        (["warning"], [], ["1 warned"]),
        (["success", "fails"], ["3 failed, 2 succeeded"], ["1 failed, 6 succeeded"]),
    ],
)
def test_imported_artifacts_send_the_list_alone(api, dbt, mixed, mailoutbox, statuses, finance, marketing):
    api.patch("settings/", model_notifications=statuses)
    api.push_dbt(dbt, mixed)
    for address, tallies in ((FINANCE, finance), (MARKETING, marketing)):
        assert subjects(mailoutbox, address) == [f"nightly ended: {tally}" for tally in tallies]


def test_each_address_counts_once_and_a_bad_one_blocks_nobody(api, dbt, mixed, mailoutbox, admin_client):
    api.patch("settings/", model_notifications=["fails"])
    groups = mixed["manifest"]["groups"]
    groups["group.shop.finance"]["owner"]["email"] = ["Both@Example.com", "<b>nobody", FINANCE]
    groups["group.shop.marketing"]["owner"]["email"] = "both@example.com"
    api.push_dbt(dbt, mixed)
    assert sorted((*mail.to, mail.subject) for mail in mailoutbox) == [
        ("both@example.com", "nightly ended: 4 failed"),
        (FINANCE, "nightly ended: 3 failed"),
    ]
    assert [group["bad_addresses"] for group in api.list("dbt-groups/?is_sound=false")] == [["<b>nobody"]]
    assert "&lt;b&gt;nobody" in admin_client.get("/owners/").text


def test_a_masked_address_is_listed_as_bad_and_blocks_nobody(api, dbt, mixed, mailoutbox):
    api.patch("settings/", model_notifications=["fails"])
    mixed["manifest"]["groups"]["group.shop.marketing"]["owner"]["email"] = "***@example.com"
    api.push_dbt(dbt, mixed)
    assert [mail.to for mail in mailoutbox] == [[FINANCE]]
    (group,) = api.list("dbt-groups/?is_sound=false")
    assert group["bad_addresses"] == ["***@example.com"]


def test_a_test_without_a_group_goes_to_the_owners_of_its_models(api, dbt, mailoutbox):
    api.patch("settings/", model_notifications=["fails"])
    api.push_dbt(dbt, dbt_artifacts("08_tests_without_group"))
    bodies = {mail.to[0]: mail.body for mail in mailoutbox}
    assert "revenue_matches_payments" in bodies[FINANCE]
    assert "counts_each_click_once" in bodies[MARKETING]
    assert [row["name"] for row in api.list("unowned-failures/")] == ["source_not_null_raw_refunds_order_id"]


def test_a_failure_is_listed_as_unowned_until_it_has_an_owner(api, dbt, admin_client):
    broken = dbt_artifacts("03_model_error")
    broken["manifest"]["groups"]["group.shop.finance"]["owner"]["email"] = None
    api.push_dbt(dbt, broken)
    assert [(row["name"], row["group"]) for row in api.list("unowned-failures/")] == [
        ("payments_eur", "finance")
    ]
    assert "No address" in admin_client.get("/owners/").text
    stranger = api.user("viewer")
    assert stranger.list("unowned-failures/") == stranger.list("dbt-groups/") == []

    api.push_dbt(dbt, dbt_artifacts("06_test_warning"))
    assert api.list("unowned-failures/") == api.list("dbt-groups/?is_sound=false") == []


def test_a_run_that_goes_silent_fails_and_gets_its_list(api, dbt, mixed, mailoutbox):
    api.patch("settings/", model_notifications=["fails"])
    began = timezone.now()
    Pulse.objects.create(name="drain", at=began + timedelta(days=1), steady_since=began - timedelta(days=1))
    with time_machine.travel(began, tick=False) as clock:
        api.push(dbt, PROGRESS, progress(mixed, "model.shop.payments_eur"))
        for minutes, status in ((4, "in_progress"), (4, "in_progress"), (6, "failed")):
            api.push(dbt, PROGRESS, progress(mixed))
            clock.shift(timedelta(minutes=minutes))
            end_lost_runs()
            api.settle()
            assert [run["status"] for run in api.list("runs/")] == [status]
        end(api, dbt, mixed)
    assert subjects(mailoutbox, FINANCE) == [
        "payments_eur failed in nightly",
        "nightly stopped early: 1 failed",
    ]


def test_an_owner_chooses_statuses_from_the_link(api, dbt, mixed, mailoutbox):
    api.patch("settings/", model_notifications=["fails", "warning"])
    api.push_dbt(dbt, mixed)
    link = link_in(next(mail for mail in mailoutbox if mail.to == [MARKETING]))
    browser = Client(enforce_csrf_checks=True)

    def next_run_tells(environment):
        mailoutbox.clear()
        api.push_dbt(dbt, mixed, environment=environment)
        assert len(subjects(mailoutbox, FINANCE)) == 1
        return [subject.partition(": ")[2] for subject in subjects(mailoutbox, MARKETING)]

    assert 'value="success"' not in browser.get(f"{link}?List-Unsubscribe=One-Click&save=").text
    browser.post(link)
    assert next_run_tells("a") == ["1 failed, 1 warned"]
    browser.post(link, {"save": "", "statuses": ["warning", "success"]})
    assert next_run_tells("b") == ["1 warned"]
    browser.post(link, {"List-Unsubscribe": "One-Click"})
    api.patch("settings/", model_notifications=["fails", "warning", "success"])
    assert next_run_tells("c") == []
    assert browser.get(link.replace("/preferences/", "/preferences/x")).status_code == 404


def test_only_an_admin_changes_the_setting_on_the_page(api, admin_client, client, django_user_model):
    client.force_login(django_user_model.objects.get(pk=api.user("editor", all_domains=True).account["id"]))
    assert "An admin can change this" in client.get("/notifications/").text
    assert client.post("/owners/statuses/", {"statuses": ["success"]}).status_code == 403
    for statuses in (["fails"], ["nonsense"]):
        admin_client.post("/owners/statuses/", {"enabled": "on", "statuses": statuses})
        assert api.get("settings/")["model_notifications"] == ["fails"]
    admin_client.post("/owners/statuses/", {"statuses": ["fails"]})
    assert api.get("settings/")["model_notifications"] == []


def test_turning_notices_off_keeps_their_statuses_for_the_page(api, admin_client):
    for statuses in (["warning", "success"], [], []):
        api.patch("settings/", model_notifications=statuses)
    boxes = re.findall(r'<input[^>]*name="statuses"[^>]*>', admin_client.get("/notifications/").text)
    assert [re.search(r'value="(\w+)"', box)[1] for box in boxes if "checked" in box] == [
        "warning",
        "success",
    ]
    assert api.get("settings/")["model_notifications"] == []


def test_queries_do_not_grow_with_owners(api, dbt, mixed):
    api.patch("settings/", model_notifications=["fails"])
    counts = []
    for owners in (1, 2, 40):
        emails = [f"owner{owners}-{number}@example.com" for number in range(owners)]
        mixed["manifest"]["groups"]["group.shop.finance"]["owner"]["email"] = emails
        api.expect(202, "POST", "/ingest/v1/dbt/artifacts", {"job": f"job {owners}", **mixed}, key=dbt["key"])
        with CaptureQueriesContext(connection) as queries:
            drain_once()
        api.settle()
        counts.append(len(queries))
    assert counts[2] <= counts[1]
