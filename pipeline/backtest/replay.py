"""Plays the journal to monitors that need not be saved, with the drain's own matching and grouping."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from itertools import count
from typing import Any

from alerts.grouping import NO_KIN, Board, Sighting
from alerts.models import Alert
from jobs.moments import Moment
from monitors.matching import MATCHED, Matcher
from monitors.rulebook import Policy
from pipeline.backtest.chains import Chains
from pipeline.backtest.journal import PastFailure, failures_in

DAY = 24 * 3600
# The live timer fires just after a message falls due, never on the dot.
TIMER_LAG = 0.001


class Trial:
    """One monitor's past, had it been the only monitor and had nobody answered its alerts."""

    def __init__(self, policy: Policy, since: float, chains: Chains | None) -> None:
        self.policy, self.since, self.board = policy, since, Board({policy.id: policy})
        self.chains = chains if policy.grouping.mode == "root_cause" else None
        self.failures: Counter[tuple[str, int]] = Counter()  # by job and day
        self.alerts: Counter[tuple[str, int]] = Counter()
        self.messages: Counter[str] = Counter()  # by the address's fingerprint
        self._timers: list[tuple[datetime, int, Alert]] = []
        self._planned: dict[int, datetime] = {}
        self._order = count()

    def play(self, beat: list[Any], failures: Iterable[PastFailure]) -> None:
        origin, at, run, run_is_over, just_ended, _, successes, definition = beat
        board, now = self.board, datetime.fromtimestamp(at, UTC)
        if self._timers:
            self.wait_until(now)
        for failure in failures:
            kin = self.chains.kin(failure, board, now) if self.chains else NO_KIN
            sighting = Sighting(failure, run_is_over, failure.is_recovered, kin)  # type: ignore[arg-type]
            where = (origin, int((at - self.since) // DAY))
            self.failures[where] += 1
            if board.fail(sighting, (self.policy,), now)[self.policy.id] == "opened":
                self.alerts[where] += 1
        for subject, moment in successes:
            board.succeed(origin, subject, Moment(*moment))
        if definition:
            board.redefine(origin, definition[0], Moment(*definition[1]))
        if just_ended:
            board.end_run(origin, run)
        self._settle(now)

    def wait_until(self, now: datetime) -> None:
        """Sends the reminders, escalations and held updates that fall due before then."""
        while self._timers and self._timers[0][0] <= now:
            due, _, alert = heapq.heappop(self._timers)
            if self._planned.get(id(alert)) == due:
                del self._planned[id(alert)]
                if alert.due_at:
                    self.board.touch(alert)
                    self._settle(datetime.fromtimestamp(due.timestamp() + TIMER_LAG, UTC))

    def _settle(self, now: datetime) -> None:
        board = self.board
        board.settle(now)
        for notice in board.notices:
            self.messages[notice.fingerprint] += 1
        for key, alert in board.changed.items():
            if alert.due_at and self._planned.get(key) != alert.due_at:
                self._planned[key] = alert.due_at
                heapq.heappush(self._timers, (alert.due_at, next(self._order), alert))
        board.notices.clear()
        board.changed.clear()
        board.placements.clear()


def replay(
    beats: Iterable[list[Any]],
    jobs: Mapping[str, Any],
    matcher: Matcher,
    trials: Sequence[Trial],
    now: datetime,
) -> Counter[tuple[str, frozenset[str]]]:
    """Returns the number of failures for each job and set of monitors that matched. Other jobs are skipped."""
    by_id = {trial.policy.id: trial for trial in trials}
    tally: Counter[tuple[str, frozenset[str]]] = Counter()
    verdicts: dict[tuple[Any, ...], tuple[frozenset[str], list[Trial]]] = {}
    concerned: dict[str, dict[Trial, None]] = defaultdict(dict)
    for beat in beats:
        origin = beat[0]
        if origin not in jobs:
            continue
        heard: dict[Trial, list[PastFailure]] = {}
        for failure in failures_in(beat):
            facts = (
                origin,
                failure.subject,
                failure.condition,
                failure.table,
                *failure.reads,
                0,
                *failure.failed_tasks,
            )
            if facts not in verdicts:
                ids = frozenset(
                    pk for pk, verdict in matcher.match(jobs[origin], failure).items() if verdict == MATCHED
                )
                verdicts[facts] = (ids, [by_id[pk] for pk in ids if pk in by_id])
                concerned[origin].update(dict.fromkeys(verdicts[facts][1]))
            ids, matched = verdicts[facts]
            tally[origin, ids] += 1
            for trial in matched:
                heard.setdefault(trial, []).append(failure)
        for trial in concerned[origin]:
            trial.play(beat, heard.get(trial, ()))
    for trial in trials:
        trial.wait_until(now)
    return tally
