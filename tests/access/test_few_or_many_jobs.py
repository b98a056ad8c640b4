"""The gate asks in one way for a user of few jobs, as nearly every test has, and in another for the rest."""

from django.apps import apps
from guardian.shortcuts import assign_perm

from access import gate, scope
from access.gate import visible
from access.models import Domain, Guarded, User
from jobs.models import Job
from tests.access.world import MARK, build_world


def seen_by(reader):
    user = User.objects.get(pk=reader.account["id"])
    models = [model for model in apps.get_models() if issubclass(model, Guarded)]
    seen = {model: set(visible(user, model).values_list("pk", flat=True)) for model in models}
    for model, ids in seen.items():
        # In a subquery, the model's table has an alias that the filter's own subqueries could have too.
        nested = model._base_manager.filter(pk__in=visible(user, model).values("pk"))
        assert set(nested.values_list("pk", flat=True)) == ids
    return seen


def test_both_ways_show_the_same_rows(api, receiver, monkeypatch):
    world = build_world(api, receiver)
    part = api.create("domains/", name="part", tags=[f"{MARK}:tag"])["id"]
    Job.objects.get(name="ours-follower").domains.add(part)
    readers = [api.user("editor", domains=domains) for domains in ([world.domain], [part], [])]

    as_few = [seen_by(reader) for reader in readers]
    monkeypatch.setattr(scope, "MAX_SMALL_SCOPE", 0)
    assert [seen_by(reader) for reader in readers] == as_few
    monkeypatch.setattr(scope, "_last_scopes", {})
    monkeypatch.setattr(gate, "precompiled", lambda model, condition: condition)
    assert [seen_by(reader) for reader in readers] == as_few
    assert [len(seen[Job]) for seen in as_few] == [3, 2, 0]


def test_a_loaded_user_loses_a_job_with_its_tag(api, etl):
    api.push_job(etl, "orders", ["gold"])
    reader = api.user("viewer", domains=[api.create("domains/", name="gold", tags=["gold"])["id"]])
    user = User.objects.get(pk=reader.account["id"])
    assert visible(user, Job).count() == 1
    api.push_job(etl, "orders", ["silver"])
    assert visible(user, Job).count() == 0


def test_each_request_sees_the_domain_and_the_grants_as_they_are_now(api, etl):
    api.push_job(etl, "orders", ["gold"])
    api.push_job(etl, "clicks", ["silver"])
    domain = api.create("domains/", name="ours", tags=["gold"])["id"]
    reader = api.user("viewer", domains=[domain])

    def names():
        return {job["name"] for job in reader.list("jobs/")}

    assert names() == names() == {"orders"}
    Domain.objects.filter(pk=domain).update(tags=["silver"])
    assert names() == {"clicks"}
    assign_perm("view_job", User.objects.get(pk=reader.account["id"]), Job.objects.get(name="orders"))
    assert names() == {"clicks", "orders"}
