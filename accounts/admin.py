"""The admin pages for users, teams, roles, keys and the audit log."""

from typing import Any

from auditlog.models import LogEntry
from django import forms
from django.contrib import admin, messages
from django.contrib.auth import update_session_auth_hash
from django.contrib.auth.models import Group, Permission
from django.contrib.auth.password_validation import validate_password
from django.db.models import QuerySet, prefetch_related_objects
from django.http import HttpRequest, HttpResponse
from django.template.loader import render_to_string
from django.urls import URLPattern
from django.utils.crypto import salted_hmac
from django.utils.html import format_html
from django.utils.text import capfirst

from access.audit import field_changes
from access.gate import scope_of
from access.models import AccountSettings, AnyUser, Key, Team, User
from access.roles import ROLES, no_privilege_escalation, role_of
from accounts.effective_access import effective_access
from ui.admin import GatedAdmin, RecordAdmin
from ui.conflicts import HiddenState
from ui.templatetags.ui import when

admin.site.register(AccountSettings, GatedAdmin)
# Django's groups are called roles everywhere else in Tocsin.
Group._meta.verbose_name, Group._meta.verbose_name_plural = "role", "roles"
ROLE_SUMMARIES = {
    "viewer": "reads, and subscribes to jobs",
    "responder": "also responds to alerts, adds silences and drafts monitors",
    "editor": "also publishes monitors, edits audiences and re-runs jobs",
    "admin": "also manages integrations, warehouses, users and settings",
}


class NoEscalationAdmin(GatedAdmin):
    can_add = can_delete = True

    def store(self, request: HttpRequest, obj: Any, form: Any) -> None:
        with no_privilege_escalation(request.user, obj):
            super().store(request, obj, form)

    def delete_model(self, request: HttpRequest, obj: Any) -> None:
        with no_privilege_escalation(request.user, obj):
            obj.delete()


class HolderAdmin(NoEscalationAdmin):
    """For users and teams, which both hold roles and domains."""

    def formfield_for_dbfield(self, db_field: Any, request: Any, **kwargs: Any) -> Any:
        if db_field.name not in ("groups", "domains"):
            return super().formfield_for_dbfield(db_field, request, **kwargs)
        field = super().formfield_for_dbfield(
            db_field, request, widget=forms.CheckboxSelectMultiple, **kwargs
        )
        # Django's pop-up for adding a row cannot add a checkbox.
        field.widget.can_add_related = False
        if db_field.name == "groups":
            field.queryset, field.label_from_instance = field.queryset.order_by("pk"), _role_label
        elif not field.queryset.exists():
            field.help_text = "There are no domains yet. Add them on the Domains tab."
        return field


def _role_label(role: Group) -> str:
    return f"{role.name}: {ROLE_SUMMARIES[role.name]}" if role.name in ROLE_SUMMARIES else role.name


class UserForm(forms.ModelForm):
    new_password = forms.CharField(
        required=False,
        strip=False,
        widget=forms.PasswordInput({"autocomplete": "new-password"}),
        validators=[validate_password],
        help_text="Leave it empty to keep the password.",
    )

    class Meta:
        labels = {"groups": "Roles", "is_superuser": "Superuser"}
        help_texts = {
            "username": "",
            "is_superuser": "May do everything, and may change other superusers.",
            "groups": "Roles say what the user may do, and domains say where. Teams can add more of both.",
            "email": "Changing it signs the user out, and links that were mailed to them stop working.",
            "is_active": "Clearing this signs the user out and permanently revokes their keys.",
        }

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.instance._state.adding:
            self.fields["email"].help_text = ""
            self.fields["new_password"].help_text = (
                "Tocsin sends no invitation. If it can send mail, you can leave this empty, "
                "and ask the user to choose “Forgot your password?”."
            )
        digest = salted_hmac("seen password", self.instance.password, algorithm="sha256").hexdigest()
        self.hidden_state = {"password": HiddenState(digest, "The password was changed.")}

    def save(self, commit: bool = True) -> User:
        if self.cleaned_data["new_password"] or self.instance._state.adding:
            self.instance.set_password(self.cleaned_data["new_password"] or None)
        return super().save(commit)


def _why_sees_nothing(user: User) -> str:
    scope = scope_of(user)
    if not user.is_active or user.is_superuser or scope.grants:
        return ""
    if not scope.permissions:
        return "This user will see nothing. Give them a role, or add them to a team that has one."
    if not (scope.all_domains or scope.domain_ids):
        return "This user will see no jobs, tables or alerts. Give them a domain, or check “All domains”."
    return ""


@admin.register(User)
class UserAdmin(HolderAdmin):
    explanation = "A user's roles say what they may do, and their domains say which jobs and tables they see."
    form = UserForm
    editable = (
        "username", "email", "new_password", "groups", "all_domains", "domains", "first_name", "last_name",
        "phone", "slack_member_id", "is_active", "is_suspended", "is_superuser",
    )  # fmt: skip
    exclude = ("password", "user_permissions", "folded_name", "security_stamp")
    change_form_template = "admin/accounts/user_form.html"
    list_display = ("username", "email", "role", "all_domains", "is_active", "last_login")
    list_filter = ("is_active", "all_domains")
    ordering = ("username",)
    search_fields = ("username", "email", "first_name", "last_name")

    def get_queryset(self, request: HttpRequest) -> QuerySet:
        return super().get_queryset(request).prefetch_related("groups")

    def get_fields(self, request: HttpRequest, obj: Any = None) -> Any:
        fields = super().get_fields(request, obj)
        if not (obj and obj.is_suspended):
            fields.remove("is_suspended")
        return [*fields, "single_sign_on"] if hasattr(obj, "provider_session") else fields

    def store(self, request: HttpRequest, obj: Any, form: Any) -> None:
        super().store(request, obj, form)
        if obj == request.user:
            update_session_auth_hash(request, obj)
        if warning := _why_sees_nothing(User.objects.get(pk=obj.pk)):
            messages.warning(request, warning)

    def get_changeform_initial_data(self, request: HttpRequest) -> dict[str, Any]:
        return {"groups": Group.objects.filter(name=ROLES[0])}

    @admin.display(description="single sign-on")
    def single_sign_on(self, user: User) -> str:
        session = user.provider_session
        if not session.problem:
            return "The provider confirmed this user when it was last asked."
        if not user.is_active:
            return session.problem
        deadline = when(session.trusted_until)
        return format_html("{} Unless confirmed before {}, the user is suspended.", session.problem, deadline)

    def role(self, user: User) -> str | None:
        return "superuser" if user.is_superuser else role_of(user)

    def get_urls(self) -> list[URLPattern]:
        return [self.row_route("access", self.access_view), *super().get_urls()]

    def access_view(self, request: HttpRequest, user: User) -> HttpResponse:
        access = effective_access(request.user, user)
        return self.row_page(request, "admin/accounts/access.html", "What {} can see", user, access=access)


@admin.register(Team)
class TeamAdmin(HolderAdmin):
    explanation = "A team gives its roles and domains to each of its members."
    editable = tuple(field.name for field in [*Team._meta.fields, *Team._meta.many_to_many] if field.editable)
    filter_horizontal = ("members",)
    list_display = ("name", "all_domains")
    ordering = search_fields = ("name",)


@admin.register(Group)
class RoleAdmin(NoEscalationAdmin):
    """The built-in roles are read-only, because each upgrade gives them their permissions again."""

    explanation = "A role is a set of permissions. The four built-in roles cannot be changed."
    editable = ("name", "permissions")
    filter_horizontal = ("permissions",)
    ordering = search_fields = ("name",)

    def get_object(self, request: HttpRequest, object_id: str, from_field: str | None = None) -> Any:
        role = super().get_object(request, object_id, from_field)
        prefetch_related_objects([role], "permissions__content_type")  # Each permission's name has it.
        return role

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return super().has_change_permission(request, obj) and not (obj and obj.name in ROLES)

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return super().has_delete_permission(request, obj) and not (obj and obj.name in ROLES)

    def refusal_reason(self, user: AnyUser, action: str, row: Any) -> str:
        if row and row.name in ROLES:
            return "A built-in role cannot be changed or deleted. Add a role of your own instead."
        return super().refusal_reason(user, action, row)

    def formfield_for_dbfield(self, db_field: Any, request: Any, **kwargs: Any) -> Any:
        if db_field.is_relation:
            kwargs["queryset"] = Permission.objects.select_related("content_type")
        return super().formfield_for_dbfield(db_field, request, **kwargs)

    def save_members(self, request: HttpRequest, members: Any, chosen: Any) -> None:
        members.set(chosen)


@admin.register(Key)
class KeyAdmin(GatedAdmin):
    editable = ("name",)
    exclude = ("digest",)
    can_delete = True
    list_display = ("__str__", "user", "created_at", "revoked_at")
    list_select_related = ("user",)
    search_fields = ("name", "user__username")


@admin.register(LogEntry)
class AuditLogAdmin(RecordAdmin):
    fields = ("timestamp", "who", "action", "kind", "name", "what_changed")
    list_display = ("name", "kind", "action", "who", "timestamp", "changed")
    list_filter = ("action",)
    list_select_related = ("actor", "content_type")
    search_fields = ("object_repr", "actor__username", "actor_email")

    def get_fields(self, request: HttpRequest, obj: Any = None) -> Any:
        return self.fields

    def who(self, entry: LogEntry) -> str:
        return str(entry.actor or entry.actor_email or "Tocsin")

    def kind(self, entry: LogEntry) -> str:
        return capfirst(entry.content_type.name)

    @admin.display(ordering="object_repr")
    def name(self, entry: LogEntry) -> str:
        return str(entry.object_repr)

    def changed(self, entry: LogEntry) -> str:
        return ", ".join(change.field for change in field_changes(entry, with_names=False))

    def what_changed(self, entry: LogEntry) -> str:
        return render_to_string("admin/ui/changes.html", {"changes": field_changes(entry)})
