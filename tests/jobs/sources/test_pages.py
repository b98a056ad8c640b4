import re

import pytest
from django.db import connection
from django_q.models import Schedule

from access.models import Key, User
from jobs.models import Integration
from jobs.sources import TYPE_LABELS
from tests.support.driver import run_event

AIRFLOW = {"url": "https://airflow.example.com", "username": "reader", "password": "hunter2-hunter2"}
KEY = re.compile(r"[0-9a-f]{32}:[0-9a-f]{56}")


def form(name="prod", **connection):
    return {"name": name, **{f"connection-{field}": value for field, value in connection.items()}}


@pytest.mark.parametrize("kind", TYPE_LABELS)
def test_adding_shows_the_key_once(admin_client, kind):
    assert f'href="{kind}/"' in admin_client.get("/integrations/add/").text
    assert admin_client.get(f"/integrations/add/{kind}/").status_code == 200
    page = admin_client.post(f"/integrations/add/{kind}/", form(), follow=True)

    assert KEY.search(page.text) and "Waiting for the first event" in page.text
    assert not KEY.search(admin_client.get(Integration.objects.get(type=kind).get_absolute_url()).text)


def test_the_status_turns_green_at_the_first_event(admin_client, api, etl):
    api.push_runs(etl, run_event("orders"))
    assert "Receiving" in admin_client.get(f"/integrations/{etl['id']}/status/").text
    assert "Receiving" in admin_client.get("/integrations/").text


def test_replacing_the_key_ends_the_old_one(admin_client, api, etl):
    page = admin_client.post(f"/integrations/{etl['id']}/key/", follow=True)
    api.expect(401, "POST", "/ingest/v1/etl/runs", {"events": [run_event("orders")]}, key=etl["key"])
    api.push_runs({"key": KEY.search(page.text)[0]}, run_event("orders"))


def test_secrets_are_encrypted_and_never_shown(admin_client, api):
    created = api.integration("airflow", connection=AIRFLOW)
    assert created["connection"] == {"url": AIRFLOW["url"], "username": "reader", "version": "3"}
    for path in ("", "edit/"):
        assert "hunter2" not in admin_client.get(f"/integrations/{created['id']}/{path}").text
    with connection.cursor() as cursor:
        cursor.execute("SELECT settings FROM jobs_integration")
        assert "hunter2" not in cursor.fetchone()[0]
    assert api.user("viewer", all_domains=True).get(f"integrations/{created['id']}/")["connection"] is None


def test_a_new_address_needs_the_secret_again(admin_client, api):
    path = f"integrations/{api.integration('airflow', connection=AIRFLOW)['id']}/"
    moved = {"url": "https://elsewhere.example.com", "username": "reader"}

    assert "address has changed, so enter the" in str(api.expect(400, "PATCH", path, {"connection": moved}))
    assert "address has changed, so enter the" in admin_client.post(f"/{path}edit/", form(**moved)).text
    assert admin_client.post(f"/{path}edit/", form(url=AIRFLOW["url"], username="other")).status_code == 302
    assert Integration.objects.get().settings == {**AIRFLOW, "username": "other", "version": "3"}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"type": "dbt-core"}, "cannot change"),
        ({"every_minutes": 0}, "greater than or equal to 1"),
        ({"connection": {"url": "file:///etc/passwd", "token": "t"}}, "starts with https://"),
        ({"connection": {"url": "https://a:b@example.com", "token": "t"}}, "without a user name"),
        ({"connection": {"url": "https://example.com:port", "token": "t"}}, "url"),
        ({"connection": {"url": "https://example.com"}}, "Give username and password, or token"),
        ({"connection": {**AIRFLOW, "pasword": "x"}}, "pasword"),
    ],
)
def test_bad_edits_name_their_cause(api, fields, cause):
    assert cause in str(api.expect(400, "PATCH", f"integrations/{api.integration('airflow')['id']}/", fields))


def test_the_schedule_follows_the_connection(api):
    path = f"integrations/{api.integration('airflow', connection=AIRFLOW)['id']}/"
    assert Schedule.objects.get().minutes == 60
    assert (
        api.expect(200, "PATCH", path, {"every_minutes": 1})["every_minutes"]
        == Schedule.objects.get().minutes
        == 1
    )

    assert api.expect(200, "PATCH", path, {"connection": None})["every_minutes"] is None
    assert not Schedule.objects.exists()
    assert "no connection" in str(api.expect(400, "POST", f"{path}collect/"))


def test_deleting_removes_the_key_and_the_schedule_unless_a_monitor_needs_it(api, hook):
    integration = api.integration("airflow", connection=AIRFLOW)
    monitor = api.monitor(integration, hook)
    api.expect(409, "DELETE", f"integrations/{integration['id']}/")
    assert Schedule.objects.exists()

    api.expect(204, "DELETE", f"monitors/{monitor['id']}/")
    api.expect(204, "DELETE", f"integrations/{integration['id']}/")
    assert not Schedule.objects.exists() and not Key.objects.filter(user=None).exists()


@pytest.mark.parametrize("action", ["key", "test", "collect"])
def test_only_admins_act_on_an_integration(api, client, action):
    path = f"integrations/{api.integration('airflow', connection=AIRFLOW)['id']}/"
    editor = api.user("editor", all_domains=True)
    editor.expect(403, "POST", f"{path}{action}/")
    api.user("editor").expect(404, "POST", f"{path}{action}/")
    client.force_login(User.objects.get(pk=editor.account["id"]))
    assert client.post(f"/{path}{action}/").status_code == 403
    assert "OPENLINEAGE" not in client.get(f"/{path}").text


def test_a_new_address_does_not_drop_an_optional_secret_silently(api):
    connection = {"url": "http://127.0.0.1:9", "account_id": "1", "token": "first", "webhook_secret": "signs"}
    path = f"integrations/{api.integration('dbt-cloud', connection=connection)['id']}/"
    moved = {"url": "http://127.0.0.1:9/other", "token": "second"}
    assert "enter the webhook_secret again" in str(api.expect(400, "PATCH", path, {"connection": moved}))
    api.patch(path, connection={**moved, "webhook_secret": None})


def test_a_setting_has_a_largest_length(api):
    for name in ("url", "password"):
        body = {
            "name": "long",
            "type": "airflow",
            "connection": {**AIRFLOW, name: AIRFLOW[name] + "x" * 20_000},
        }
        [error] = api.expect(400, "POST", "integrations/", body)["connection"]
        assert error == f"{name}: Give at most 20,000 characters"
