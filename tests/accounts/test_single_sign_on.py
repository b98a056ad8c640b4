"""Against a loopback provider that follows OpenID Connect Discovery and the code flow with PKCE."""

import json
import threading
import time
from base64 import b64decode, urlsafe_b64encode
from datetime import timedelta
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib import import_module
from urllib.parse import parse_qsl, urlsplit
from uuid import uuid4

import jwt
import pytest
from django.apps import apps
from django.core import mail
from django.db import connection
from django.db.models import F
from django.test import Client

from access.keys import issue_key
from access.models import ProviderSession, Team, User
from accounts import sso
from tests.support.driver import run_event
from tests.support.forms import form_values

START = "/accounts/oidc/sso/login/"


class Provider(BaseHTTPRequestHandler):
    """`server.claims` is the user as they are now. `server.fails` maps paths to error replies."""

    def do_GET(self):
        own, url = self.server, self.server.url
        if self.path in own.fails:
            return self.answer(*own.fails[self.path])
        if self.path == "/userinfo":
            return self.answer({"sub": own.claims["sub"], "preferred_username": "dana", **own.details})
        names = {
            "authorization_endpoint": "authorize",
            "token_endpoint": "token",
            "userinfo_endpoint": "userinfo",
            "jwks_uri": "keys",
        }
        endpoints = {name: f"{url}/{path}" for name, path in names.items()}
        return self.answer({"issuer": url, "scopes_supported": own.scopes, **endpoints})

    def do_POST(self):
        own, body = self.server, self.rfile.read(int(self.headers["content-length"])).decode()
        if self.path in own.fails:
            return self.answer(*own.fails[self.path])
        if self.path == "/v1.0/me/checkMemberGroups":
            asked = json.loads(body)["groupIds"]
            if len(asked) > 20 or not all(len(group) == 36 for group in asked):
                return self.answer({}, 400)
            return self.answer({"value": [group for group in asked if group in own.graph_groups]})
        sent = dict(parse_qsl(body))
        if is_refresh := sent["grant_type"] == "refresh_token":
            if own.refreshes_by_header and "authorization" not in self.headers:
                return self.answer({"error": "invalid_client"}, 401)
            if own.refreshes_by_header:
                sent["client_secret"] = (
                    b64decode(self.headers["authorization"][6:]).decode().partition(":")[2]
                )
            is_right = sent["refresh_token"] == own.refresh_token
        else:
            digest = sha256(sent["code_verifier"].encode()).digest()
            is_right = urlsafe_b64encode(digest).decode().rstrip("=") == own.asked["code_challenge"]
        if sent["client_secret"] != "client secret" or not is_right:
            return self.answer({"error": "invalid_grant"}, 400)
        tokens = {"access_token": "a", "token_type": "Bearer", "expires_in": 3600}
        if own.refreshes_id_token or not is_refresh:
            claims = {"iss": own.url, "aud": "tocsin", "exp": time.time() + 60, **own.claims}
            tokens["id_token"] = jwt.encode(claims, "k" * 32)
        if "offline_access" in own.asked["scope"].split():
            tokens["refresh_token"] = own.refresh_token = f"refresh-{uuid4()}"
        return self.answer(tokens)

    def answer(self, body, status=200):
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def provider(settings, db):
    with HTTPServer(("127.0.0.1", 0), Provider) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.fails, server.details = {}, {"email": "admin@example.com"}
        server.scopes, server.refreshes_id_token = ["openid", "offline_access"], True
        server.refreshes_by_header = False
        settings.TOCSIN_OIDC = settings.TOCSIN_OIDC | {
            "issuer": server.url,
            "client_id": "tocsin",
            "client_secret": "client secret",
        }
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def sign_in(provider, client=None, state=None, **claims):
    client = client or Client()
    asked = dict(parse_qsl(urlsplit(client.post(START).url).query))
    provider.claims, provider.asked = {"sub": "1", **claims}, asked
    client.get(asked["redirect_uri"], {"code": "c", "state": state or asked["state"]})
    return client


def job_names(client):
    return [job["name"] for job in client.get("/api/v1/jobs/").json()["results"]]


def test_groups_give_and_take_roles_and_domains(provider, api, etl):
    api.push_job(etl, "ledger", ["finance"])
    api.push_job(etl, "other")
    finance = api.create("domains/", name="finance", tags=["finance"])
    api.create("teams/", name="Finance", sso_group="fin", roles=["editor"], domains=[finance["id"]])
    by_hand = api.create("teams/", name="By hand")

    client = sign_in(provider, groups=["fin", "unknown"])
    assert job_names(client) == ["ledger"]
    assert client.get("/monitors/add/job/").status_code == 200

    dana = User.objects.get(username="dana")
    dana.teams.add(by_hand["id"])
    assert job_names(sign_in(provider, groups=[])) == job_names(client) == []
    assert [team.name for team in dana.teams.all()] == ["By hand"]


def test_an_unmapped_user_sees_nothing_even_with_the_admins_address(provider, api, etl):
    api.push_job(etl, "ledger")
    client = sign_in(provider)
    assert job_names(client) == []
    assert client.get("/").context["user"].username == "dana"


@pytest.mark.parametrize(
    "wrong", [{"state": "forged"}, {"aud": "another app"}, {"iss": "http://other"}, {"exp": 1}]
)
def test_a_wrong_answer_signs_nobody_in(provider, wrong):
    assert sign_in(provider, **wrong).get("/api/v1/jobs/").status_code == 401
    assert not User.objects.exists()


def test_a_deactivated_user_stays_out_and_none_can_get_a_password(provider):
    sign_in(provider)
    Client().post("/accounts/password/reset/", {"email": "admin@example.com"})
    assert mail.outbox == []
    User.objects.update(is_active=False)
    assert sign_in(provider).get("/api/v1/jobs/").status_code == 401


def test_a_provider_that_is_down_gives_an_explanation(provider, client):
    assert "Continue with single sign-on" in client.get("/accounts/login/").text
    provider.shutdown()
    provider.server_close()
    assert "could not be reached" in client.post(START).text


def test_with_no_provider_there_is_no_such_page(client, db):
    assert client.post(START).status_code == 404


@pytest.fixture
def wait(monkeypatch):
    """Lets time pass, and runs the checks that fall due."""
    monkeypatch.setattr(sso, "async_task", lambda task, ids: task(ids))

    def after(**time):
        passed = timedelta(**time)
        ProviderSession.objects.update(
            check_at=F("check_at") - passed, trusted_until=F("trusted_until") - passed
        )
        sso.queue_due_users()

    return after


@pytest.fixture
def can_push(provider, api, etl):
    """Whether the key of a user in the group `ops` works, once they have signed in."""
    api.create("teams/", name="Ops", sso_group="ops", roles=["admin"], all_domains=True)
    keys = []

    def push():
        keys[:] = keys or [issue_key(dana())[1]]
        body = {"events": [run_event("orders")]}
        return api.request("POST", "/ingest/v1/etl/runs", body, key=keys[0]).status_code == 202

    return push


def dana():
    return User.objects.get(socialaccount__uid="1")


def teams():
    return sorted(team.name for team in dana().teams.all())


def is_signed_in(client):
    return client.get("/api/v1/profile/").status_code == 200


@pytest.mark.parametrize(
    "refusal", [{"/token": ({"error": "invalid_grant"}, 400)}, {"/userinfo": ({}, 401)}], ids=str
)
def test_a_removed_user_stops_until_they_sign_in_again(provider, can_push, wait, refusal):
    client = sign_in(provider, groups=["ops"])
    for _ in range(3):
        wait(hours=20)
        assert can_push() and is_signed_in(client)
    provider.fails = refusal
    wait(minutes=11)
    assert not can_push()
    wait(minutes=11)
    assert [message.subject for message in mail.outbox] == ["Your Tocsin keys and subscriptions have stopped"]
    provider.fails = {}
    assert is_signed_in(sign_in(provider, groups=["ops"]))
    assert can_push() and not is_signed_in(client)


@pytest.mark.parametrize(
    "trouble",
    [
        {"/.well-known/openid-configuration": ("<html>", 502)},
        {"/.well-known/openid-configuration": ([], 200)},
        {"/token": ({}, 503)},
        {"/token": ({"error": "invalid_client"}, 401)},
        {"/userinfo": ({}, 429)},
        {"/userinfo": ({"sub": "someone else"}, 200)},
    ],
    ids=str,
)
def test_a_provider_in_trouble_stops_keys_only_after_a_day(provider, can_push, wait, admin_client, trouble):
    client = sign_in(provider, groups=["ops"])
    provider.fails = trouble
    wait(hours=23)
    assert can_push() and is_signed_in(client)
    assert "Unless confirmed" in admin_client.get(f"/admin/access/user/{dana().pk}/change/").text
    wait(hours=2)
    assert not can_push() and not is_signed_in(client)
    provider.fails = {}
    wait(minutes=11)
    assert can_push()


@pytest.mark.parametrize("days_away", [6, 8])
def test_a_user_from_0_2_0_has_a_week_to_sign_in_again(provider, can_push, wait, days_away):
    client = sign_in(provider, groups=["ops"])
    assert can_push()
    # That release kept no tokens.
    ProviderSession.objects.all().delete()
    import_module("access.migrations.0005_end_old_access").end_old_access(apps, None)
    assert not is_signed_in(client)
    wait(days=days_away)
    assert can_push() == (days_away < 7)
    assert is_signed_in(sign_in(provider, groups=["ops"]))
    for _ in range(10):
        wait(hours=20)
    assert can_push() and teams() == ["Ops"] and User.objects.count() == 2


def test_without_a_refresh_token_the_access_token_is_asked(provider, can_push, wait):
    provider.scopes = ["openid"]
    sign_in(provider, groups=["ops"])
    assert "offline_access" not in provider.asked["scope"]
    wait(minutes=11)
    assert can_push()
    provider.fails = {"/userinfo": ({}, 401)}
    wait(minutes=11)
    assert not can_push()


def test_an_access_token_that_expired_is_no_refusal(provider, can_push, wait):
    provider.scopes = ["openid"]
    sign_in(provider, groups=["ops"])
    ProviderSession.objects.update(tokens=ProviderSession.objects.get().tokens | {"access_until": 1})
    provider.fails = {"/userinfo": ({}, 401)}
    wait(hours=23)
    assert can_push()
    wait(hours=2)
    assert not can_push()


def test_an_admin_can_keep_a_suspended_user_out_but_not_let_them_in(provider, can_push, wait, admin_client):
    def save(**values):
        url = f"/admin/access/user/{dana().pk}/change/"
        assert admin_client.post(url, form_values(admin_client.get(url)) | values).status_code == 302

    sign_in(provider, groups=["ops"])
    assert can_push()
    provider.refresh_token = None
    wait(minutes=11)
    save(first_name="Dana")
    assert dana().is_suspended
    save(is_active=True)
    wait(seconds=1)
    assert dana().is_suspended
    save(is_suspended=False)
    assert not is_signed_in(sign_in(provider, groups=["ops"]))
    save(is_active=True)
    assert is_signed_in(sign_in(provider, groups=["ops"])) and not can_push()


def test_teams_follow_the_provider_without_a_sign_in(provider, can_push, wait):
    sign_in(provider, groups=["ops"])
    provider.refreshes_id_token = False
    wait(minutes=11)
    assert can_push()
    provider.refreshes_id_token, provider.claims = True, {"sub": "1"}
    wait(minutes=11)
    assert not can_push() and teams() == []


def test_the_address_follows_the_provider_when_it_changes_there(provider, api, wait):
    client = sign_in(provider)
    provider.details = {"email": "unproven@example.com", "email_verified": False}
    wait(minutes=11)
    assert dana().email == "admin@example.com"
    provider.details = {"email": "Dana@example.com"}
    assert is_signed_in(sign_in(provider)) and not is_signed_in(client)
    assert dana().email == "dana@example.com"
    api.patch(f"users/{dana().pk}/", email="by-an-admin@example.com")
    wait(minutes=11)
    sign_in(provider)
    assert dana().email == "by-an-admin@example.com"


def test_a_name_that_is_taken_in_another_case_is_not_used(provider, api):
    api.user("viewer", username="ÜBER")
    provider.details = {"preferred_username": "über"}
    assert is_signed_in(sign_in(provider))
    assert dana().username.casefold() != "über"


def test_too_many_groups_for_a_token_are_asked_of_graph_or_left_alone(provider, wait):
    ids = [str(uuid4()) for _ in range(25)]
    Team.objects.bulk_create(Team(name=f"{n:02}", sso_group=own) for n, own in enumerate([*ids, "by-name"]))
    sign_in(provider, groups=[ids[0], ids[1], "by-name"])
    provider.fails = {"/v1.0/me/checkMemberGroups": ({}, 403)}
    sign_in(provider, _claim_names={"groups": "src1"}, _claim_sources={"src1": {"endpoint": provider.url}})
    assert teams() == ["00", "01", "25"]
    provider.fails, provider.graph_groups = {}, ids[1:]
    wait(minutes=11)
    assert teams() == [f"{n:02}" for n in range(1, 26)]


def test_tokens_are_stored_encrypted_and_go_only_to_their_issuer(provider, wait, settings):
    sign_in(provider)
    token = provider.refresh_token
    with connection.cursor() as cursor:
        cursor.execute("SELECT * FROM access_providersession")
        assert token not in str(cursor.fetchall())
    settings.TOCSIN_OIDC = settings.TOCSIN_OIDC | {"issuer": f"{provider.url}/another"}
    wait(hours=25)
    assert provider.refresh_token == token and dana().is_suspended


def test_a_refresh_sends_the_secret_as_the_provider_wants_it(provider, can_push, wait):
    provider.refreshes_by_header = True
    sign_in(provider, groups=["ops"])
    wait(hours=25)
    assert can_push()
