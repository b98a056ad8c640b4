"""The admin site and its base classes. They send every read and write through the permission gate."""

from collections.abc import Callable, Sequence
from functools import cached_property, wraps
from importlib import import_module
from typing import Any, ClassVar

from auditlog.models import LogEntry
from django import forms
from django.contrib import admin, messages
from django.contrib.admin.utils import NestedObjects, unquote
from django.contrib.admin.views.autocomplete import AutocompleteJsonView
from django.contrib.auth.models import Group
from django.core.exceptions import PermissionDenied, ValidationError
from django.core.paginator import Paginator
from django.db import models
from django.db.models import Model, ProtectedError, QuerySet
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path
from django.utils.text import capfirst

from access.audit import FieldChange, field_changes, history_of, keep_history
from access.deletion import describe_protected
from access.encryption import EncryptedJSONField
from access.gate import guarded_write, may, permitted, require, scope_of, set_related, visible
from access.grants import Holder, actions_by_holder, grant_actions, may_grant, set_grant
from access.models import AnyUser, User
from common.chunks import CHUNK_SIZE
from common.validation import Conflict
from tocsin.shared.text import printable
from ui.conflicts import NOTHING_CHANGED, check_for_conflict, is_unchanged, keep_untouched_text
from ui.filters import MAX_SEARCH_LENGTH
from ui.forms import errors_on_form, find_row, set_choices
from ui.pagination import PAGE_SIZE, paginate


class _CappedPaginator(Paginator):
    """Counts at most 10,000 rows, because counting a large table is slow."""

    @cached_property
    def count(self) -> int:
        return self.object_list.order_by()[:10_000].count()  # type: ignore[attr-defined]

    def page(self, number: Any) -> Any:
        """Sorts only the ids, because sorting whole rows with their joins is slow without an index."""
        page: Any = super().page(number)
        ids = list(page.object_list.values_list("pk", flat=True))
        page.object_list = self.object_list.filter(pk__in=ids)  # type: ignore[attr-defined]
        return page


class GatedAdmin(admin.ModelAdmin):
    """Shows every field except secrets and those in `exclude`. Only the `editable` fields can be changed."""

    editable: ClassVar[tuple[str, ...]] = ()
    can_add = False
    can_delete = False
    keeps_history = True
    explanation = ""  # shown above the list
    # Set this if `str(row)` does not tell rows apart. Given a user and some rows, it returns names by id.
    names: Callable[[AnyUser, Sequence[Any]], dict[Any, str]] | None = None

    actions: Any = None
    change_form_template = "admin/ui/change_form.html"
    list_per_page = PAGE_SIZE
    change_list_template = "admin/ui/change_list.html"
    ordering: ClassVar[Any] = ("-pk",)
    paginator = _CappedPaginator
    show_facets = admin.ShowFacets.NEVER
    show_full_result_count = False

    def __init__(self, model: type[Model], admin_site: admin.AdminSite) -> None:
        super().__init__(model, admin_site)
        if self.keeps_history:
            keep_history(model)

    # What subclasses override

    def search(self, request: HttpRequest, rows: QuerySet, text: str) -> QuerySet:
        found, has_duplicates = super().get_search_results(request, rows, text)
        return found.distinct() if has_duplicates else found

    def store(self, request: HttpRequest, obj: Any, form: forms.ModelForm) -> None:
        """Saves the row and its relations. Override it to call the function that the pages and API call."""
        with guarded_write(request.user, obj):
            obj.save()
            for name, field in form.fields.items():
                if hasattr(field, "queryset") and isinstance(getattr(obj, name), models.Manager):
                    self.save_members(request, getattr(obj, name), form.cleaned_data[name])

    def save_members(self, request: HttpRequest, members: Any, chosen: Any) -> None:
        set_related(request.user, members, chosen)

    def released_by(self, row: Any) -> list[Model]:
        """The rows that would block deleting this row, but that its `delete` method unlinks first."""
        return []

    def field_changes(self, user: AnyUser, entry: LogEntry) -> list[FieldChange]:
        return field_changes(entry)

    def refusal_reason(self, user: AnyUser, action: str, row: Any) -> str:
        """Explains a `PermissionDenied` that Django raised, because Django gives no reason."""
        nouns = self.opts.verbose_name_plural
        if not {"add": self.can_add, "change": self.editable, "delete": self.can_delete}.get(action, True):
            return f"Nobody can {action} {nouns} in the admin."
        try:
            require(user, action, row or self.model)
        except PermissionDenied as error:
            return str(error)
        if action == "add":
            return f"Only a user with all domains can add {nouns}."
        return f"Nobody can {action} this {self.opts.verbose_name} as it is now."

    # Permissions

    def get_queryset(self, request: HttpRequest) -> QuerySet:
        return permitted(request.user, "view", super().get_queryset(request))

    def get_object(self, request: HttpRequest, object_id: str, from_field: str | None = None) -> Any:
        if row := super().get_object(request, object_id, from_field):
            return row
        raise Http404

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return may(request.user, "view", obj or self.model)

    def has_add_permission(self, request: HttpRequest) -> bool:
        return self.can_add and scope_of(request.user).all_domains and may(request.user, "add", self.model)

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return bool(self.editable) and may(request.user, "change", obj or self.model)

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return self.can_delete and may(request.user, "delete", obj or self.model)

    # The list

    def get_search_results(self, request: HttpRequest, queryset: QuerySet, search_term: str) -> Any:
        text = printable(search_term)[:MAX_SEARCH_LENGTH]
        if not text:
            return queryset, False
        # A search with few matches reads the whole table. Django would run it to count, and again to list.
        found = self.search(request, queryset, text)
        ids = list(found.order_by().values_list("pk", flat=True)[: CHUNK_SIZE + 1])
        return found if len(ids) > CHUNK_SIZE else queryset.filter(pk__in=ids), False

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest | None = None) -> bool:
        """Django allows a filter on any field, which would let a user work out a hidden value."""
        return lookup.split("__")[0] in self.list_filter

    def get_list_display(self, request: HttpRequest) -> Any:
        return [_name_column(self.model, name) or name for name in super().get_list_display(request)]

    def get_changelist_instance(self, request: HttpRequest) -> Any:
        page = super().get_changelist_instance(request)
        page.title = capfirst(str(self.opts.verbose_name_plural))
        for column in page.list_display:
            if hasattr(column, "load"):
                column.load(request.user, page.result_list)
        return page

    # The form

    def get_fields(self, request: HttpRequest, obj: Any = None) -> Any:
        if obj is None:
            return list(self.editable)
        editable = list(self.editable) if self.has_change_permission(request, obj) else []
        # A select cannot offer a linked row that the user cannot see, so saving it would remove the link.
        for field in self.opts.concrete_fields:
            if field.is_relation and field.name in editable and not _may_show(request.user, obj, field):
                editable.remove(field.name)
        read_only = [
            field.name
            for field in [*self.opts.concrete_fields, *self.opts.many_to_many]
            if field.name not in (*editable, *(self.exclude or ())) and _may_show(request.user, obj, field)
        ]
        return [*editable, *read_only]

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> Any:
        return [name for name in self.get_fields(request, obj) if name not in self.editable]

    def formfield_for_dbfield(self, db_field: Any, request: Any, **kwargs: Any) -> Any:
        if db_field.is_relation:
            kwargs.setdefault("queryset", visible(request.user, db_field.related_model))
        field = super().formfield_for_dbfield(db_field, request, **kwargs)
        if field and db_field.many_to_many:
            # Django's wrapper widget loses this flag. `ui.conflicts` needs it to list additions and removals.
            field.widget.allow_multiple_selected = True
        return field

    def get_form(self, request: Any, obj: Any = None, change: bool = False, **kwargs: Any) -> Any:
        class CheckedForm(super().get_form(request, obj, change, **kwargs)):  # type: ignore[misc]
            def full_clean(self) -> None:
                super().full_clean()
                if self.is_bound and obj:
                    check_for_conflict(self)
                if refusal := getattr(request, "refusal", None):
                    with errors_on_form(self):
                        raise refusal

            def clean(self) -> Any:
                keep_untouched_text(self)
                return super().clean()

        return CheckedForm

    def render_change_form(self, request: HttpRequest, context: Any, *args: Any, **kwargs: Any) -> Any:
        row = context["original"]
        context["may_grant"] = row and may_grant(request.user, row)
        context["has_history"] = visible(request.user, LogEntry).exists()
        if row:
            context["subtitle"] = _name_of(request.user, row)
        return super().render_change_form(request, context, *args, **kwargs)

    def view_on_site(self, row: Any) -> str | None:
        return row.get_absolute_url() if hasattr(row, "get_absolute_url") else None

    # Saving and deleting

    def changeform_view(self, request: Any, *args: Any, **kwargs: Any) -> HttpResponse:
        """A refused save is rolled back. The view then runs again, to show the error on the form."""
        try:
            return super().changeform_view(request, *args, **kwargs)
        except (Conflict, PermissionDenied, ValidationError) as refusal:
            if not hasattr(request, "is_saving"):
                raise
            request.refusal = refusal
        response = super().changeform_view(request, *args, **kwargs)
        response.status_code = 403 if isinstance(request.refusal, PermissionDenied) else 200
        return response

    def save_form(self, request: Any, form: Any, change: bool) -> Any:
        request.is_saving = True
        return super().save_form(request, form, change)

    def save_model(self, request: Any, obj: Any, form: Any, change: bool) -> None:
        request.is_unchanged = is_unchanged(form)
        if not request.is_unchanged:
            self.store(request, obj, form)

    def save_related(self, request: HttpRequest, form: Any, formsets: Any, change: bool) -> None:
        """Does nothing, because `store` has already saved the relations inside the gate's checks."""

    def log_change(self, request: HttpRequest, obj: Any, message: Any) -> Any:
        return None if getattr(request, "is_unchanged", False) else super().log_change(request, obj, message)

    def message_user(self, request: HttpRequest, message: Any, *args: Any, **kwargs: Any) -> None:
        if getattr(request, "is_unchanged", False):
            super().message_user(request, NOTHING_CHANGED)
        else:
            super().message_user(request, message, *args, **kwargs)

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        """Counts the dependent rows. Django would name them, but the user may not be allowed to see them."""
        collector = NestedObjects("default", origin=objs)
        collector.collect(objs)
        released = {other for row in objs for other in self.released_by(row)}
        if blocking := collector.protected - released:
            raise ProtectedError("It is still used.", blocking)
        rows_by_model: dict[Any, Any] = collector.model_objs
        counts = {
            model._meta.verbose_name_plural: len(rows)
            for model, rows in rows_by_model.items()
            if self.admin_site.is_registered(model)
        }
        return list(_names_of(request.user, list(objs)).values()), counts, set(), []

    def delete_queryset(self, request: HttpRequest, queryset: QuerySet) -> None:
        for row in queryset:
            if not self.has_delete_permission(request, row):
                raise PermissionDenied(f"{row} cannot be deleted, so nothing was deleted.")
        for row in queryset:
            self.delete_model(request, row)

    # More pages about one row

    def get_urls(self) -> list[URLPattern]:
        grants = [self.row_route("grants", self.grants_view)] if grant_actions(self.model) else []
        patterns = [*grants, *super().get_urls()]
        for pattern in patterns:
            pattern.callback = self._with_refusal_page(pattern.callback)
        return patterns

    def row_route(self, name: str, view: Callable[[HttpRequest, Any], HttpResponse]) -> URLPattern:
        """The URL pattern of a page about one row. The view is called with the request and the row."""

        def row_view(request: HttpRequest, object_id: str) -> HttpResponse:
            return view(request, self.get_object(request, object_id))

        url_name = f"{self.opts.app_label}_{self.opts.model_name}_{name}"
        return path(f"<path:object_id>/{name}/", self.admin_site.admin_view(row_view), name=url_name)

    def row_page(
        self, request: HttpRequest, template: str, title: str, row: Any, **values: Any
    ) -> HttpResponse:
        """Renders a page about one row. The row's name replaces the `{}` in the title."""
        row_name = _name_of(request.user, row) if row else ""
        context = self.admin_site.each_context(request) | {"opts": self.opts, "title": title.format(row_name)}
        return TemplateResponse(request, template, {**context, "row": row, "row_name": row_name, **values})

    def history_view(self, request: HttpRequest, object_id: str, extra_context: Any = None) -> HttpResponse:
        row = self.get_object(request, unquote(object_id))
        page = paginate(request, permitted(request.user, "view", history_of(row)), ["-id"])
        context = {
            "page": page,
            "entries": [(entry, self.field_changes(request.user, entry)) for entry in page],
            "is_hidden": not visible(request.user, LogEntry).exists() and history_of(row).exists(),
        }
        return self.row_page(request, "admin/ui/history.html", "History of {}", row, **context)

    def grants_view(self, request: HttpRequest, row: Model) -> HttpResponse:
        """Lists and sets the grants on a row. `?user=` or `?role=` edits that holder's grant."""
        user, grants = request.user, actions_by_holder(request.user, row)
        edited: Any = find_row(visible(user, User), request.GET.get("user"))
        edited = edited or find_row(visible(user, Group), request.GET.get("role"))
        form = _GrantForm(user, row, request.POST or None, edited, grants.get(edited, []))
        if form.is_valid():
            holder = form.cleaned_data["user"] or form.cleaned_data["role"]
            with errors_on_form(form):
                set_grant(user, row, holder, [] if "revoke" in request.POST else form.cleaned_data["actions"])
                actions = actions_by_holder(user, row).get(holder)
                result = f"may now {', '.join(actions)} by a grant" if actions else "has no grant here"
                messages.success(request, f"The {_holder_type(holder)} {holder} {result}.")
                return redirect(request.path)
        holders = [(holder, _holder_type(holder), actions) for holder, actions in grants.items()]
        return self.row_page(
            request, "admin/ui/grants.html", "Grants on {}", row, form=form, holders=holders, edited=edited
        )

    def _with_refusal_page(self, view: Any) -> Any:
        """Wraps a view, so that a refusal shows an admin page with the reason and a link back."""

        @wraps(view)
        def wrapper(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
            try:
                return view(request, *args, **kwargs)
            except ProtectedError as error:
                reason = describe_protected(error, request.user)
                status = 409 if request.method == "POST" else 200
            except PermissionDenied as error:
                reason, status = str(error), 403
            except (Conflict, ValidationError) as error:
                reason, status = " ".join(getattr(error, "messages", [str(error)])), 409
            row = self.get_object(request, unquote(kwargs["object_id"])) if "object_id" in kwargs else None
            view_name = str(request.resolver_match and request.resolver_match.url_name).rpartition("_")[2]
            action = view_name if view_name in ("add", "change", "delete") else "view"
            title = "{} cannot be deleted" if action == "delete" else "Not allowed"
            reason = reason or self.refusal_reason(request.user, action, row)
            response = self.row_page(request, "admin/ui/refusal.html", title, row, reason=reason)
            response.status_code = status
            return response

        return wrapper


class RecordAdmin(GatedAdmin):
    """For rows that Tocsin records by itself, such as runs. They are read-only, and have no history."""

    keeps_history = False


def choice_labels(user: AnyUser, expected: Sequence[Model]) -> Callable[[Model], str]:
    """A `label_from_instance` for a choice field. It loads the names of the `expected` rows together."""
    names = _names_of(user, list(expected))
    return lambda row: names.get(row.pk) or _name_of(user, row)


def _may_show(user: AnyUser, row: Model, field: Any) -> bool:
    if isinstance(field, EncryptedJSONField | models.BinaryField):
        return False
    if field.is_relation:
        related = field.value_from_object(row)
        ids = {member.pk for member in related} if field.many_to_many else {related} - {None}
        return visible(user, field.related_model).filter(pk__in=ids).count() == len(ids)
    # Tocsin's internal state can name jobs and tables of any domain.
    is_internal = isinstance(field, models.JSONField) or (
        isinstance(field, models.TextField) and not field.editable
    )
    return scope_of(user).all_domains or not is_internal


class _GrantForm(forms.Form):
    user = forms.ModelChoiceField(User.objects.none(), required=False)
    role = forms.ModelChoiceField(Group.objects.none(), required=False, label="Or everyone with the role")

    def __init__(self, user: AnyUser, row: Model, data: Any, edited: Holder | None, held: list[str]) -> None:
        initial = {_holder_type(edited): edited, "actions": held} if edited else {"actions": ["view"]}
        super().__init__(data, initial=initial)
        set_choices(self.fields["user"], visible(user, User))
        set_choices(self.fields["role"], visible(user, Group))
        self.fields["actions"] = forms.MultipleChoiceField(
            choices=[(action, action.title()) for action in grant_actions(row)],
            widget=forms.CheckboxSelectMultiple,
            required=False,
            help_text="These replace the actions that they had. Every action includes View. "
            "Select none to revoke the grant.",
        )
        for name in ("user", "role") if edited else ():
            self.fields[name].disabled, self.fields[name].widget = True, forms.HiddenInput()

    def clean(self) -> None:
        if not self.errors and bool(self.cleaned_data["user"]) == bool(self.cleaned_data["role"]):
            self.add_error("user", "Choose either a user or a role.")
        check_for_conflict(self)


def _holder_type(holder: Holder) -> str:
    return "user" if isinstance(holder, User) else "role"


# Support for `GatedAdmin.names`


def _names_function(model: Any) -> Any:
    return admin.site.is_registered(model) and getattr(admin.site.get_model_admin(model), "names", None)


def _names_of(user: AnyUser, rows: Sequence[Model]) -> dict[Any, str]:
    names = rows and _names_function(type(rows[0]))
    return names(user, rows) if names else {row.pk: str(row) for row in rows}


def _name_of(user: AnyUser, row: Model) -> str:
    return _names_of(user, [row])[row.pk]


class _NameColumn:
    """A column of an admin list. It loads the names for a whole page at once."""

    def __init__(self, model: Any, id_field: str, title: str) -> None:
        self.model, self.id_field, self.short_description = model, id_field, title
        self.__name__, self.names = model._meta.model_name, dict[Any, str]()

    def load(self, user: AnyUser, rows: Sequence[Model]) -> None:
        ids = {getattr(row, self.id_field) for row in rows}
        self.names = _names_of(user, list(visible(user, self.model).filter(pk__in=ids)))

    def __call__(self, row: Model) -> str | None:
        return self.names.get(getattr(row, self.id_field))


def _name_column(model: type[Model], column: Any) -> _NameColumn | None:
    """A replacement for a column that would show `str(row)` for a model that has `names`."""
    if column == "__str__":
        return _NameColumn(model, "pk", str(model._meta.verbose_name)) if _names_function(model) else None
    for field in model._meta.concrete_fields:
        if field.name == column and field.is_relation and _names_function(field.related_model):
            return _NameColumn(field.related_model, field.attname, str(field.verbose_name))
    return None


class _NamedAutocomplete(AutocompleteJsonView):
    def get_context_data(self, **kwargs: Any) -> dict[str, Any]:
        context = super().get_context_data(**kwargs)
        self.names = _names_of(self.request.user, list(context["object_list"]))
        return context

    def serialize_result(self, obj: Model, to_field_name: str) -> dict[str, str]:
        return {**super().serialize_result(obj, to_field_name), "text": self.names[obj.pk]}


# Remove the admin pages that libraries register. They bypass the gate, and django-q2's would run any
# function that an admin names. Each app imports this module before it registers its own pages.
for _library in ("allauth.account", "allauth.socialaccount", "auditlog", "django.contrib.auth", "django_q"):
    import_module(f"{_library}.admin")
admin.site.unregister(list(admin.site._registry))
admin.site.index_title = "All records"
admin.site.index_template = "admin/ui/index.html"
admin.site.enable_nav_sidebar = False
admin.site.autocomplete_view = _NamedAutocomplete.as_view(admin_site=admin.site)  # type: ignore[method-assign, assignment]
