from django.db import models
from django.db.models import Q
from django.utils import timezone

from access.models import Guarded, User
from access.models.domain import validate_names
from access.scope import Scope
from audiences.models.report import Report
from jobs.models import Integration, Job

# The field of a user that holds their own address on each channel.
OWN_ADDRESSES = {"email": "email", "slack": "slack_member_id", "sms": "phone"}


class Subscription(Guarded):
    """One person's wish to get one report. It covers the interfaces that it names: jobs, groups or tags."""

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
    # Stored, so that a subscription whose jobs have all been deleted covers nothing.
    covers_all = models.BooleanField(
        default=False, help_text="Every job and table, of the platform if one is set."
    )
    channels = models.JSONField(default=list, validators=[validate_names])
    paused = models.BooleanField(default=False)
    # What arrived before this is not told, even if the drain reaches it later.
    active_since = models.DateTimeField(default=timezone.now, editable=False)

    roles = dict.fromkeys(["view", "add", "change", "delete"], "viewer")
    personal = True
    is_set_up = True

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
    def reach(cls, scope: Scope, action: str) -> Q:
        return Q(user=scope.user_id)
