"""Reads back the history of tables' sizes and writes, which is stored only when something changes."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from datetime import datetime
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple
from uuid import UUID

from django.db.models import FloatField, Func, TextField
from django.db.models.functions import Cast

from common.chunks import in_chunks
from lineage.measurements import first_measurement_ids
from lineage.models import Measurement, Table

# at, since, rows, change, written_at
StoredRow = tuple[float, float | None, int | None, str, float | None]
_WITHOUT_TABLE = itemgetter(1, 2, 3, 4, 5)


class Write(NamedTuple):
    """A table was written at least once between two times. They are equal if the warehouse gave the time."""

    earliest: float
    latest: float
    # False if the table may or may not have been written, for example when a counter was reset.
    is_certain: bool = True

    @property
    def at(self) -> float:
        return (self.earliest + self.latest) / 2


@dataclass
class History:
    """What is known about one table's past, oldest first. Times are epoch seconds."""

    # Exact row counts: at each change, at the last look before it, and at the last time the count was known.
    sizes: list[tuple[float, int]] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)
    started: float | None = None
    # Nothing is known about the time after this, so a table must not be called stale for it.
    known_until: float | None = None
    # False if `writes` lacks the writes that left the size unchanged.
    sees_writes: bool = False


def load_histories(tables: Collection[Table], since: datetime) -> dict[UUID, History]:
    """The history from `since`, and the last size and write before it. `tables` must be freshly loaded."""
    histories = {}
    for chunk in in_chunks(tables):
        by_id = {table.pk: table for table in chunk}
        older = Measurement.objects.filter(at__lt=since).order_by("-at")
        last_size, last_write = older.exclude(rows=None), older.exclude(change="")
        recent = Measurement.objects.filter(table__in=by_id, at__gte=since)
        before = Measurement.objects.filter(pk__in=first_measurement_ids(by_id, last_size, last_write))
        stored: dict[UUID, list[StoredRow]] = {pk: [] for pk in by_id}
        for measurements in (before, recent):
            # Text and numbers, because building UUIDs and datetimes would take most of the time.
            rows = measurements.order_by("table_id", "at").values_list(
                Cast("table", TextField()),
                _Epoch("at"),
                _Epoch("since"),
                "rows",
                "change",
                _Epoch("written_at"),
            )
            for pk, group in groupby(rows, itemgetter(0)):
                stored[UUID(pk)] += map(_WITHOUT_TABLE, group)
        for pk, table in by_id.items():
            looked_at = round(table.looked_at.timestamp(), 3) if table.looked_at else None
            histories[pk] = build_history(stored[pk], looked_at, table.sees_writes)
    return histories


def build_history(rows: Iterable[StoredRow], looked_at: float | None, sees_writes: bool) -> History:
    history = History(sees_writes=sees_writes)
    sizes, writes = history.sizes, history.writes
    size = None  # the row count, while no write has put it in doubt
    for at, since, count, change, written_at in rows:
        if history.started is None:
            history.started = at
        if size is not None and since is not None and since > sizes[-1][0]:
            sizes.append((since, size))
        if change:
            if written_at is None:
                if since is not None or writes:
                    _add_write(
                        writes, Write(writes[-1].latest if since is None else since, at, change == "write")
                    )
            elif not writes or written_at > writes[-1].latest:
                writes.append(Write(written_at, written_at))
            elif written_at > writes[-1].earliest:
                writes[-1] = Write(written_at, written_at)
            size = None
        if count is not None:
            if size is not None and count != size:
                writes.append(Write(sizes[-1][0], at))
            sizes.append((at, count))
            size = count
    if size is not None and looked_at is not None and looked_at > sizes[-1][0] + 0.01:
        sizes.append((looked_at, size))
    last_size_at = None if sees_writes or not sizes else sizes[-1][0]
    history.known_until = max(filter(None, (looked_at, last_size_at)), default=None)
    if history.started is None:
        history.started = history.known_until
    return history


def _add_write(writes: list[Write], write: Write) -> None:
    """A volume rule's count may have shown this write already, between the two looks."""
    if not writes or writes[-1].latest <= write.earliest:
        writes.append(write)


class _Epoch(Func):
    """A time as epoch seconds, to the millisecond."""

    template = "ROUND(EXTRACT(epoch FROM %(expressions)s)::numeric, 3)::float"
    output_field = FloatField()

    def get_db_converters(self, connection: Any) -> list[Any]:
        return []  # Both databases return floats, and Django would convert each of them again.

    def as_sqlite(self, compiler: Any, connection: Any, **extra: Any) -> Any:
        # SQLite rounds to decimals by printing the number, which is four times slower.
        template = "ROUND((julianday(%(expressions)s) - 2440587.5) * 86400000) / 1000"
        return self.as_sql(compiler, connection, template=template, **extra)
