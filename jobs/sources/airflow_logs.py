"""Finds a failed try's error in its log, since Airflow's API keeps it nowhere else."""

import re

from jobs.sources.airflow_replies import Log, LogLine

MAX_LINES = 20
# Callbacks and listeners log exceptions of their own, before and after this one.
_MARK = "Task failed with exception"
_TRACEBACK = "Traceback (most recent call last):"
_NEXT_RECORD = re.compile(r"^\[\d{4}-", re.MULTILINE)


def error_in_records(log: Log) -> str:
    """Airflow 3's log."""
    records = [line if isinstance(line, LogLine) else LogLine(event=line) for line in log.content]
    for record in reversed(records):
        if record.event == _MARK and record.error_detail:
            raised = record.error_detail[0]
            return f"{raised.exc_type}: {raised.exc_value}"
    errors = [record for record in records if record.level in ("error", "critical")]
    return "\n".join(str(record.event) for record in errors[-MAX_LINES:])


def error_in_text(log: str) -> str:
    """Airflow 2's log."""
    _, found, rest = log.rpartition(f"{_MARK}\n")
    if not found:
        return "\n".join([line for line in log.splitlines() if " ERROR - " in line][-MAX_LINES:])
    record = _NEXT_RECORD.split(rest, maxsplit=1)[0]
    lines = record.rpartition(_TRACEBACK)[2].strip("\n").splitlines()
    first = next((place for place, line in enumerate(lines) if not line.startswith(" ")), 0)
    return "\n".join(lines[first : first + MAX_LINES])
