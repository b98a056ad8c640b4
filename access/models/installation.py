"""State of the installation as a whole."""

import re
from typing import TypeVar

from django.core.exceptions import ValidationError
from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models
from django.db.models.expressions import RawSQL

from access.ids import derived_id
from access.models.base import Guarded
from access.models.user import User
from common.baselines.calendar import countries

M = TypeVar("M", bound=models.Model)
_SETTINGS_ID = derived_id("account settings")


def sensitive_columns() -> list[str]:
    words = (
        "address",
        "birth",
        "card",
        "email",
        "iban",
        "name",
        "password",
        "phone",
        "secret",
        "ssn",
        "token",
    )
    return [f"*{word}*" for word in words]


def validate_short_list(names: list[str]) -> None:
    if len(names) > 200 or any(len(name) > 200 for name in names):
        raise ValidationError("Give at most 200 names, of at most 200 characters each.")


def validate_function_names(names: list[str]) -> None:
    validate_short_list(names)
    if not all(re.fullmatch(r"[\w$-]+(\.[\w$]+){0,2}", name) for name in names):
        raise ValidationError("Write each function as the SQL calls it, without quotes or brackets.")


class AccountSettings(Guarded):
    """The settings that admins change while Tocsin runs. There is one row."""

    class SampleRows(models.TextChoices):
        ON_REQUEST = "on_request", "Fetch them only when someone asks, and never store them"
        STORE = "store", "Also fetch and store them when a breach begins"
        SEND = "send", "Store them, and send the first three in the alert's messages"

    model_notifications = models.JSONField(default=list, blank=True)
    # The statuses that were selected when owner notices were last turned off.
    paused_model_notifications = models.JSONField(default=list, blank=True, editable=False)
    holidays = models.CharField(
        max_length=2,
        blank=True,
        help_text="A country code such as US. Learned limits expect less data on its holidays.",
    )

    sql_functions = models.JSONField(default=list, blank=True, validators=[validate_function_names])
    sample_rows = models.CharField(
        max_length=20, choices=SampleRows.choices, default=SampleRows.ON_REQUEST.value
    )
    sample_days = models.PositiveSmallIntegerField(
        default=7, validators=[MinValueValidator(1), MaxValueValidator(90)]
    )
    masked_columns = models.JSONField(default=sensitive_columns, blank=True, validators=[validate_short_list])

    roles = {}

    class Meta:
        verbose_name_plural = "account settings"

    def __str__(self) -> str:
        return "Account settings"

    def clean(self) -> None:
        if self.holidays and self.holidays not in countries():
            raise ValidationError({"holidays": 'Give a two-letter country code such as US, or "" for none.'})

    @classmethod
    def load(cls) -> "AccountSettings":
        return cls.objects.filter(pk=_SETTINGS_ID).first() or cls(pk=_SETTINGS_ID)


class Revision(models.Model):
    """One row, whose token changes with each edit to the configuration. See `access.config_cache`."""

    token = models.CharField(max_length=32)


class Deletion(models.Model):
    """A deletion that has started and not finished. See `access.deletion`."""

    id = models.UUIDField(primary_key=True)  # the id of the row that is being deleted
    model = models.CharField(max_length=100)
    # The row's name, for the audit log. The row itself is renamed at once, so that the name can be reused.
    name = models.CharField(max_length=200, blank=True)
    user = models.ForeignKey(User, null=True, on_delete=models.SET_NULL, related_name="+")
    worked_at = models.DateTimeField(auto_now=True)

    class Meta:
        default_permissions = ()


class WithoutDeleted(models.Manager[M]):
    """A default manager that hides a row as soon as its deletion starts."""

    def get_queryset(self) -> models.QuerySet[M]:
        # Plain SQL, because Django would build and compile this subquery again for each query.
        return super().get_queryset().exclude(pk__in=RawSQL("SELECT id FROM access_deletion", ()))
