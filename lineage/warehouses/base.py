"""The base classes for a type of warehouse: a `Platform` connects, and its `Session` runs queries."""

from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import UTC, datetime, timedelta
from importlib import import_module
from itertools import groupby, islice
from types import ModuleType
from typing import Annotated, Any, ClassVar, NamedTuple
from urllib.parse import urlsplit

from pydantic import Field

from common.addresses import is_loopback
from common.chunks import in_chunks
from jobs.vendors.api import VendorError
from jobs.vendors.connection import Connection
from jobs.vendors.privileges import Empty, Outcome, Privilege, Probe, check_privileges
from lineage.names import TableName
from lineage.warehouses.catalogue import Catalogue, Count, ListedTable, Load, Parts, Selection
from tocsin.shared.text import clean_error

_TIMEOUT_HELP = "A slower query counts as “could not measure”."
Timeout = Annotated[int, Field(ge=1, le=600, title="Query timeout (seconds)", description=_TIMEOUT_HELP)]
WantedTables = Collection[Parts]
# Tables up to this size are counted many to a query.
SMALL_TABLE_BYTES, TABLES_PER_COUNT = 8 * 2**20, 100
# Where a missing table needs a query of its own, one look asks about at most this many.
MAX_PROBES = 200
# "Test connection" tries to read this many tables, and looks for them in this many databases or schemas.
SAMPLE_TABLES, SAMPLE_PLACES = 10, 20
CANNOT_MEASURE = "Tocsin cannot measure tables"
NO_HISTORY = "Tocsin cannot read the query log, and a new table monitor must learn without past loads"


class WarehouseError(VendorError):
    """The warehouse did not answer, or refused a query. The message has its secrets masked."""

    def __init__(self, cause: object, code: object = None) -> None:
        super().__init__(str(cause))
        self.code = code  # the driver's, where callers need it
        if isinstance(cause, VendorError):
            self.is_denial |= cause.is_denial

    @staticmethod
    def tidy(cause: str) -> str:
        return clean_error(cause)

    @classmethod
    def timeout(cls, seconds: int) -> "WarehouseError":
        return cls(f"The query passed its timeout of {seconds} seconds.")


class Rows(NamedTuple):
    """The result of one statement."""

    columns: list[str]  # as the warehouse spells them
    rows: list[tuple[Any, ...]]
    is_cut: bool = False  # there were more rows than the limit
    billed_bytes: int | None = None


Counted = Generator[tuple[ListedTable, Count | WarehouseError], None, None]


class Session:
    """An open, read-only connection. Its methods raise `WarehouseError`."""

    dialect: ClassVar[str]
    # The query that lists tables. It selects table_catalog, table_schema and table_name, and may also
    # select row_count, estimated_rows and byte_count.
    catalogue: str
    # False where a query names a table as `schema.table` only.
    path_has_database: ClassVar[bool] = True

    tables_per_load_query: ClassVar[int] = 500

    # What any query needs, if signing in is not enough, and what reading a table needs.
    compute_privilege: ClassVar[Privilege | None] = None
    read_privilege: ClassVar[Privilege | None] = None
    # True if the query log leaves out other users' queries, with no error, when a privilege is missing.
    log_hides_queries: ClassVar[bool] = False
    # True if `past_loads` needs the same privilege as the query log.
    loads_need_log: ClassVar[bool] = False

    timeout: int  # in seconds, for each statement
    # `Warehouse.connect` stores these two when the session closes.
    queries = 0
    has_woken = False

    def fetch(self, sql: str, limit: int | None, seconds: int) -> Rows:
        """Runs exactly one statement, and stops reading after `limit` rows. Call `query` or `select`."""
        raise NotImplementedError

    def wakes(self, sql: str) -> bool:
        """Whether the statement needs compute, which a vendor may bill."""
        return True

    def query(self, sql: str) -> list[dict[str, Any]]:
        """Runs one statement under the timeout. Column names come back in lower case."""
        result = self._counted_fetch(sql, None, self.timeout)
        return rows_as_dicts(result.columns, result.rows)

    def select(self, sql: str, *, max_rows: int, timeout: int | None = None) -> Rows:
        """Runs one statement under limits of rows and time. The warehouse's own timeout still applies."""
        result = self._counted_fetch(sql, max_rows + 1, min(timeout or self.timeout, self.timeout))
        return result._replace(rows=result.rows[:max_rows], is_cut=len(result.rows) > max_rows)

    def ping(self) -> None:
        """Checks that the warehouse answers, where possible without waking it."""
        self.query("SELECT 1")

    def _counted_fetch(self, sql: str, limit: int | None, seconds: int) -> Rows:
        self.queries += 1
        self.has_woken = self.has_woken or self.wakes(sql)
        return self.fetch(sql, limit, seconds)

    # Testing the connection

    def check(self, reads_log: bool) -> Outcome:
        """Tries each privilege that Tocsin relies on. Raises if the warehouse does not answer at all."""
        self.ping()
        if self.compute_privilege:
            outcome = check_privileges([(self.compute_privilege, self.check_compute)])
            if not outcome.ok:
                return outcome
        needs_log = reads_log or self.loads_need_log
        return check_privileges([*self.probes(), *(self.log_probes() if needs_log else ())])

    def check_compute(self) -> None:
        self.query("SELECT 1")

    def probes(self) -> Iterator[Probe]:
        if self.read_privilege:
            yield self.read_privilege, self._read_some_table

    def log_probes(self) -> Iterator[Probe]:
        return iter(())

    def some_tables(self) -> Iterable[ListedTable]:
        """A few of the tables that the user can see, found without reading a large catalogue."""
        return self.read_catalogue(f"{self.catalogue} LIMIT {SAMPLE_TABLES}", None)

    def read_no_rows(self, table: ListedTable) -> None:
        self.query(f"SELECT 1 FROM {self.all_rows(table)} LIMIT 0")

    def _read_some_table(self) -> None:
        """A user may be able to list a table, and not to read it."""
        refusal: VendorError = Empty("Tocsin sees no tables.")
        for table in islice(self.some_tables(), SAMPLE_TABLES):
            try:
                return self.read_no_rows(table)
            except WarehouseError as error:
                if not error.is_denial:
                    return None  # A lock or a broken view says nothing about privileges.
                refusal = error
        raise refusal

    # Looking at many tables

    def describe(self, selection: Selection, may_wake: bool = True) -> Catalogue:
        """The selected tables, with their columns and markers. It may also list other tables."""
        raise NotImplementedError

    def describe_each(self, tables: list[ListedTable]) -> Iterator[ListedTable] | None:
        """Where `describe` gives no columns, this gives them, with one free call for each table."""
        return None

    def count_tables(self, tables: Mapping[ListedTable, Count | None], may_wake: bool = True) -> Counted:
        """Counts the tables in order, each given with its last count. The caller may stop at any point."""
        for is_small, group in groupby(tables, is_small_table):
            for batch in in_chunks(group, TABLES_PER_COUNT if is_small else 1):
                yield from self.ask_together(batch, self.count_together)

    def confirm_dropped(self, missing: Mapping[Parts, datetime | None]) -> set[Parts]:
        """Reads again, and returns those that no longer exist, as opposed to being hidden from Tocsin.

        Each table comes with the time when it was last seen.
        This default suits a catalogue that also lists the tables that its reader may not use.
        """
        listed = {table.parts for chunk in in_chunks(missing) for table in self.tables(chunk)}
        return set(missing) - listed

    def hidden_columns(self, table: ListedTable, missing: Collection[str]) -> set[str]:
        """Of the columns that the catalogue no longer lists, those that a revoked grant may be hiding."""
        return set()

    def past_loads(self, tables: list[ListedTable], since: datetime) -> dict[Parts, list[Load]]:
        """The writes that the warehouse remembers, oldest first. See `Platform.load_history_lag`."""
        raise NotImplementedError

    def ask_together(
        self, tables: list[ListedTable], ask: Callable[[list[ListedTable]], list[Count]]
    ) -> Counted:
        """If the query for several tables fails, asks about each to find the faulty one."""
        try:
            counts = ask(tables)
        except WarehouseError as error:
            self.ping()  # An outage is one error, not one for each table.
            if len(tables) == 1:
                yield tables[0], error
                return
            for table in tables:
                yield from self.ask_together([table], ask)
        else:
            yield from zip(tables, counts, strict=True)

    def fingerprint_sql(self, table: ListedTable) -> str:
        """An aggregate over the table's rows that gives `Count.fingerprint`."""
        return "NULL"

    def count_together(self, tables: list[ListedTable]) -> list[Count]:
        sql = " UNION ALL ".join(
            f"SELECT {place} AS place, COUNT(*) AS n, {self.fingerprint_sql(table)} AS fingerprint "
            f"FROM {self.all_rows(table)}"
            for place, table in enumerate(tables)
        )
        rows = sorted(self.query(sql), key=lambda row: int(row["place"]))
        return [Count(int(row["n"]), row["fingerprint"] or "") for row in rows]

    def is_selected(self, selection: Selection, schema_column: str, name_column: str) -> str:
        """An SQL condition that leaves out most of the tables that are not selected."""
        wanted = {schema_column: selection.schema_names, name_column: selection.names}
        conditions = [self._is_among(column, names) for column, names in wanted.items() if names is not None]
        return " AND ".join(conditions) or "1 = 1"

    def _is_among(self, column: str, names: Iterable[str]) -> str:
        wanted = ", ".join(sorted({f"LOWER({self.literal(name)})" for name in names}))
        return f"LOWER({column}) IN ({wanted or 'NULL'})"

    # Measuring named tables

    def tables(self, names: WantedTables) -> list[ListedTable]:
        """The named tables with their sizes. It ignores letter case, and may also list other tables."""
        return self.read_catalogue(self.catalogue, names)

    def count_rows(self, table: ListedTable) -> int:
        return int(self.query(f"SELECT COUNT(*) AS n FROM {self.all_rows(table)}")[0]["n"])

    def estimate_rows(self, table: ListedTable) -> int | None:
        return table.estimated_rows

    def count_bytes(self, table: ListedTable) -> int | None:
        """Called only when the catalogue gives no size in bytes."""
        return None

    def read_catalogue(self, sql: str, names: WantedTables | None) -> list[ListedTable]:
        if names is not None:
            is_wanted = self._is_among("table_name", (name for *_, name in names))
            sql = f"SELECT * FROM ({sql}) listed WHERE {is_wanted}"
        return [
            ListedTable(
                row["table_catalog"],
                row["table_schema"],
                row["table_name"],
                size_or_none(row.get("row_count")),
                size_or_none(row.get("estimated_rows")),
                size_or_none(row.get("byte_count")),
            )
            for row in self.query(sql)
        ]

    def path(self, table: ListedTable) -> str:
        """The table's quoted name, for use in SQL."""
        return self.quoted(*table.parts) if self.path_has_database else self.quoted(table.schema, table.name)

    def all_rows(self, table: ListedTable) -> str:
        """The end of a query that reads the whole table."""
        return self.path(table) + (f" WHERE {table.required_filter}" if table.required_filter else "")

    def quoted(self, *parts: str) -> str:
        from sqlglot import exp

        return ".".join(exp.Identifier(this=part, quoted=True).sql(self.dialect) for part in parts)

    def literal(self, value: str) -> str:
        from sqlglot import exp

        return exp.Literal.string(value).sql(self.dialect)


class Platform:
    """One type of warehouse."""

    name: ClassVar[str]  # also the name of its SQL dialect in sqlglot
    title: ClassVar[str]
    settings: ClassVar[type[Connection]]
    session: ClassVar[Any]  # the Session class
    # False where the catalogue can be read with calls that start no compute.
    catalogue_wakes: ClassVar[bool] = True
    # How late a write can appear in `Session.past_loads`. None if the warehouse keeps no such history.
    load_history_lag: ClassVar[timedelta | None] = None

    def is_billed(self, settings: Any) -> bool:
        """Whether a query can cost money. `settings` is the stored dictionary."""
        return False

    def read_url(self, url: str) -> dict[str, Any]:
        """The settings in a connection URL. A `ValueError` must not quote the URL, which has a password."""
        raise ValueError(f"{self.title} takes settings, not a URL.")

    def defaults(self, settings: Any) -> tuple[str, str]:
        """The database and schema to assume when a table's name leaves them out."""
        return "", ""

    def complete(self, name: TableName, database: str, schema: str) -> TableName:
        return name.with_defaults(database, schema)

    def http_urls(self, settings: Any) -> list[str]:
        """The URLs that the credentials are sent to."""
        return [value for name, value in settings if name.endswith("url") and value]

    def require_https(self, settings: Any) -> None:
        """Raises `ValueError` if credentials would leave this machine unencrypted."""
        for url in self.http_urls(settings):
            parts = urlsplit(url)
            if parts.scheme != "https" and not is_loopback(parts.hostname or ""):
                raise ValueError(
                    f"{url} would get the credentials unencrypted. Change its start to https://."
                )

    def warning(self, settings: Any) -> str:
        """A risk in settings that work."""
        return ""

    def settings_for_test(self, settings: Any) -> Any:
        """The settings for "Test connection", during which a user is waiting."""
        return settings

    def connect(self, settings: Any) -> AbstractContextManager[Session]:
        """This default suits an HTTP API, which has no connection to open or close."""
        return nullcontext(self.session(settings))


def is_small_table(table: ListedTable) -> bool:
    return table.bytes is not None and table.bytes <= SMALL_TABLE_BYTES


def from_epoch(seconds: Any, scale: int = 1) -> datetime | None:
    """Catalogues write an unknown time as null or 0."""
    return datetime.fromtimestamp(float(seconds) / scale, UTC) if seconds and float(seconds) > 0 else None


def size_or_none(number: Any) -> int | None:
    """Catalogues write an unknown size as null or -1, and some write numbers as text."""
    return None if number is None or int(number) < 0 else int(number)


def rows_as_dicts(columns: Iterable[str], rows: Iterable[Sequence[Any]]) -> list[dict[str, Any]]:
    names = [column.lower() for column in columns]
    return [dict(zip(names, row, strict=True)) for row in rows]


@contextmanager
def vendor_errors() -> Iterator[None]:
    """Turns an HTTP API's errors into `WarehouseError`."""
    try:
        yield
    except VendorError as error:
        raise WarehouseError(error) from None


def import_driver(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError:
        raise WarehouseError(f"This needs a driver that is not installed. Install tocsin[{extra}].") from None
