"""The worker for Slack's buttons. It has its own process, so that a slow Slack delays nothing else."""

import time
from typing import TYPE_CHECKING

from django.conf import settings

from alerts.slack.clicks import handle_clicks
from alerts.slack.refresh import refresh_next_alert
from alerts.slack.refresh_queue import WORKER
from alerts.slack.socket_status import REPORT_SECONDS, report_socket
from pipeline.workers import run_worker

if TYPE_CHECKING:
    from pipeline.slack_socket import SlackSocket


def run_slack() -> None:
    run_worker(WORKER, SlackWorker().step)


class SlackWorker:
    def __init__(self) -> None:
        self.socket: SlackSocket | None = None
        self.reported: tuple[str, float] | None = None
        if settings.TOCSIN_SLACK_APP_TOKEN:
            # Imported here, so that only this process holds slack_sdk in its memory.
            from pipeline import slack_socket

            self.socket = slack_socket.SlackSocket()

    def step(self) -> bool:
        """A click goes before an update, because a person is waiting for it."""
        if self.socket:
            self._report(self.socket.problem)
        return handle_clicks() or refresh_next_alert()

    def _report(self, problem: str) -> None:
        now = time.monotonic()
        if not self.reported or self.reported[0] != problem or now - self.reported[1] > REPORT_SECONDS:
            report_socket(problem)
            self.reported = problem, now
