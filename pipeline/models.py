from datetime import timedelta
from uuid import UUID

from django.db import models
from django.utils import timezone

from access.gate import signed_in
from access.models import AnyUser
from common.formatting import format_utc

HANDOFF_LIFETIME = timedelta(hours=1)


class Queue(models.TextChoices):
    FAST = "fast"
    SLOW = "slow"
    HELD = "held"  # queries that wait for their warehouse to list its tables
    SET_ASIDE = "set_aside"


class Entry(models.Model):
    """One entry of the inbox: a request body that was accepted and is not processed yet."""

    kind = models.CharField(max_length=40)
    # An integration's or a warehouse's id. A foreign key would make intake wait for locks on that row.
    source_id = models.UUIDField(null=True, blank=True)
    # The transport: how the body arrived.
    route = models.CharField(max_length=20, default="push")
    lane = models.CharField(max_length=10, choices=Queue.choices)
    body = models.BinaryField()
    # Roughly the number of events, which limits the size of a batch.
    weight = models.IntegerField(default=1)
    received_at = models.DateTimeField(default=timezone.now)
    tries = models.IntegerField(default=0)
    error = models.TextField(blank=True)
    # For an entry that is set aside: whether its secrets are masked, and whether the admins were notified.
    is_reviewed = models.BooleanField(db_default=False)
    is_told = models.BooleanField(db_default=False)

    class Meta:
        verbose_name = "inbox entry"
        verbose_name_plural = "inbox entries"
        indexes = [models.Index(fields=["lane", "id"]), models.Index(fields=["lane", "source_id", "id"])]

    def __str__(self) -> str:
        return f"{self.kind} entry {self.pk}"


class Pulse(models.Model):
    """A heartbeat: when a worker or a periodic task last ran, on any machine."""

    name = models.CharField(primary_key=True, max_length=100)
    at = models.DateTimeField()
    # When it last started again after downtime. Grace periods count from this time.
    steady_since = models.DateTimeField()

    def __str__(self) -> str:
        return self.name


class Downtime(models.Model):
    """A time in which the drain had no heartbeat. Events that were pushed then may have been lost."""

    started_at = models.DateTimeField(unique=True)
    ended_at = models.DateTimeField()

    def __str__(self) -> str:
        return f"Downtime from {format_utc(self.started_at)}"


class JournalPage(models.Model):
    """The failures and recoveries of one integration in one batch. Backtests replay these pages."""

    integration_id = models.UUIDField()
    at = models.DateTimeField()
    is_history = models.BooleanField(default=False)
    beats = models.TextField()

    class Meta:
        indexes = [models.Index(fields=["integration_id", "at", "id"]), models.Index(fields=["at"])]


class Handoff(models.Model):
    """Data kept for one user between two requests, which may reach different machines."""

    id = models.UUIDField(primary_key=True)
    user_id = models.UUIDField()
    body = models.TextField()
    left_at = models.DateTimeField(db_index=True)

    @classmethod
    def leave(cls, user: AnyUser, pk: UUID, body: str) -> None:
        cls(pk, signed_in(user).pk, body, timezone.now()).save()

    @classmethod
    def find(cls, user: AnyUser, pk: UUID) -> str | None:
        return cls.objects.filter(pk=pk, user_id=signed_in(user).pk).values_list("body", flat=True).first()
