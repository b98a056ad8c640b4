from datetime import datetime, timedelta

from django.core.exceptions import ValidationError
from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models
from django.db.models import Q
from django.utils import timezone

from access.encryption import EncryptedJSONField
from access.ids import new_id
from access.models import DomainOwned, Guarded, User
from access.models.domain import validate_names
from access.scope import Scope
from audiences.digest import Digest
from audiences.reports.records import KINDS, kind_choices
from audiences.reports.rules import validate_filters
from audiences.reports.templates import validate_template
from common.validation import parse_json_field
from jobs.models import Integration, Job
from jobs.owners import distinct_owners
from tocsin.shared.text import one_line

MAX_OWNERS, MAX_OWNER_LENGTH = 500, 500


class Audience(DomainOwned):
    """A named list of recipients, to which monitors send their alerts."""

    name = models.CharField(max_length=200, unique=True)
    description = models.TextField(blank=True, max_length=10_000)
    is_fallback = models.BooleanField(
        default=False, help_text="Notified when a message to anyone else cannot be delivered."
    )
    owners = models.JSONField(
        default=list, blank=True, help_text="The names and addresses of the owners that it answers for."
    )
    digest = models.JSONField(null=True, blank=True, help_text="Sends low priorities once a day.")

    roles = {"view": "viewer", **dict.fromkeys(["add", "change", "delete"], "editor")}
    grant_actions = ("view", "change", "delete")
    scope_fields = ("domain",)
    is_config = True

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name

    def get_absolute_url(self) -> str:
        return f"/audiences/{self.pk}/"

    def clean(self) -> None:
        if self.is_fallback and self.domain_id:
            raise ValidationError(
                {"is_fallback": "A fallback audience serves every domain, so it cannot belong to one."}
            )
        self.owners = _clean_owners(self.owners)
        if self.digest is not None:
            self.digest = parse_json_field(Digest, self.digest, "digest").model_dump(mode="json")

    @property
    def parsed_digest(self) -> Digest | None:
        return Digest.from_stored(self.digest)


def _clean_owners(owners: object) -> list[str]:
    if not isinstance(owners, list) or not all(isinstance(name, str) for name in owners):
        raise ValidationError({"owners": "Give a list of names and addresses."})
    if len(owners) > MAX_OWNERS or any(len(name) > MAX_OWNER_LENGTH for name in owners):
        message = f"Give at most {MAX_OWNERS} owners, of at most {MAX_OWNER_LENGTH} characters each."
        raise ValidationError({"owners": message})
    return distinct_owners(one_line(name, MAX_OWNER_LENGTH) for name in owners)


class DigestProgress(models.Model):
    """How far an audience's digests have got. The row stays until the last digest has been sent."""

    audience = models.OneToOneField(Audience, primary_key=True, on_delete=models.CASCADE, related_name="+")
    covered_until = models.DateTimeField(default=timezone.now)
    # An id made at that time. Ids sort by time, so a failure with a greater link id is new.
    cursor = models.UUIDField(default=new_id)
    priorities = models.JSONField(default=list)  # all that the digest has had since then
    revision = models.PositiveIntegerField(default=0)  # each edit of the digest adds one

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"Digest of {self.audience}"

    def is_due(self, digest: Digest, now: datetime) -> bool:
        # The second test is for a clock that was set back.
        return digest.next_after(self.covered_until) <= now or self.covered_until > now + timedelta(days=1)


class Recipient(Guarded):
    """One address on one channel.

    It has no audience if it is a person's own address, or if it was removed from its audience. A removed
    recipient's row stays, so that it still gets the closing message of each alert that it received.
    Retention deletes a row without an audience once its messages are gone.
    """

    audience = models.ForeignKey(
        Audience, null=True, blank=True, on_delete=models.SET_NULL, related_name="recipients"
    )
    # The id of the audience that it was removed from. Adding the address there again reuses this row.
    retired_from = models.UUIDField(null=True, blank=True, editable=False)
    # When retention first found it without an audience. Adding the address again clears it.
    retired_at = models.DateTimeField(null=True, blank=True, editable=False)
    channel = models.CharField(max_length=20)
    target = EncryptedJSONField()
    options = EncryptedJSONField(default=dict)
    label = models.CharField(max_length=400, editable=False, help_text="The target without its secret.")
    fingerprint = models.CharField(
        max_length=32, editable=False, help_text="A hash of the channel and target."
    )

    roles = Audience.roles
    grant_parent = "audience"
    is_config = True

    class Meta:
        ordering = ["id"]

    def __str__(self) -> str:
        return f"{self.channel}: {self.label}"

    @classmethod
    def in_scope(cls, scope: Scope, action: str) -> Q:
        return Q(audience__domain__in=scope.domain_ids) | Q(
            audience__in=scope.granted(f"audiences.{action}_audience")
        )


class Delivery(Guarded):
    """One message for one recipient, and the result of sending it. These rows are the outbox."""

    class State(models.TextChoices):
        PENDING = "pending"
        SENT = "sent"
        UNDELIVERABLE = "undeliverable"
        FOLDED = "folded", "Folded into a summary"
        # A test message that failed. The user saw the error, so there is no retry and no system notice.
        FAILED_TEST = "failed_test"

    recipient = models.ForeignKey(
        Recipient, on_delete=models.PROTECT, related_name="deliveries", db_index=False
    )
    # Not a foreign key, because this app may not depend on the alerts app.
    alert_id = models.UUIDField(null=True, blank=True, db_index=True)
    # Messages in one thread are sent in the order of `sequence`, as replies to the first.
    thread = models.CharField(max_length=100, blank=True)
    sequence = models.IntegerField(default=0)
    # The destination, from `Channel.destination`. Its deliveries share a limit on concurrent sends.
    lane = models.CharField(max_length=60)
    message = models.JSONField()
    state = models.CharField(max_length=20, choices=State.choices, default=State.PENDING.value)
    created_at = models.DateTimeField(default=timezone.now)
    # During a send, this is the end of the sender's lease.
    next_try_at = models.DateTimeField(default=timezone.now)
    tries = models.IntegerField(default=0)
    finished_at = models.DateTimeField(null=True, blank=True)
    error = models.TextField(blank=True)
    receipt = models.JSONField(default=dict, blank=True)
    # When to next ask the service that accepted the message whether it has arrived.
    confirm_at = models.DateTimeField(null=True, blank=True)
    # True if a system notice has said that this delivery failed, or if no such notice is wanted.
    trouble_told = models.BooleanField(default=False)

    class Meta:
        verbose_name_plural = "deliveries"
        indexes = [
            models.Index(fields=["state", "lane", "next_try_at"]),
            models.Index(fields=["thread", "state", "sequence"]),
            models.Index(
                fields=["finished_at"], condition=Q(finished_at__isnull=False), name="delivery_ended"
            ),
            models.Index(
                fields=["confirm_at"], condition=Q(confirm_at__isnull=False), name="delivery_unconfirmed"
            ),
            models.Index(fields=["recipient", "-created_at"]),
            models.Index(
                fields=["created_at"], condition=Q(error__gt="", trouble_told=False), name="delivery_untold"
            ),
            models.Index(
                fields=["created_at"], condition=Q(error__gt="", trouble_told=True), name="delivery_told"
            ),
        ]

    @property
    def channel(self) -> str:
        return self.lane.partition(":")[0]

    @classmethod
    def in_scope(cls, scope: Scope, action: str) -> Q:
        return Q(recipient__in=Recipient.objects.filter(Recipient.in_scope(scope, "view")).values("pk"))


class Pace(models.Model):
    """A rate limiter's record of the last few times that something happened.

    Storms use it to count new alerts, and system notices to space out digests. The id is derived from
    the name of what is counted.
    """

    id = models.UUIDField(primary_key=True)
    moments = models.JSONField(default=list)  # Unix times, oldest first

    def count_within(self, period: timedelta, now: datetime) -> int:
        return sum(moment > (now - period).timestamp() for moment in self.moments)

    def record(self, now: datetime, keep: int) -> None:
        self.moments = [*self.moments, now.timestamp()][-keep:]


class CatalogueEntry(Guarded):
    """The base of capabilities and reports. Every user may see these, whatever their domains are."""

    name = models.CharField(max_length=200, unique=True)
    description = models.CharField(max_length=500, blank=True)

    is_config = True

    class Meta:
        abstract = True

    def __str__(self) -> str:
        return self.name

    @classmethod
    def in_scope(cls, scope: Scope, action: str) -> Q:
        return Q(pk__isnull=False) if action == "view" else super().in_scope(scope, action)


class Capability(CatalogueEntry):
    """A group of related reports, such as Pipeline Health."""

    class Meta:
        ordering = ["id"]
        verbose_name_plural = "capabilities"


class Report(CatalogueEntry):
    """What users subscribe to: filters that select records, and templates for the message about them."""

    slug = models.SlugField(max_length=100, unique=True, help_text="Its name in the API.")
    capability = models.ForeignKey(Capability, on_delete=models.PROTECT, related_name="reports")
    is_enabled = models.BooleanField(
        default=True, help_text="When this is off, the report sends nothing and takes no new subscribers."
    )
    kind = models.CharField("kind of record", max_length=20, choices=kind_choices)
    filters = models.JSONField(
        default=list,
        blank=True,
        help_text="A record must match all filters. For example: "
        '[{"field": "status", "op": "is", "value": ["failed", "error"]}].',
    )
    window_hours = models.PositiveIntegerField(
        default=12,
        validators=[MinValueValidator(1), MaxValueValidator(24 * 366)],
        help_text="A record that is older than this when it arrives is left out.",
    )
    subject = models.CharField(max_length=500, help_text="A template, such as {{ job }} failed.")
    body = models.TextField(
        blank=True, max_length=4000, help_text="A template. The records are listed below it."
    )
    severity = models.CharField(
        max_length=10,
        default="error",
        choices=[(name, name.title()) for name in ("error", "warning", "info")],
    )

    EDITABLE = (
        "name", "slug", "description", "capability", "is_enabled", "kind", "filters", "window_hours",
        "subject", "body", "severity",
    )  # fmt: skip

    class Meta:
        ordering = ["capability", "id"]

    def clean(self) -> None:
        if self.kind not in KINDS:
            return
        # The admin's form reads an empty box as None.
        self.filters, errors = self.filters or [], {}
        for name in ("filters", "subject", "body"):
            validate = validate_filters if name == "filters" else validate_template
            try:
                validate(getattr(self, name), KINDS[self.kind])
            except ValidationError as error:
                errors[name] = error.messages
        if errors:
            raise ValidationError(errors)


class Subscription(Guarded):
    """Sends one report to one user, for the jobs that it selects by id, group or tag."""

    user = models.ForeignKey(User, on_delete=models.CASCADE, related_name="subscriptions")
    report = models.ForeignKey(Report, on_delete=models.PROTECT, related_name="subscriptions")
    integration = models.ForeignKey(
        Integration,
        null=True,
        blank=True,
        on_delete=models.CASCADE,
        related_name="+",
        verbose_name="platform",
    )
    jobs = models.ManyToManyField(Job, blank=True, related_name="+")
    groups = models.JSONField(default=list, blank=True, validators=[validate_names])
    tags = models.JSONField(default=list, blank=True, validators=[validate_names])
    # Not derived from the lists above: deleting a subscription's last job must not make it cover all jobs.
    covers_all = models.BooleanField(
        default=False, help_text="Every job and table, of the platform if one is set."
    )
    channels = models.JSONField(default=list, validators=[validate_names])
    paused = models.BooleanField(default=False)
    # Records that arrived before this time send no message, even if they are processed later.
    active_since = models.DateTimeField(default=timezone.now, editable=False)

    roles = dict.fromkeys(["view", "add", "change", "delete"], "viewer")
    personal = True
    is_config = True

    class Meta:
        ordering = ["id"]

    def __str__(self) -> str:
        return f"{self.report} for {self.user}"

    def get_absolute_url(self) -> str:
        return f"/subscriptions/{self.pk}/"

    def set_paused(self, paused: bool) -> None:
        if self.paused and not paused:
            self.active_since = timezone.now()
        self.paused = paused

    @classmethod
    def in_scope(cls, scope: Scope, action: str) -> Q:
        return Q(user=scope.user_id)
