"""Who changed the set-up, and when, kept by django-auditlog. Of a secret, only that it changed."""

import json
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple

from auditlog.models import LogEntry
from auditlog.registry import auditlog
from django.db.models import Model
from django.db.models.signals import pre_save
from django.dispatch import receiver
from django.http import HttpRequest, HttpResponse

from access.encryption import EncryptedJSONField
from access.pages.middleware import Handler

_request: ContextVar[HttpRequest | None] = ContextVar("request", default=None)


class Change(NamedTuple):
    field: str
    old: str
    new: str


def keep_history(model: type[Model], links: Iterable[str] = ()) -> None:
    fields = model._meta.concrete_fields
    secret = [own.name for own in fields if isinstance(own, EncryptedJSONField) or own.name == "password"]
    auditlog.register(
        model,
        include_fields=[*secret, *(own.name for own in fields if own.editable)],
        exclude_fields=["last_login", "date_joined"],
        mask_fields=secret,
        mask_callable="access.history.withheld",
        m2m_fields={*links, *(own.name for own in model._meta.many_to_many)},
    )


def withheld(secret: str) -> str:
    return "" if secret == "None" else "(secret)"


def changes_in(entry: LogEntry) -> list[Change]:
    found = []
    for name, change in sorted((entry.changes or {}).items()):
        if isinstance(change, dict):
            members = ", ".join(change["objects"])
            change = ("", members) if change["operation"] == "add" else (members, "")
        texts = (value if isinstance(value, str) else json.dumps(value) for value in change)
        old, new = ("" if text in ("None", "null", "[]", "{}") else text for text in texts)
        if old or new:
            found.append(Change(name.replace("_", " ").capitalize(), old, new))
    return found


def name_the_actor(get_response: Handler) -> Handler:
    """Stands in for auditlog's middleware, which reads the user before an API key has named one."""

    def middleware(request: HttpRequest) -> HttpResponse:
        token = _request.set(request)
        try:
            return get_response(request)
        finally:
            _request.reset(token)

    return middleware


@receiver(pre_save, sender=LogEntry)
def _sign(instance: LogEntry, **_: Any) -> None:
    request = _request.get()
    if request and request.user.is_authenticated and not instance.actor_id:
        instance.actor_id, instance.actor_email = request.user.pk, request.user.email
