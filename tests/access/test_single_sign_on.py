"""Against a loopback provider that follows OpenID Connect Discovery and the code flow with PKCE."""

import json
import threading
import time
from base64 import urlsafe_b64encode
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

import jwt
import pytest
from django.core import mail
from django.test import Client

from access.models import User

START = "/accounts/oidc/sso/login/"


class Provider(BaseHTTPRequestHandler):
    def do_GET(self):
        url = self.server.url
        if self.path == "/userinfo":
            return self.answer(
                {"sub": self.server.claims["sub"], "preferred_username": "dana", "email": "admin@example.com"}
            )
        names = {
            "authorization_endpoint": "authorize",
            "token_endpoint": "token",
            "userinfo_endpoint": "userinfo",
            "jwks_uri": "keys",
        }
        return self.answer({"issuer": url, **{name: f"{url}/{path}" for name, path in names.items()}})

    def do_POST(self):
        sent = dict(parse_qsl(self.rfile.read(int(self.headers["content-length"])).decode()))
        challenge = urlsafe_b64encode(sha256(sent["code_verifier"].encode()).digest()).decode().rstrip("=")
        if (sent["client_secret"], challenge) != ("client secret", self.server.challenge):
            return self.answer({"error": "invalid_grant"}, 400)
        claims = {"iss": self.server.url, "aud": "tocsin", "exp": time.time() + 60, **self.server.claims}
        return self.answer(
            {"access_token": "a", "token_type": "Bearer", "id_token": jwt.encode(claims, "k" * 32)}
        )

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
    provider.claims, provider.challenge = {"sub": "1", **claims}, asked["code_challenge"]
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
