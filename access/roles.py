"""The four built-in roles. Each model names the lowest role for each of its actions."""

from typing import Any

from django.apps import apps
from django.contrib.auth.management import create_permissions
from django.contrib.auth.models import Group, Permission

from access.models import User

ROLES = ("viewer", "responder", "editor", "admin")


def install_roles(**_: Any) -> None:
    for app in apps.get_app_configs():
        create_permissions(app, verbosity=0)
    held: list[Permission] = []
    permissions = list(Permission.objects.select_related("content_type"))
    for role in ROLES:
        held += [permission for permission in permissions if _lowest_role(permission) == role]
        Group.objects.get_or_create(name=role)[0].permissions.add(*held)


def _lowest_role(permission: Permission) -> str:
    action = permission.codename.removesuffix(f"_{permission.content_type.model}")
    return getattr(permission.content_type.model_class(), "roles", {}).get(action, "admin")


def role_of(user: User) -> str | None:
    """The user's highest built-in role, else a role of the admins' own making."""
    names = [group.name for group in user.groups.all()]
    return next((role for role in reversed(ROLES) if role in names), names[0] if names else None)
