"""Reads dbt's logs.

`LiveLog` follows the JSON log of a running command, for `tocsin dbt`. `commands_in` reads the dbt.log of
finished commands, for `tocsin import-dbt`.
"""

import json
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import pairwise
from pathlib import Path

from tocsin.client.dbt.settings import UNKNOWN_SHAPE, Settings
from tocsin.shared.dbt import Json

LEVELS = {"debug": 0, "test": 0, "info": 1, "warn": 2, "error": 3, "none": 4}
# dbt's own defaults for rotating its log.
MAX_BYTES, OLD_FILES = 10 * 2**20, 5

MAX_READ_BYTES = 20 * 2**20
# dbt starts timing a command up to HEADING_DELAY before it logs the command's heading.
DAY, HEADING_DELAY = timedelta(days=1), timedelta(seconds=1)
_HEADING = re.compile(r"^={30} ([^|\n]+) \| ([\w-]+) ={30}$", re.MULTILINE)
_ENDING = re.compile(r"Command `[^`\n]*` (succeeded|failed) at (\S+) after (\d+\.\d+) seconds")
_COMMAND = re.compile(r"""running dbt with arguments .*'invocation_command': (['"])(.*?)\1[,}]""")


class LiveLog:
    """Follows the JSON log that dbt writes for Tocsin, and writes the user's usual dbt.log from it."""

    def __init__(self, source: Path, settings: Settings) -> None:
        self._source, self._position = source, 0
        self._copy = settings.log_dir / "dbt.log"
        self._format = settings.for_log_file("log-format")
        is_debug = {"--debug", "-d"} & set(settings.arguments)
        self._level = 0 if is_debug else LEVELS.get(settings.for_log_file("log-level"), 0)
        limit = settings.option("log-file-max-bytes") or ""
        self._max_bytes = int(limit) if limit.isdecimal() else MAX_BYTES

    def new_entries(self) -> list[Json]:
        entries, copied = [], []
        for line in self._new_lines():
            try:
                entry = json.loads(line)
                is_wanted = LEVELS.get(entry["info"]["level"], 0) >= self._level
                text = line if self._format == "json" else self._as_text(entry["info"])
            except (ValueError, OverflowError, RecursionError, *UNKNOWN_SHAPE):
                copied.append(line)
                continue
            entries.append(entry)
            if is_wanted:
                copied.append(text)
        if copied:
            # Keep sending results even if the user's log cannot be written.
            with suppress(OSError):
                self._append("".join(copied))
        return entries

    def _new_lines(self) -> Iterator[str]:
        with suppress(FileNotFoundError), self._source.open("rb") as file:
            file.seek(self._position)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self._position += len(line)
                yield line.decode(errors="replace")

    def _as_text(self, info: Json) -> str:
        at = datetime.fromisoformat(info["ts"].replace("Z", "+00:00"))
        if self._format == "text":
            return f"{at:%H:%M:%S}  {info['msg']}\n"
        time, rule = f"{at.astimezone():%H:%M:%S.%f}", "=" * 30
        is_first = info["name"] == "MainReportVersion"
        heading = f"\n\n{rule} {time} | {info['invocation_id']} {rule}\n" if is_first else ""
        return f"{heading}{time} [{info['level']:<5}] [{info['thread']:<10.10}]: {info['msg']}\n"

    def _append(self, text: str) -> None:
        self._copy.parent.mkdir(parents=True, exist_ok=True)
        if self._copy.exists() and 0 < self._max_bytes <= self._copy.stat().st_size + len(text):
            from logging.handlers import RotatingFileHandler

            RotatingFileHandler(self._copy, backupCount=OLD_FILES, delay=True).doRollover()
        with self._copy.open("a", encoding="utf-8", errors="replace") as file:
            file.write(text)


@dataclass
class LoggedCommand:
    """The part of a log that belongs to one dbt command. `id` is its invocation id."""

    id: str
    text: str

    @property
    def has_ended(self) -> bool:
        return bool(_ENDING.search(self.text))

    @property
    def failed(self) -> bool | None:
        """None if the log does not say, for example after a kill or at a log level above debug."""
        endings = _ENDING.findall(self.text)
        return endings[0][0] == "failed" if len(endings) == 1 else None

    @property
    def seconds(self) -> float:
        return min(float(match[3]), 10**7) if (match := _ENDING.search(self.text)) else 0

    @property
    def time_of_ending(self) -> timedelta | None:
        """The time since midnight, because the log has no dates."""
        return _time_of_day(match[2]) if (match := _ENDING.search(self.text)) else None

    def began_at(self, time: str) -> bool:
        """Whether the logged end time and duration fit a command that started at this time of day."""
        heading, ended = _time_of_day(time), self.time_of_ending
        if heading is None or ended is None:
            return False
        gap = (heading - ended + timedelta(seconds=self.seconds)) % DAY
        return min(gap, DAY - gap) < HEADING_DELAY

    @property
    def arguments(self) -> list[str]:
        with suppress(ValueError):
            return shlex.split(match[2])[1:] if (match := _COMMAND.search(self.text)) else []
        return []


def commands_in(path: Path) -> list[LoggedCommand]:
    """Oldest first. A command's text is empty if another command's lines may be mixed into it."""
    text = _read_end(path.with_name(f"{path.name}.1")) + _read_end(path)
    if text.rstrip().rpartition("\n")[2].startswith('{"data": '):
        return _commands_in_json(text)
    _, *parts = _HEADING.split(text)
    commands = [LoggedCommand(*pair) for pair in zip(parts[1::3], parts[2::3], strict=True)]
    readable = commands[:1]
    for (previous, command), time in zip(pairwise(commands), parts[3::3], strict=True):
        # If the previous command logged no ending, it was killed or was still writing to this log.
        is_alone = previous.has_ended or command.began_at(time)
        readable.append(command if is_alone else LoggedCommand(command.id, ""))
    return readable


def _time_of_day(text: str) -> timedelta | None:
    if clock := re.search(r"(\d\d):(\d\d):(\d\d\.?\d*)", text):
        return timedelta(hours=int(clock[1]), minutes=int(clock[2]), seconds=float(clock[3]) % 60)
    return None


def _commands_in_json(text: str) -> list[LoggedCommand]:
    lines: dict[str, list[str]] = defaultdict(list)
    for line in text.split("\n"):
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            info = json.loads(line)["info"]
            entry = f"00:00:00 [{info['level']}] [{info['thread']}]: {info['msg']}\n"
            lines[str(info["invocation_id"])].append(entry)
    return [LoggedCommand(invocation, "".join(entries)) for invocation, entries in lines.items()]


def _read_end(path: Path) -> str:
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - MAX_READ_BYTES))
        return file.read().decode(errors="replace").replace("\r\n", "\n")
    return ""
