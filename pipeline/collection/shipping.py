from collections.abc import Callable
from typing import Self
from uuid import UUID

from jobs.formats.reports import Reports
from jobs.recording import Route
from jobs.records import Report, RunReport
from jobs.sources.base import Found
from pipeline.inbox import accept
from pipeline.intake.reports import REPORTS, accept_reports

# Of reports and their steps together, which keeps an entry within one of the drain's batches.
MAX_RECORDS = 500


class Shipment:
    """Puts reports in the inbox in order, a chunk at a time. Leaving sends the rest, even on an error."""

    def __init__(self, integration_id: UUID, route_of: Callable[[Report], Route]) -> None:
        self.integration_id, self.route_of = integration_id, route_of
        self.waiting: dict[Route, list[Report]] = {}
        self.size = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.send()

    def add(self, report: Found) -> None:
        if isinstance(report, Reports):
            self.send()
            body = report.model_dump_json().encode()
            accept(REPORTS, self.integration_id, body, self.route_of(report.items[0]))
            return
        self.waiting.setdefault(self.route_of(report), []).append(report)
        self.size += 1 + (len(report.steps) if isinstance(report, RunReport) else 0)
        if self.size >= MAX_RECORDS:
            self.send()

    def send(self) -> None:
        for route, reports in self.waiting.items():
            accept_reports(self.integration_id, reports, route)
        self.waiting, self.size = {}, 0
