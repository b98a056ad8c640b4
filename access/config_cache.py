"""Keeps configuration (monitors, audiences, keys and so on) in memory, and still sees each edit at once.

The database holds one random token. Saving or deleting a configuration row replaces the token in the same
transaction, and each use of the cache compares it. Code that edits configuration with `update` or a bulk
write sends no signals, so it must call `invalidate_config` itself.
"""

import secrets
from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, TypeVar

from django.apps import apps
from django.db import connection
from django.db.models.signals import m2m_changed, post_delete, post_save

from access.models import Revision

T = TypeVar("T")
_MAX_RESULTS = 10_000
_CONFIG_APPS = ("access", "auth", "guardian")


def cached_config(load: Callable[..., T]) -> Callable[..., T]:
    """Caches a function's results until the configuration is next edited. A call costs one small query."""
    results: dict[Hashable, tuple[Any, T]] = {}

    @wraps(load)
    def cached(*arguments: Hashable) -> T:
        with connection.cursor() as cursor:
            cursor.execute("SELECT token FROM access_revision")
            token = cursor.fetchone()
        found = results.get(arguments)
        if found is None or found[0] != token:
            if len(results) >= _MAX_RESULTS:
                results.clear()
            found = results[arguments] = (token, load(*arguments))
        return found[1]

    return cached


def invalidate_config() -> None:
    """Makes every process load its cached configuration again."""
    token = secrets.token_hex(16)
    with connection.cursor() as cursor:
        cursor.execute("UPDATE access_revision SET token = %s", [token])
        has_row = cursor.rowcount
    if not has_row:
        Revision.objects.update_or_create(pk=1, defaults={"token": token})


def connect_signals() -> None:
    """Configuration is the access models, each model with `is_config = True`, and many-to-many links."""
    for model in apps.get_models():
        is_config = model._meta.app_label in _CONFIG_APPS or getattr(model, "is_config", False)
        if is_config and model is not Revision:
            post_save.connect(_on_edit, sender=model)
            post_delete.connect(_on_edit, sender=model)
    m2m_changed.connect(_on_edit)


def _on_edit(action: str = "post_save", update_fields: Any = None, **_: Any) -> None:
    if action.startswith("post_") and update_fields != {"last_login"}:
        invalidate_config()
