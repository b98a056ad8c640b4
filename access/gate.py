"""The permission gate: the one place that decides who may read or write what.

A user may act on a row in two ways. Either a role allows the action and the row is in one of the user's
domains, or the user has a grant on that row. Each model describes itself to the gate: see `Guarded`.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeVar
from uuid import UUID

from django.contrib.auth.models import Group, Permission
from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.db.models import Model, Q, QuerySet
from guardian.models import GroupObjectPermission, UserObjectPermission

from access.models import AnyUser, Domain, Guarded, Team, User
from access.scope import MAX_SCOPES_KEPT, Scope, reuse_scope
from common.db.constant_queries import compile_exists, compile_rows
from common.db.precompiled import precompiled

M = TypeVar("M", bound=Model)
G = TypeVar("G", bound=Guarded)


def permitted(user: AnyUser, action: str, queryset: QuerySet[M]) -> QuerySet[M]:
    """The rows on which the user may take an action, such as `view`, `change`, `delete` or `publish`."""
    if not user.is_active:
        return queryset.none()
    model: Any = queryset.model
    scope, permission = scope_of(user), permission_name(action, model)
    by_role = permission in scope.permissions
    if user.is_superuser or (by_role and scope.all_domains and not getattr(model, "personal", False)):
        return queryset.all()
    if (model, action) not in scope.compiled:
        allowed = Q(pk__in=scope.granted(permission))
        if parent_ids := _granted_parent_ids(user, action, model):
            allowed |= Q((f"{model.grant_parent}__in", parent_ids))
        if by_role and issubclass(model, Guarded):
            allowed |= model.in_scope(scope, action)
        scope.compiled[model, action] = precompiled(model, allowed)
    return queryset.filter(scope.compiled[model, action])


def visible(user: AnyUser, model: type[M]) -> QuerySet[M]:
    return permitted(user, "view", model._default_manager.all())


def in_domain(domain: Domain | None, rows: QuerySet[G]) -> QuerySet[G]:
    """The rows that are in a domain. None means the whole account."""
    return rows.filter(rows.model.in_scope(Scope.of_domains([domain]), "view")) if domain else rows


def may(user: AnyUser, action: str, target: Model | type[Model]) -> bool:
    """Whether the user may take the action on a row. Given a model, whether a role allows the action.

    Given a model that is `edited_with_parent`, a grant to change any parent counts too. For example, a
    grant on one job lets the user open the form that adds an SLA. The SLA's job is checked on saving.
    """
    if isinstance(target, type):
        by_grant = action != "view" and _granted_parent_ids(user, action, target)
        return bool(by_grant or user.has_perm(permission_name(action, target)))
    return permitted(user, action, _stored(target)).exists()


def require(user: AnyUser, action: str, target: Model | type[Model]) -> None:
    """Like `may`, but raises `PermissionDenied` with the reason."""
    if not may(user, action, target):
        noun = target._meta.verbose_name
        if may(user, action, target._meta.model):
            raise PermissionDenied(f"You may {action} a {noun} only inside your own domains.")
        raise PermissionDenied(f"Your role does not let you {action} this {noun}.")


@contextmanager
def guarded_write(user: AnyUser, row: Model) -> Iterator[None]:
    """Wraps the code that saves a row, in a transaction.

    Permission is checked before and after the save, so an edit cannot move the row out of the user's domains.
    """
    adding = row._state.adding
    with transaction.atomic(), _protect_scope_fields(user, row):
        require(user, "add" if adding else "change", type(row) if adding else row)
        yield
        require(user, "add" if adding else "change", row)


def set_related(user: AnyUser, manager: Any, chosen: Any) -> None:
    """Sets a many-to-many relation, and keeps the members that the user cannot see."""
    hidden = manager.exclude(pk__in=visible(user, manager.model).values("pk"))
    manager.set([*chosen, *hidden])


def has_grant(user: AnyUser, action: str, row: Model) -> bool:
    return user.is_active and str(row.pk) in scope_of(user).granted(permission_name(action, type(row)))


def is_in_own_domains(user: AnyUser, row: Any) -> bool:
    """Whether the stored row is entirely inside the user's domains. Roles and grants do not matter here."""
    scope = scope_of(user)
    return scope.all_domains or _stored(row).filter(row.in_scope(scope, "change")).exists()


def sees_all(user: AnyUser, model: type[Model]) -> bool:
    return scope_of(user).all_domains and may(user, "view", model)


def sees_any(user: AnyUser, model: type[Model]) -> bool:
    """Whether a role or a grant could let the user see a row of the model. It reads no such rows."""
    scope = scope_of(user)
    by_role = may(user, "view", model) and (scope.all_domains or scope.domain_ids or scope.grants)
    return bool(by_role or scope.granted(permission_name("view", model)))


def permission_name(action: str, model: type[Model]) -> str:
    return f"{model._meta.app_label}.{action}_{model._meta.model_name}"


def signed_in(user: AnyUser) -> User:
    if not isinstance(user, User):
        raise PermissionDenied("Sign in first.")
    return user


def scope_of(user: AnyUser) -> Scope:
    """The scope is cached on the user object, so a request loads it once."""
    user = signed_in(user)
    if not hasattr(user, "_scope"):
        user._scope = reuse_scope(_load_scope(user))
    return user._scope


def load_rights(roles: Any) -> dict[str, Any]:
    """The `permissions` and `grants` of a scope, for these roles together."""
    return _as_rights(*_rights_queries(roles, []))


def _rights_queries(roles: Any, user_ids: Collection[UUID]) -> tuple[QuerySet, QuerySet]:
    names = Permission.objects.order_by().values_list("content_type__app_label", "codename")
    permissions = names.filter(group__in=roles).union(names.filter(user__in=user_ids))
    fields = ("content_type__app_label", "permission__codename", "object_pk")
    to_roles = GroupObjectPermission.objects.filter(group__in=roles).values_list(*fields)
    to_users = UserObjectPermission.objects.filter(user__in=user_ids).values_list(*fields)
    return permissions, to_roles.union(to_users)


def _as_rights(permissions: Iterable[Any], granted: Iterable[Any]) -> dict[str, Any]:
    grants: dict[str, list[str]] = {}
    for app, codename, pk in granted:
        grants.setdefault(f"{app}.{codename}", []).append(pk)
    return {"permissions": frozenset(f"{app}.{codename}" for app, codename in permissions), "grants": grants}


def _load_scope(user: User) -> Scope:
    if user.is_superuser:
        return Scope(user_id=user.pk, all_domains=True)
    return _scope_loader(user.pk)(user.all_domains)


@lru_cache(MAX_SCOPES_KEPT)
def _scope_loader(user_id: UUID) -> Callable[[bool], Scope]:
    """Every request runs these queries, and building them takes several times as long as running them."""

    def held(model: Any, by_user: str) -> QuerySet:
        own, of_teams = (model.objects.filter(**{path: user_id}) for path in (by_user, "teams__members"))
        return model.objects.filter(Q(pk__in=own) | Q(pk__in=of_teams)).order_by()

    domains = held(Domain, "users").query.sql_with_params()
    team_has_all_domains = compile_exists(Team.objects.filter(members=user_id, all_domains=True))
    permissions, grants = map(compile_rows, _rights_queries(held(Group, "user"), [user_id]))
    return lambda all_domains: Scope.of_domains(
        Domain.objects.raw(*domains),
        user_id=user_id,
        all_domains=all_domains or team_has_all_domains(),
        **_as_rights(permissions(), grants()),
    )


def _granted_parent_ids(user: AnyUser, action: str, model: Any) -> list[str]:
    """The ids of the parents whose grants allow the action on their children. See `Guarded.grant_parent`."""
    if not (user.is_active and issubclass(model, Guarded) and model.grant_parent):
        return []
    if action != "view" and not model.edited_with_parent:
        return []
    parent = model
    for name in model.grant_parent.split("__"):
        parent = parent._meta.get_field(name).related_model
    return scope_of(user).granted(permission_name("view" if action == "view" else "change", parent))


@contextmanager
def _protect_scope_fields(user: AnyUser, row: Model) -> Iterator[None]:
    """Refuses a change to the row's `scope_fields` by a user who can edit the row only through a grant.

    The second check in `guarded_write` cannot catch this, because the grant still holds after any edit.
    """
    if not has_grant(user, "change", row):
        yield
        return
    before = _scope_field_values(row)
    by_role = may(user, "change", type(row)) and is_in_own_domains(user, row)
    yield
    changed = [name for name, values in _scope_field_values(row).items() if values != before[name]]
    if changed and not (by_role and is_in_own_domains(user, row)):
        noun = row._meta.verbose_name
        raise PermissionDenied(f"A grant does not let you change this {noun}'s {' or '.join(changed)}.")


def _scope_field_values(row: Model) -> dict[str, set[Any]]:
    return {name: set(_stored(row).values_list(name, flat=True)) for name in getattr(row, "scope_fields", ())}


def _stored(row: Model) -> QuerySet:
    return row._meta.model._default_manager.filter(pk=row.pk)
