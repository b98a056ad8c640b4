import re
from importlib import import_module

import pytest
from auditlog.models import LogEntry
from django.apps import apps
from django.contrib import admin
from django.contrib.auth.models import Group, Permission
from django.contrib.contenttypes.models import ContentType
from guardian.models import UserObjectPermission

from access.grants import delete_orphaned_grants
from access.models import Domain, Guarded, Key, User
from jobs.models import Integration, Job
from monitors.models import Monitor
from tests.access.world import build_world
from tests.support.driver import run_event
from tests.support.forms import form_values
from tests.support.pages import browsing
from tests.support.volume import add_warehouse
from ui.admin import GatedAdmin


def submit(client, url, **values):
    return client.post(url, form_values(client.get(url)) | values, follow=True)


def test_every_model_is_in_the_admin_and_behind_the_gate():
    assert [
        model
        for model in apps.get_models()
        if issubclass(model, Guarded) and not admin.site.is_registered(model)
    ] == []
    assert [own for own in admin.site._registry.values() if not isinstance(own, GatedAdmin)] == []


def test_an_admin_sets_up_a_domain_and_a_user_and_sees_what_they_see(api, etl, admin_client):
    for name, tags in {"tagged": ["finance"], "picked": [], "other": []}.items():
        api.push_job(etl, name, tags)
    lookup = {"app_label": "jobs", "model_name": "job_domains", "field_name": "job", "term": "pick"}
    [found] = admin_client.get("/admin/autocomplete/", lookup).json()["results"]
    submit(admin_client, "/admin/access/domain/add/", name="Finance", tags="finance", picked_jobs=found["id"])
    domain = Domain.objects.get()
    submit(admin_client, f"/admin/access/domain/{domain.pk}/change/", description="Saved again")
    viewer = Group.objects.get(name="viewer")
    submit(
        admin_client,
        "/admin/access/user/add/",
        username="dana",
        new_password="a long password",
        groups=viewer.pk,
        domains=domain.pk,
    )

    dana = User.objects.get(username="dana")
    assert dana.check_password("a long password")
    reach = {own["kind"]: own for own in api.get(f"users/{dana.pk}/access/")["reach"]}
    assert sorted(reach["jobs"]["examples"]) == ["picked", "tagged"]
    assert "tagged" in admin_client.get(f"/admin/access/user/{dana.pk}/access/").text


def test_saving_a_user_who_would_see_nothing_says_what_they_lack(admin_client):
    def warnings(name, **values):
        page = submit(admin_client, "/admin/access/user/add/", username=name, **values)
        return [str(own) for own in page.context["messages"] if own.level_tag == "warning"]

    assert "Give them a domain" in warnings("no-domain")[0]
    assert "Give them a role" in warnings("no-role", groups=[], all_domains="on")[0]
    assert warnings("viewer", all_domains="on") == []
    assert User.objects.get(username="viewer").groups.get().name == "viewer"


def test_a_custom_role_has_exactly_its_permissions(api, etl, admin_client):
    api.push_job(etl, "orders")
    api.monitor(etl)
    submit(
        admin_client,
        "/admin/auth/group/add/",
        name="jobs-only",
        permissions=Permission.objects.get(codename="view_job").pk,
    )
    reader = api.user("jobs-only", all_domains=True)
    assert (len(reader.list("jobs/")), reader.list("monitors/")) == (1, [])


def test_a_grant_adds_one_object_until_it_is_revoked(api, etl, admin_client):
    shared, _ = api.monitor(etl), api.monitor(etl)
    outsider, url = api.user("viewer"), f"/admin/monitors/monitor/{shared['id']}/grants/"
    admin_client.post(url, {"user": outsider.account["id"], "actions": ["change", "publish"]})
    assert [monitor["id"] for monitor in outsider.list("monitors/")] == [shared["id"]]
    submit(browsing(outsider), f"/monitors/{shared['id']}/edit/", notes="by a grant")
    assert Monitor.objects.get(pk=shared["id"]).notes == "by a grant"
    assert api.list(f"grants/monitors/{shared['id']}/") == [
        {"user": outsider.account["id"], "actions": ["change", "publish", "view"]}
    ]
    admin_client.post(url, {"user": outsider.account["id"], "revoke": "Revoke"})
    assert outsider.list("monitors/") == []


def test_a_grant_dies_with_its_object(api, etl):
    api.push_job(etl, "kept")
    api.push_job(etl, "gone")
    reader = api.user("viewer")
    for job in api.list("jobs/"):
        api.expect(
            200, "POST", f"grants/jobs/{job['id']}/", {"user": reader.account["id"], "actions": ["view"]}
        )
    Job.objects.filter(name="gone").delete()
    delete_orphaned_grants()
    api.push_job(etl, "gone")
    assert [job["name"] for job in reader.list("jobs/")] == ["kept"]


def test_an_admin_of_one_domain_cannot_widen_it(api, etl):
    domain = api.create("domains/", name="own", integrations=[etl["id"]])
    local = api.user("admin", domains=[domain["id"]])
    client, me = browsing(local), local.account["id"]
    monitor = local.monitor(etl, domain=domain["id"])
    assert client.post(f"/admin/access/user/{me}/change/", {"all_domains": "on"}).status_code == 403
    assert client.post(f"/admin/access/domain/{domain['id']}/change/", {"tags": "more"}).status_code == 403
    assert (
        client.post(
            "/admin/access/team/add/", {"name": "mine", "members": me, "all_domains": "on"}
        ).status_code
        == 403
    )
    local.expect(403, "POST", f"grants/monitors/{monitor['id']}/", {"user": me, "actions": ["view"]})
    assert not UserObjectPermission.objects.exists()


def test_someone_who_manages_users_cannot_hand_out_more_than_they_hold(api, admin_user):
    names = ["view_user", "add_user", "change_user", "view_team", "add_team"]
    Group.objects.create(name="helpdesk").permissions.set(Permission.objects.filter(codename__in=names))
    helpdesk = api.user("helpdesk", all_domains=True)
    me, editor = helpdesk.account["id"], api.user("editor").account["id"]
    helpdesk.expect(403, "PATCH", f"users/{me}/", {"role": "admin"})
    helpdesk.expect(403, "POST", "users/", {"username": "mine", "role": "admin"})
    helpdesk.expect(403, "POST", "teams/", {"name": "mine", "members": [me], "roles": ["admin"]})
    for other in (editor, admin_user.pk):
        helpdesk.expect(403, "PATCH", f"users/{other}/", {"password": "one that I know"})
    helpdesk.create("users/", username="colleague", role="helpdesk")


def test_only_a_superuser_makes_one_and_no_admin_locks_themselves_out(api):
    other = api.user("admin", all_domains=True)
    url = f"/admin/access/user/{other.account['id']}/"
    assert submit(browsing(other), f"{url}change/", is_superuser="on").status_code == 403
    assert browsing(other).post(f"{url}delete/", {"post": "yes"}).status_code == 403
    for change in ({"is_active": False}, {"role": "viewer"}, {"all_domains": False}):
        other.expect(403, "PATCH", f"users/{other.account['id']}/", change)


def test_history_names_the_actor_and_holds_no_secret(api, admin_client):
    user = api.user("viewer", password="the first password").account
    api.patch(f"users/{user['id']}/", password="the second password", first_name="Dana")
    api.audience("http://127.0.0.1:9/hooks/a-secret-path-of-some-length")
    history = str(list(LogEntry.objects.values()))
    secrets = ["md5$", "a-secret-path", "whsec_", *Key.objects.values_list("digest", flat=True)]
    assert not [secret for secret in secrets if secret in history]
    entries = admin_client.get(f"/admin/access/user/{user['id']}/history/").context["entries"]
    assert entries[0][0].actor.username == "admin"
    assert entries[0][1] == [("First name", "", "Dana"), ("Password", "(secret)", "(secret)")]


def test_the_admins_shortcut_does_not_tell_that_a_row_exists(api, etl):
    kind = ContentType.objects.get(model="integration").pk
    assert browsing(api.user("admin")).get(f"/admin/r/{kind}/{etl['id']}/").status_code == 404


def test_a_filter_in_the_url_cannot_spell_out_a_password(admin_client):
    assert admin_client.get("/admin/access/user/?password__startswith=md5").status_code == 400


@pytest.mark.parametrize("path", ["alerts/alert", "alerts/failure", "jobs/run", "jobs/job"])
def test_records_are_read_only(api, etl, admin_client, path):
    api.monitor(etl)
    api.push_runs(etl, run_event("orders"))
    url = f"/admin/{path}/{apps.get_model(*path.split('/')).objects.get().pk}/"
    assert admin_client.get(f"{url}change/").status_code == 200
    assert [
        admin_client.post(url + action, {"post": "yes"}).status_code for action in ("change/", "delete/")
    ] == [403, 403]


def test_monitors_are_saved_and_deleted_by_the_same_rules(api, etl, admin_client):
    url = f"/admin/monitors/monitor/{api.monitor(etl)['id']}/"
    submit(admin_client, f"{url}change/", priority="P1")
    admin_client.post(f"{url}delete/", {"post": "yes"})
    assert list(Monitor.with_deleted.values_list("priority", "status")) == [("P1", "deleted")]


def test_a_refused_deletion_names_what_is_in_the_way(api, etl, admin_client):
    domain = api.create("domains/", name="used")
    api.monitor(etl, name="Nightly loads", domain=domain["id"])
    url = f"/admin/access/domain/{domain['id']}/delete/"
    for reply in (admin_client.get(url), admin_client.post(url, {"post": "yes"})):
        assert "still used by the monitor “Nightly loads”" in reply.text and "Back to used" in reply.text
    names = ["administer_user", "view_domain", "delete_domain"]
    Group.objects.create(name="domains").permissions.set(Permission.objects.filter(codename__in=names))
    limited = browsing(api.user("domains", all_domains=True)).get(url).text
    assert "monitors that you cannot see" in limited and "Nightly" not in limited
    assert Domain.objects.exists()


def test_a_refusal_is_a_page_of_the_admin_that_says_why(api, etl, admin_client, admin_user):
    api.push_job(etl, "orders")
    local = browsing(api.user("admin", domains=[api.create("domains/", name="own")["id"]]))
    viewer = Group.objects.get(name="viewer")
    for client, url, reason in [
        (admin_client, f"/admin/access/user/{admin_user.pk}/delete/", "cannot delete or deactivate yourself"),
        (admin_client, f"/admin/auth/group/{viewer.pk}/delete/", "A built-in role cannot be changed"),
        (admin_client, f"/admin/jobs/job/{Job.objects.get().pk}/delete/", "Nobody can delete jobs"),
        (local, "/admin/access/team/add/", "Only a user with all domains can add teams"),
    ]:
        reply = client.post(url, {"post": "yes"})
        assert (reply.status_code, reason in reply.text, "All records" in reply.text) == (403, True, True)


def test_a_refused_save_keeps_the_form_and_its_input(admin_client, admin_user):
    reply = submit(
        admin_client, f"/admin/access/user/{admin_user.pk}/change/", is_active=False, last_name="Typed"
    )
    assert "cannot delete or deactivate yourself" in reply.text
    assert form_values(reply)["last_name"] == ["Typed"]
    assert list(User.objects.values_list("is_active", "last_name", "security_stamp")) == [(True, "", "")]


def test_the_admin_guards_a_fallback_audience_as_the_pages_do(api):
    domain = api.create("domains/", name="own")["id"]
    audience = api.audience("a@example.com", name="Fallback", is_fallback=True)
    local = api.user("admin", domains=[domain])
    grant = {"user": local.account["id"], "actions": ["change"]}
    api.expect(200, "POST", f"grants/audiences/{audience['id']}/", grant)
    reply = submit(browsing(local), f"/admin/audiences/audience/{audience['id']}/change/", name="Mine")
    assert "notices about every domain" in reply.text
    assert api.get(f"audiences/{audience['id']}/")["name"] == "Fallback"


def test_a_stale_form_revives_nobody_and_undoes_no_link(api, admin_client):
    domain = api.create("domains/", name="Finance")
    dana = api.user("viewer", domains=[domain["id"]])
    url = f"/admin/access/user/{dana.account['id']}/change/"
    stale = form_values(admin_client.get(url))
    api.patch(f"users/{dana.account['id']}/", is_active=False, domains=[])
    conflict = admin_client.post(url, stale | {"first_name": "Dana"})
    assert "“Active” was turned off" in conflict.text and "removed “Finance”" in conflict.text
    assert api.get(f"users/{dana.account['id']}/")["first_name"] == ""
    assert admin_client.post(url, form_values(conflict)).status_code == 302
    saved = api.get(f"users/{dana.account['id']}/")
    assert (saved["first_name"], saved["is_active"], saved["domains"]) == ("Dana", False, [])


def test_every_form_of_the_admin_saves_unchanged_and_notices_another_edit(api, receiver, admin_client):
    build_world(api, receiver)
    Group.objects.create(name="own role")
    other_edits = {"DbtLink": {"warehouse": add_warehouse(api)["id"]}, "User": {"last_name": "Other"}}
    other_edits["Warehouse"] = {"domains": api.create("domains/", name="one more")["id"]}
    for model, own in admin.site._registry.items():
        if not own.editable:
            continue
        rows = model._default_manager.order_by("pk")
        row = rows.filter(namespace="").first() if model is Monitor else rows.last()
        url = f"/admin/{model._meta.app_label}/{model._meta.model_name}/{row.pk}/change/"
        stale, logged = form_values(admin_client.get(url)), LogEntry.objects.count()
        del stale["csrfmiddlewaretoken"]
        assert "You changed nothing" in admin_client.post(url, stale, follow=True).text, model
        assert LogEntry.objects.count() == logged, model
        edit = other_edits.get(model.__name__, {"name": "Changed by another"})
        assert admin_client.post(url, stale | edit).status_code == 302, model
        assert "was changed after you opened the form" in admin_client.post(url, stale).text, model


def test_a_repeated_submit_does_nothing(api, admin_client):
    url = "/admin/access/team/add/"
    values = form_values(admin_client.get(url)) | {"name": "Once"}
    assert [admin_client.post(url, values).status_code for _ in range(2)] == [302, 302]
    [team] = api.list("teams/")
    url = f"/admin/access/team/{team['id']}/delete/"
    values = form_values(admin_client.get(url))
    assert [admin_client.post(url, values).status_code for _ in range(2)] == [302, 302]


def test_alerts_have_names_and_a_search_and_jobs_of_one_name_differ(api, admin_client):
    for name in ("East", "West"):
        source = api.integration(name=name)
        api.monitor(source)
        api.push_runs(source, run_event("orders"), run_event(f"only-{name}"))
    found = admin_client.get("/admin/alerts/alert/?q=only-east").text
    assert "only-East failed" in found and "orders" not in found
    alert = api.list("alerts/?search=only-east")[0]
    assert "only-East failed" in admin_client.get(f"/admin/alerts/alert/{alert['id']}/change/").text
    lookup = {"app_label": "jobs", "model_name": "job_domains", "field_name": "job", "term": "orders"}
    choices = admin_client.get("/admin/autocomplete/", lookup).json()["results"]
    assert sorted(choice["text"] for choice in choices) == ["orders · East", "orders · West"]
    domain = api.create("domains/", name="Picked", picked_jobs=[choice["id"] for choice in choices])
    for url in ("jobs/job/", "jobs/run/", "alerts/failure/", f"access/domain/{domain['id']}/change/"):
        assert "orders · West" in admin_client.get(f"/admin/{url}").text, url


def history(client, path):
    entries = client.get(f"/admin/{path}/history/").context["entries"]
    return [tuple(change) for _, changes in entries for change in changes]


def test_history_shows_links_and_grants_on_both_sides_by_name(api, etl, admin_client):
    dana, domain = (
        api.user("viewer", username="dana").account["id"],
        api.create("domains/", name="Finance")["id"],
    )
    team = api.create("teams/", name="Ops", members=[dana], roles=["editor"])["id"]
    User.objects.get(pk=dana).teams.remove(team)
    audience = api.audience("a@example.com", name="On call", domain=domain)["id"]
    api.patch(f"audiences/{audience}/", domain=None)
    api.expect(204, "DELETE", f"domains/{domain}/")
    for actions in (["change"], ["view"], ["view"], []):
        api.expect(200, "POST", f"grants/audiences/{audience}/", {"user": dana, "actions": actions})

    steps = [("view", ""), ("change, view", "view"), ("", "change, view")]
    assert history(admin_client, f"access/user/{dana}")[:5] == [
        *(("Grant on the audience On call", *step) for step in steps),
        ("Teams", "Ops", ""),
        ("Teams", "", "Ops"),
    ]
    assert history(admin_client, f"access/team/{team}")[:3] == [
        ("Members", "dana", ""), ("Roles", "", "editor"), ("Members", "", "dana"),
    ]  # fmt: skip
    assert history(admin_client, f"audiences/audience/{audience}")[:4] == [
        *(("Grant to the user dana", *step) for step in steps),
        ("Domain", "Finance (deleted)", ""),
    ]


def test_history_names_a_deleted_user(api, etl, admin_client):
    gone = api.user("editor", username="gone", email="", all_domains=True)
    monitor, audience = gone.monitor(etl)["id"], gone.audience("a@example.com")["id"]
    api.expect(204, "DELETE", f"users/{gone.account['id']}/")
    entry = LogEntry.objects.filter(object_pk=audience).get()
    for url in (
        f"/monitors/{monitor}/activity/",
        f"/admin/audiences/audience/{audience}/history/",
        "/admin/auditlog/logentry/?q=gone",
        f"/admin/auditlog/logentry/{entry.pk}/change/",
    ):
        assert "gone (deleted user)" in admin_client.get(url).text, url


def test_the_history_of_an_earlier_release_reads_truly(api, etl, admin_client):
    row = Integration.objects.get()
    for address in ("", "old@example.com", None):
        LogEntry.objects.log_create(row, action=1, changes={"name": ["a", "b"]}, actor_email=address)
    LogEntry.objects.create(
        content_type=ContentType.objects.get_for_model(UserObjectPermission),
        object_pk="1",
        object_repr="etl | dana | view_integration",
        action=0,
        changes={"object_pk": ["None", etl["id"]]},
    )
    import_module("access.migrations.0006_name_deleted_actors").name_deleted_actors(apps, None)
    page = admin_client.get(f"/admin/jobs/integration/{etl['id']}/history/").text
    names = re.findall(r"<strong>([^<:]+)</strong>\s+changed", page)
    assert names == ["Tocsin", "Tocsin", "old@example.com (deleted user)", "A deleted user"]
    assert "etl, dana, view_integration" in page


def test_a_user_takes_back_what_the_api_gave_and_keeps_their_roles(api):
    for roles in ([], ["editor", "viewer"]):
        user = User.objects.get(pk=api.user("viewer").account["id"])
        user.groups.set(Group.objects.filter(name__in=roles))
        api.patch(f"users/{user.pk}/", **api.get(f"users/{user.pk}/"))
        assert sorted(role.name for role in user.groups.all()) == roles
    assert api.patch(f"users/{user.pk}/", role=None)["role"] is None
    api.expect(400, "PATCH", "profile/", {"first_nmae": "Dana"})


def test_a_domain_rule_that_cannot_match_is_refused_and_one_that_does_not_is_warned_of(
    api, etl, admin_client
):
    api.push_job(etl, "orders", ["finance"])
    assert (
        "shop:finance"
        in submit(admin_client, "/admin/access/domain/add/", name="A", schemas="shop.finance").text
    )
    assert not Domain.objects.exists()
    saved = submit(admin_client, "/admin/access/domain/add/", name="A", tags="finanse")
    assert [own for own in saved.context["messages"] if "finanse" in str(own)]


def test_a_deleted_subscription_is_gone(api, admin_client):
    subscription = api.create("subscriptions/", report="fail")
    admin_client.post(f"/admin/audiences/subscription/{subscription['id']}/delete/", {"post": "yes"})
    assert api.list("subscriptions/") == []
