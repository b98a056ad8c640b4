"""Loads the measurements that a comparison reads, and no others."""

from collections import defaultdict
from collections.abc import Collection
from datetime import datetime, timedelta
from uuid import UUID

from django.db.models import F, OuterRef, Q, QuerySet, Subquery
from django.db.models.functions import Coalesce

from lineage.measuring import Gauge
from lineage.models import Table
from lineage.models.measurement import Measurement
from monitors.volume.arithmetic import Comparison, Series

# With more ends than this, one range is quicker to ask for than a range around each.
MAX_RANGES = 40
Range = tuple[datetime, datetime]


def ranges_read(rule: Comparison, earliest: datetime, latest: datetime) -> tuple[Range, ...]:
    """What runs at any time from `earliest` to `latest` may look at."""
    (step, count), tolerance = rule.grid, timedelta(seconds=rule.tolerance)
    if rule.kind == "unchanged" or count > MAX_RANGES or step < rule.lookback:
        return ((earliest - timedelta(seconds=rule.span) - tolerance, latest),)
    leads = (timedelta(seconds=step * number) for number in range(count + 1))
    return tuple((earliest - lead - tolerance, latest - lead + tolerance) for lead in leads)


def load_series(
    table_ids: Collection[UUID], gauge: Gauge, ranges: Collection[Range], until: datetime
) -> dict[UUID, Series]:
    """The measurements in the ranges, with each table's first and last. Tables with none are left out."""
    points: dict[UUID, dict[float, int]] = defaultdict(dict)
    own = _sized(gauge).filter(table=OuterRef("pk"), at__lte=until).values("pk")
    tables = Table.objects.filter(pk__in=table_ids)
    ends = Q(pk__in=tables.values(end=Subquery(own.order_by("at")[:1]))) | Q(
        pk__in=tables.values(end=Subquery(own.order_by("-at")[:1]))
    )
    for chosen in (ends, *(Q(table__in=table_ids, at__range=each) for each in ranges)):
        for table_id, at, size in _sized(gauge).filter(chosen).values_list("table", "at", "size").iterator():
            points[table_id][at.timestamp()] = size
    return {pk: Series(*zip(*sorted(sizes.items()), strict=True)) for pk, sizes in points.items()}


def _sized(gauge: Gauge) -> QuerySet:
    size = Coalesce("estimated_rows", "rows") if gauge == "estimated_rows" else F(gauge)
    return Measurement.objects.annotate(size=size).filter(size__isnull=False)
