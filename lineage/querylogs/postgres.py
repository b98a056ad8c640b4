"""Reads statements out of PostgreSQL's server log, through the connection.

`pg_stat_statements` will not do: it merges queries that differ only in their comments.
"""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from lineage.models import Warehouse
from lineage.querylogs.scrubbing import Logged
from lineage.warehouses.base import Session, WarehouseError

PAGE_BYTES = 8 * 2**20
# Of each file, a collection reads at most this much: the newest part.
MAX_BACKLOG_BYTES = 512 * 2**20
_STATEMENT = re.compile(r"(?:duration: [\d.]+ ms  )?(?:statement|execute [^:\n]*): (.*)", re.DOTALL)
_PLAIN_RECORD = re.compile(r"(.*?)LOG:  (?:00000: )?(.*(?:\n\t.*)*)")
_PLAIN_DATABASE = re.compile(r"(?:\S@|\bdb=)([^\s,]+)")
_CSV_DATABASE, _CSV_MESSAGE = 2, 13

Records = Callable[[str], Iterator[tuple[str, str]]]  # from text to each record's database and message


def read_postgres(
    session: Session, warehouse: Warehouse, position: dict[str, Any]
) -> Iterator[tuple[list[Logged], dict[str, Any]]]:
    """`position` has the bytes read of each file."""
    extension, records, boundary = _format(session)
    database = warehouse.defaults[0]
    files = session.query(
        "SELECT name, size, current_setting('log_directory') || '/' || name AS path, "
        "modification > now() - interval '1 day' AS is_recent FROM pg_ls_logdir() ORDER BY modification"
    )
    files = [file for file in files if _extension(file["name"]) == extension]
    offsets = {file["name"]: _start(file, position) for file in files}
    for file in files:
        while (offset := offsets[file["name"]]) < file["size"]:
            length = min(PAGE_BYTES, file["size"] - offset)
            sql = (
                f"SELECT pg_read_binary_file({session.text(file['path'])}, {offset}, {length}, true) AS page"
            )
            page = bytes(session.query(sql)[0]["page"] or b"")
            if not page:
                break
            if offset + len(page) < file["size"]:
                page = page[: max((found.end() for found in boundary.finditer(page)), default=len(page))]
            offsets[file["name"]] += len(page)
            queries = [
                Logged(statement[1], database=where)
                for where, message in records(page.decode(errors="replace"))
                if where in ("", database) and (statement := _STATEMENT.match(message))
            ]
            yield queries, offsets
    yield [], offsets


def _format(session: Session) -> tuple[str, Records, re.Pattern[bytes]]:
    names = ("logging_collector", "log_destination")
    settings = session.query("SELECT " + ", ".join(f"current_setting('{name}') AS {name}" for name in names))[
        0
    ]
    if settings["logging_collector"] != "on":
        raise WarehouseError(
            "The server keeps no log files that Tocsin can read. Set logging_collector = on."
        )
    destinations = settings["log_destination"].lower()
    if "jsonlog" in destinations:
        return "json", _json_records, re.compile(rb"\n")
    if "csvlog" in destinations:
        return "csv", _csv_records, re.compile(rb"\n(?=\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3} [^,\n]+,)")
    return "", _plain_records, re.compile(rb"\n(?=[^\t])")


def _extension(name: str) -> str:
    return next((extension for extension in ("json", "csv") if name.endswith(f".{extension}")), "")


def _start(file: dict[str, Any], position: dict[str, int]) -> int:
    offset = position.get(file["name"], 0 if position or file["is_recent"] else file["size"])
    # A file that has shrunk was emptied by rotation.
    return max(offset if offset <= file["size"] else 0, file["size"] - MAX_BACKLOG_BYTES)


def _json_records(text: str) -> Iterator[tuple[str, str]]:
    for line in text.split("\n"):
        with suppress(ValueError, AttributeError):
            record = json.loads(line)
            yield record.get("dbname", ""), record.get("message", "")


def _csv_records(text: str) -> Iterator[tuple[str, str]]:
    csv.field_size_limit(PAGE_BYTES)
    with suppress(csv.Error):
        for row in csv.reader(io.StringIO(text, newline="")):
            if len(row) > _CSV_MESSAGE:
                yield row[_CSV_DATABASE], row[_CSV_MESSAGE]


def _plain_records(text: str) -> Iterator[tuple[str, str]]:
    """A statement's later lines begin with a tab. The database is known only if the line's prefix has it."""
    for record in re.split(r"\n(?!\t)", text):
        if found := _PLAIN_RECORD.match(record):
            database = _PLAIN_DATABASE.search(found[1])
            yield database[1] if database else "", found[2].replace("\n\t", "\n")
