"""The management API refuses a key that it would drop, and takes back what it gave."""

from tests.access.world import build_world
from tests.support.driver import run_event


def operations(api, method):
    paths = api.get("schema/?format=json")["paths"]
    return [path for path, own in paths.items() if "requestBody" in own.get(method, {})]


def test_every_body_refuses_an_unknown_key_and_takes_back_its_own_reply(api, receiver):
    build_world(api, receiver)
    api.create("subscriptions/", report="fail")
    tried, wrong = 0, []
    for method in ("post", "patch"):
        for route in operations(api, method):
            path = route.replace("{kind}", "monitors")
            if "{id}" in path:
                rows = path.partition("{id}")[0].replace("grants/", "")
                paths = [path.replace("{id}", row["id"]) for row in api.list(rows)]
                assert paths, route
            else:
                paths = [path]
            refusal = api.request(method.upper(), paths[0], {"misspelt": 1})
            if refusal.status_code != 400 or "misspelt" not in refusal.text:
                wrong.append((method, route, refusal.text))
            for each in paths if method == "patch" else ():
                shown = api.get(each)
                reply = api.request("PATCH", each, shown)
                if reply.status_code != (409 if shown.get("namespace") else 200):
                    wrong.append((route, reply.text))
            tried += 1
    assert wrong == []
    assert tried > 30


def test_the_refusal_names_the_key_and_the_nearest(api, etl, hook):
    body = {"name": "All", "integration": etl["id"]}
    assert api.expect(400, "POST", "monitors/", {**body, "audience": [hook["id"]]}) == {
        "audience": ["There is no key 'audience'. Did you mean 'audiences'?"]
    }
    nested = [hook["id"], {"audience": hook["id"], "escalate_after": 5}]
    assert list(api.expect(400, "POST", "monitors/", {**body, "audiences": nested})) == [
        "audiences[1].escalate_after"
    ]
    for field, value in {"selection": {"all_jobs": True, "jbos": []}, "grouping": {"jbos": 1}}.items():
        assert "jbos" in str(api.expect(400, "POST", "monitors/", {**body, field: value}))
    assert "jbos" in str(api.expect(400, "POST", "backtests/", {"monitor": {**body, "jbos": 1}}))
    assert api.list("monitors/") == []


def test_keys_inside_settings_are_refused_too(api):
    mail = {"channel": "email", "target": "a@example.com"}
    for path, body in [
        ("audiences/", {"recipients": [{**mail, "misspelt": 1}]}),
        ("audiences/", {"recipients": [{**mail, "options": {"misspelt": 1}}]}),
        ("integrations/", {"type": "airflow", "connection": {"url": "http://127.0.0.1:1", "misspelt": 1}}),
        ("warehouses/", {"type": "postgres", "settings": {"host": "127.0.0.1", "misspelt": 1}}),
    ]:
        assert "misspelt" in str(api.expect(400, "POST", path, {"name": "New", **body})), body


def test_intake_refuses_no_unknown_key(api, etl):
    api.push(etl, "/ingest/v1/etl/runs", {"events": [run_event("load", novel={"a": 1})], "novel": 1})
    assert len(api.list("failures/")) == 1


def test_an_alert_sent_back_as_read_changes_only_what_was_edited(api, etl, hook):
    first, _ = api.monitor(etl, hook), api.monitor(etl, hook)
    api.push_runs(etl, run_event("load"))
    path = f"alerts/{api.list('alerts/')[0]['id']}/"
    shown = api.patch(path, status="acknowledged", monitors=[first["id"]])
    assert api.patch(path, **shown) == shown
    assert api.patch(path, **{**shown, "status": "fixed"})["status"] == "fixed"


def test_a_key_that_is_like_no_other_gets_no_guess(api):
    refusal = api.expect(400, "POST", "silences/", {"tag": "gold", "reason": "Upgrade", "cron": "0 2 * * *"})
    assert "reason'?" not in refusal["cron"][0]


def test_a_list_that_is_too_long_is_refused_before_its_items_are_read(api, etl):
    body = {"audiences": ["not an id"] * 101}
    refusal = api.expect(400, "POST", f"integrations/{etl['id']}/watch/", body)
    assert refusal == {"audiences": ["Ensure this field has no more than 100 elements."]}
