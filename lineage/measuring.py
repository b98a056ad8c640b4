"""Reads sizes from a warehouse, and stores them."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal

from django.utils import timezone

from access.chunks import in_chunks
from lineage.identity import tables_named
from lineage.models import Measurement, Table, Warehouse
from lineage.names import TableName
from lineage.warehouses.base import Listed, Session, WarehouseError

# A column of Measurement.
Gauge = Literal["rows", "estimated_rows", "bytes"]
# Below the task queue's limit, so that slow tables are reported instead of killing the task.
MAX_SECONDS = 20 * 60


def measure(
    warehouse: Warehouse, wanted: Mapping[Table, set[Gauge]]
) -> Iterator[tuple[Measurement, dict[Gauge, str]]]:
    """For each table, an unsaved measurement and why any wanted gauge is missing. Connects once."""
    waiting, deadline = dict(wanted), time.monotonic() + MAX_SECONDS
    try:
        with warehouse.connect() as session:
            for tables in in_chunks(list(wanted)):
                listed = _look_up(session, warehouse, tables)
                for table in tables:
                    if time.monotonic() > deadline:
                        raise WarehouseError(
                            f"Other tables used up the {MAX_SECONDS // 60} minutes of a run."
                        )
                    yield _read(session, table, listed.get(table.spelling.parts), waiting.pop(table))
    except WarehouseError as error:
        for table, gauges in waiting.items():
            yield Measurement(table=table, at=timezone.now()), dict.fromkeys(gauges, str(error))


def store(measurements: Iterable[Measurement]) -> None:
    """Leaves out those that hold no size, and those already stored."""
    sized = [each for each in measurements if (each.rows, each.estimated_rows, each.bytes) != (None,) * 3]
    for chunk in in_chunks(sized):
        Measurement.objects.bulk_create(chunk, ignore_conflicts=True)


def tables_listed(warehouse: Warehouse, listed: Iterable[Listed]) -> dict[Listed, Table]:
    names = {entry: TableName.of(*entry[:3], warehouse.pk, exact=True) for entry in listed}
    tables = tables_named(names.values(), reported=True)
    return {entry: tables[name] for entry, name in names.items()}


def _look_up(
    session: Session, warehouse: Warehouse, tables: Sequence[Table]
) -> dict[tuple[str, ...], Listed]:
    listed = session.tables([table.spelling.parts for table in tables])
    found: dict[tuple[str, ...], Listed] = {entry[:3]: entry for entry in listed}
    # A name that a rule or a push gave may differ in case from the catalogue's.
    if unsure := {t.pk: t for t in tables if not t.is_reported or t.spelling.parts not in found}:
        keys = {table.key for table in unsure.values()}
        namesakes = [entry for entry in listed if TableName(*entry[:3]).key in keys]
        for entry, table in tables_listed(warehouse, namesakes).items():
            if table.pk in unsure:
                found[unsure[table.pk].spelling.parts] = entry
    return found


def _read(
    session: Session, table: Table, listed: Listed | None, gauges: set[Gauge]
) -> tuple[Measurement, dict[Gauge, str]]:
    taken = Measurement(table=table, at=timezone.now())
    if listed is None:
        cause = f"The warehouse has no table {table}, or Tocsin's user may not see it."
        return taken, dict.fromkeys(gauges, cause)
    taken.rows, taken.estimated_rows, taken.bytes = listed[3:]
    errors: dict[Gauge, str] = {}
    for gauge in sorted(gauges):
        try:
            if gauge == "bytes" and taken.bytes is None:
                taken.bytes = session.count_bytes(listed)
                if taken.bytes is None:
                    errors[gauge] = f"The warehouse gives no size in bytes for {table}. It may be a view."
            if gauge == "estimated_rows":
                taken.estimated_rows = session.estimate_rows(listed)
            needs_count = gauge == "rows" or (gauge == "estimated_rows" and taken.estimated_rows is None)
            if needs_count and taken.rows is None:
                taken.rows = session.count_rows(listed)
        except WarehouseError as error:
            errors[gauge] = str(error)
    return taken, errors
