from django.db import models
from django.db.models import Q

from access.models import Guarded
from access.scope import Scope
from lineage.models.warehouse import Warehouse


class Outcome(models.TextChoices):
    USED = "used", "Became lineage"
    UNTAGGED = "untagged", "No job tag"
    NO_TABLES = "no_tables", "Named no table"
    BAD_TAG = "bad_tag", "Malformed tag"
    UNKNOWN_JOB = "unknown_job", "Unknown job"
    AMBIGUOUS_JOB = "ambiguous_job", "Ambiguous tag"
    TOO_LARGE = "too_large", "Too large"
    UNPARSABLE = "unparsable", "Unparsable"


class OfWholeWarehouse(Guarded):
    """Names tables and jobs from all over a warehouse, so seeing some of its tables is not enough."""

    class Meta:
        abstract = True

    @classmethod
    def reach(cls, scope: Scope, action: str) -> Q:
        return Q(warehouse__in=Warehouse.objects.filter(Warehouse.reach(scope, "change")))


class QueryTally(OfWholeWarehouse):
    """How many of a warehouse's queries ended one way, for one reason."""

    warehouse = models.ForeignKey(Warehouse, on_delete=models.CASCADE, related_name="query_tallies")
    outcome = models.CharField(max_length=20, choices=Outcome.choices)
    cause = models.TextField(blank=True)
    example = models.TextField(blank=True, help_text="The start of one such query, without its literals.")
    count = models.BigIntegerField(default=0)
    first_seen_at = models.DateTimeField()
    last_seen_at = models.DateTimeField()

    class Meta:
        verbose_name_plural = "query tallies"
        indexes = [models.Index(fields=["last_seen_at", "id"])]


class QueryLog(OfWholeWarehouse):
    """How far a warehouse's query log has been read."""

    warehouse = models.OneToOneField(Warehouse, on_delete=models.CASCADE, related_name="query_log")
    is_enabled = models.BooleanField(default=True)
    position = models.JSONField(default=dict, blank=True, editable=False)
    due_at = models.DateTimeField(null=True, blank=True, editable=False)
    collected_at = models.DateTimeField(null=True, blank=True, editable=False)
    error = models.TextField(blank=True, editable=False)

    def __str__(self) -> str:
        return f"Query log of {self.warehouse}"
