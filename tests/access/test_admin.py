import pytest
from auditlog.models import LogEntry
from django.apps import apps
from django.contrib import admin
from django.contrib.auth.models import Group, Permission
from django.contrib.contenttypes.models import ContentType
from guardian.models import UserObjectPermission

from access.admin.base import GatedAdmin
from access.grants import drop_orphans
from access.models import Domain, Guarded, User
from jobs.models import Job
from monitors.models import Monitor
from tests.support.driver import run_event
from tests.support.forms import form_values
from tests.support.pages import browsing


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
    drop_orphans()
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
    assert not [word for word in ("md5$", "a-secret-path", "whsec_", "digest") if word in history]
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
    assert "Someone else changed" in submit(admin_client, f"{url}change/", priority="P2", seen_version=1).text
    admin_client.post(f"{url}delete/", {"post": "yes"})
    assert list(Monitor.with_deleted.values_list("priority", "status")) == [("P1", "deleted")]


def test_a_domain_in_use_cannot_be_deleted(api, etl, admin_client):
    domain = api.create("domains/", name="used")
    api.monitor(etl, domain=domain["id"])
    assert (
        "protected" in admin_client.post(f"/admin/access/domain/{domain['id']}/delete/", {"post": "yes"}).text
    )
    assert Domain.objects.exists()
