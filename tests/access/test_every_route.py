"""Walks every URL pattern, the admin and the API included, as a stranger and as each role of one domain."""

import json
import re
from contextlib import ExitStack
from dataclasses import dataclass

import pytest
from django.db import connection, transaction
from django.http import QueryDict
from django.test import Client

from access.keys import issue_key
from access.models import User
from access.roles import ROLES
from tests.access.routes import ACCOUNT_WIDE, MODELS, PUBLIC, SIGNED, all_routes
from tests.access.world import MARK, build_world, rows_now
from tests.support.driver import Driver, create_admin
from tests.support.pages import browsing
from tests.support.receiver import Receiver

UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# What forms, filters and the API call an id, and the word for its model.
ID_FIELDS = {
    "alert": "alerts", "audience": "audiences", "assignee": "users", "domain": "domains",
    "integration": "integrations", "job": "jobs", "monitor": "monitors", "run": "runs", "table": "tables",
    "user": "users", "warehouse": "warehouses",
}  # fmt: skip


@dataclass
class Reply:
    status: int
    text: str
    location: str
    changed: set  # (model, id) of each row that was added, changed or deleted


class Walker:
    """Sends requests as one person, and undoes whatever each one writes."""

    def __init__(self, client, world):
        self.client, self.world, self.problems = client, world, []
        self.client.raise_request_exception = False
        self.session = {name: cookie.value for name, cookie in client.cookies.items()}
        self.rows = rows_now()
        self.hidden = {(model, pk) for model, ids in world.hidden.items() for pk in ids}
        self.hidden_ids = {pk: model._meta.label for model, pk in self.hidden}

    def send(self, method, path, values=None):
        self.client.cookies.clear()
        self.client.cookies.load(self.session)
        statements = []

        def noted(execute, sql, *rest):
            statements.append(sql)
            return execute(sql, *rest)

        with transaction.atomic(), connection.execute_wrapper(noted):
            if method == "GET" or (method == "POST" and not path.startswith(("/api/", "/graphql"))):
                response = getattr(self.client, method.lower())(path, values)
            else:
                response = self.client.generic(method, path, json.dumps(values or {}), "application/json")
            text = response.getvalue().decode(errors="replace")
            wrote = any(sql.lstrip().startswith(("INSERT", "UPDATE", "DELETE")) for sql in statements)
            changed = self._changed() if wrote and response.status_code < 500 else set()
            transaction.set_rollback(True)
        self.request = f"{method} {path} {values if len(values or ()) == 1 else ''}"
        self.expect(response.status_code < 500 or path == "/readyz", f"answers {response.status_code}")
        self.expect(not any(secret in text for secret in self.world.secrets), "shows a secret")
        return Reply(response.status_code, text, response.get("Location", ""), changed)

    def send_as_outsider(self, method, path, values=None):
        reply, sent = self.send(method, path, values), f"{path} {values}"
        at = reply.text.lower().find(MARK)
        self.expect(at < 0, f"shows {reply.text[max(at - 60, 0) : at + 40]!r}")
        shown = [
            (self.hidden_ids[pk], pk)
            for pk in UUID.findall(reply.text)
            if pk in self.hidden_ids and pk not in sent
        ]
        self.expect(not shown, f"shows the ids {shown[:3]}")
        self.expect(not reply.changed & self.hidden, f"changes {reply.changed & self.hidden}")
        return reply

    def expect(self, holds, otherwise):
        if not holds:
            self.problems.append(f"{self.request} {otherwise}")

    def _changed(self):
        return {
            (model, str(pk))
            for model, rows in rows_now().items()
            for pk in rows.keys() | self.rows[model].keys()
            if rows.get(pk) != self.rows[model].get(pk)
        }


@pytest.fixture(scope="module")
def world(django_db_setup, django_db_blocker):
    """Built once, in a transaction around those of the tests."""
    receiver = Receiver()
    with ExitStack() as stack:
        with django_db_blocker.unblock():
            stack.enter_context(transaction.atomic())
            built = build_world(Driver(issue_key(create_admin())[1]), receiver)
        yield built
        receiver.stop()
        with django_db_blocker.unblock():
            transaction.set_rollback(True)
            stack.close()


@pytest.fixture(autouse=True)
def admin_user(world, db):
    return User.objects.get(username="admin")


def writes_to(route):
    return ("POST", "PATCH", "DELETE") if route.template.startswith("api/") else ("POST",)


def ids_by_field(ids):
    by_label = {model._meta.label: own for model, own in ids.items()}
    return {field: by_label[MODELS[word]][0] for field, word in ID_FIELDS.items()}


def test_the_world_has_a_row_for_every_route(world):
    needed = {
        model for route in all_routes() if not route.template.startswith("admin/") for model in route.models
    }
    assert {
        model._meta.label for model in needed if not (world.own[model] and world.hidden[model])
    } == ACCOUNT_WIDE


def test_a_stranger_gets_nothing(world):
    walker = Walker(Client(), world)
    for route in all_routes():
        for method in ("GET", *writes_to(route)):
            reply = walker.send_as_outsider(method, [*route.paths(world.hidden), route.nowhere][0])
            walker.expect(not reply.changed, "changes something")
            if not PUBLIC.match(route.template):
                refused = reply.status in (401, 403, 405) or "/login/" in reply.location
                walker.expect(
                    refused or (SIGNED.match(route.template) and reply.status >= 400),
                    f"answers {reply.status}",
                )
    assert not walker.problems, "\n".join(walker.problems)


@pytest.mark.parametrize("role", ROLES)
def test_a_member_of_one_domain_learns_nothing_of_another(api, world, role):
    walker = Walker(browsing(api.user(role, domains=[world.domain])), world)
    for route in all_routes():
        # The admin turns away every role below admin in the same way, so the strongest stands for them all.
        if route.template.startswith("admin/") and route.models and role not in ("admin", "editor"):
            continue
        for path in route.paths(world.own, most=1 if route.template.startswith("admin/") else 2):
            reply = walker.send_as_outsider("GET", path)
            walker.expect(not reply.changed, "changes something")
            if role != "admin" and route.template.startswith("admin/"):
                walker.expect(reply.status in (302, 403, 404), f"answers {reply.status}")
        # Their address holds no permission, and they check a signature of their own.
        if not route.models or SIGNED.match(route.template):
            continue
        for path in route.paths(world.hidden):
            for method in ("GET", *writes_to(route)):
                status = walker.send_as_outsider(method, path).status
                if status not in (404, 405):
                    missing = walker.send(method, route.nowhere).status
                    walker.expect(
                        status == missing != 200, f"answers {missing}, and {status} for a hidden id"
                    )
    assert not walker.problems, "\n".join(walker.problems)


@pytest.fixture
def looked_up(monkeypatch):
    """The names that were looked up in any query string, whether or not it had them."""
    names = set()

    def noting(method):
        def noted(query, name, *rest, **options):
            names.add(name)
            return method(query, name, *rest, **options)

        return noted

    for method in ("__getitem__", "__contains__", "getlist"):
        monkeypatch.setattr(QueryDict, method, noting(getattr(QueryDict, method)))
    return names


def test_no_id_sent_by_hand_reaches_another_domain(api, world, looked_up):
    walker = Walker(browsing(api.user("admin", domains=[world.domain])), world)
    hidden, sent_alone = ids_by_field(world.hidden), set()
    for route in all_routes():
        if route.template.startswith(("admin/", "accounts/", "integrations/add/", "api/v1/schema")):
            continue
        for path in route.paths(world.own):
            if not route.models:
                # One id could mask another. So each that the view reads is sent alone, and then the rest.
                unread = dict(hidden)
                while unread:
                    looked_up.clear()
                    walker.send_as_outsider("GET", path, unread)
                    if not (read := sorted(looked_up & unread.keys())):
                        break
                    for field in read:
                        walker.send_as_outsider("GET", path, {field: unread.pop(field)})
                        sent_alone.add((path, field))
            for method in writes_to(route)[:2]:
                for field in ("alert", "monitor"):
                    lists = {f"{name}s": [pk] for name, pk in hidden.items()} | {"ids": [hidden[field]]}
                    wishes = {"status": "fixed", "enabled": False, "disable": "", "name": "x", "reason": "x"}
                    values = (hidden if field == "alert" else {}) | lists | wishes
                    if walker.send_as_outsider(method, path, values).status == 405:
                        break
    assert {("/alerts/", "job"), ("/api/v1/failures/", "run")} <= sent_alone
    assert not walker.problems, "\n".join(walker.problems)


def test_a_user_with_no_domain_and_no_role_sees_nothing(world):
    client = Client()
    client.force_login(User.objects.create_user("newcomer"))
    walker = Walker(client, world)
    for route in all_routes():
        if not route.models:
            walker.expect(
                "ours-" not in walker.send_as_outsider("GET", route.nowhere).text, "shows our domain"
            )
    assert not walker.problems, "\n".join(walker.problems)


def test_a_viewer_of_everything_changes_nothing_but_their_own(api, world):
    walker = Walker(browsing(api.user("viewer", all_domains=True)), world)
    values = ids_by_field(world.own) | {"status": "fixed", "name": "x", "reason": "x"}
    for route in all_routes():
        for path in route.paths(world.own):
            for method in writes_to(route):
                changed = {model._meta.label for model, _ in walker.send(method, path, values).changed}
                walker.expect(
                    changed
                    <= ({"access.Key"} if not route.models and "keys" in path else set())
                    | ({"access.User"} if "profile" in path else set()),
                    f"changes {changed}",
                )
    assert not walker.problems, "\n".join(walker.problems)


def test_every_page_opens_for_a_superuser_and_shows_no_secret(admin_client, world):
    walker = Walker(admin_client, world)
    everything = {model: [str(pk) for pk in rows] for model, rows in walker.rows.items()}
    for route in all_routes():
        for path in route.paths(everything):
            walker.send("GET", path)
    assert not walker.problems, "\n".join(walker.problems)
