import pytest

from tests.support.recent import recent_run
from tests.support.server import Server, eventually
from tests.support.vendors import ROUTING_KEY, pagerduty_webhook


@pytest.mark.system
def test_a_real_server_pages_reports_and_falls_back(tmp_path, new_install, mailbox, vendors):
    server = Server(tmp_path, copy_of=new_install, EMAIL_URL=mailbox.url, **vendors.settings)
    try:
        api = server.start().api
        etl = api.integration()
        recipients = [
            {"channel": "pagerduty", "target": ROUTING_KEY, "options": {"webhook_secret": "secret"}},
            {"channel": "slack", "target": "#missing"},
        ]
        audience = api.create("audiences/", name="on call", recipients=recipients)
        api.monitor(etl, audience)
        api.audience("fallback@example.com", is_fallback=True)
        (admin,) = api.list("users/")
        api.patch(f"users/{admin['id']}/", phone="+14155550123")
        api.create("subscriptions/", report="fail", channels=["sms"])

        api.push_runs(etl, recent_run("orders"))
        body, signature = pagerduty_webhook(vendors.incidents[0], "acknowledged", "secret")
        api.expect(
            204, "POST", audience["recipients"][0]["callback_url"], body, X_PagerDuty_Signature=signature
        )

        assert api.list("alerts/")[0]["status"] == "acknowledged"
        assert vendors.texts[0]["Body"].startswith("Fail: orders")
        assert "Slack #missing" in eventually(lambda: mailbox.to("fallback@example.com"))[0]["Subject"]
    finally:
        server.discard()
