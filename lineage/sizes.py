"""Reads stored measurements."""

from collections.abc import Collection, Iterable
from datetime import datetime, timedelta
from uuid import UUID

from django.db.models import F, OuterRef, QuerySet, Subquery
from django.db.models.functions import Coalesce
from django.utils import timezone

from lineage.charts import Chart, draw
from lineage.measuring import Gauge
from lineage.models import Measurement, Table


def sized(gauge: Gauge) -> QuerySet:
    """The measurements that know the gauge, as `size`. A count stands in for a missing estimate."""
    size = Coalesce("estimated_rows", "rows") if gauge == "estimated_rows" else F(gauge)
    return Measurement.objects.annotate(size=size).filter(size__isnull=False)


def one_for_each(table_ids: Collection[UUID], ordered: QuerySet) -> QuerySet:
    """The id of each table's first measurement in `ordered`, as a subquery."""
    first = ordered.filter(table=OuterRef("pk")).values("pk")[:1]
    return Table.objects.filter(pk__in=table_ids).values(first=Subquery(first))


def attach_latest(tables: Iterable[Table]) -> None:
    """Sets `latest` on each table, in one query."""
    by_id = {table.pk: table for table in tables}
    found = Measurement.objects.filter(pk__in=one_for_each(by_id, Measurement.objects.order_by("-at")))
    latest = {measurement.table_id: measurement for measurement in found}
    for pk, table in by_id.items():
        vars(table)["latest"] = latest.get(pk)


def size_charts(table: Table, days: int) -> list[Chart]:
    now = timezone.now()

    def chart(title: str, gauge: Gauge) -> Chart | None:
        recent = sized(gauge).filter(table=table, at__gte=now - timedelta(days=days)).order_by("at")
        points = [(datetime.timestamp(at), size) for at, size in recent.values_list("at", "size")]
        return draw(title, points[0][0], now.timestamp(), points) if points else None

    charts = (chart("Rows", "rows") or chart("Rows, estimated", "estimated_rows"), chart("Bytes", "bytes"))
    return [chart for chart in charts if chart]
