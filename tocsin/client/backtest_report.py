"""Words a backtest as Markdown that also reads well in a terminal."""

from collections.abc import Iterator
from typing import Any

BARS, MAX_NAMED = "·▁▂▃▄▅▆▇█", 20


def report(result: dict[str, Any]) -> str:
    lines = [line for outcome in result["monitors"] for line in _monitor(outcome)]
    return "\n".join([*lines, *_coverage(result)])


def _monitor(outcome: dict[str, Any]) -> Iterator[str]:
    yield f"### {outcome['name']}"
    yield outcome["summary"]
    if outcome["failures"]:
        counts = [day["failures"] for day in outcome["timeline"]]
        bars = "".join(BARS[-(-count * (len(BARS) - 1) // max(counts))] for count in counts)
        yield f"- Failures by day: {bars}"
        yield f"- Noisiest: {_jobs(outcome['noisiest'])}"
    for side in ("gained", "lost"):
        if outcome[side] and outcome[side]["failures"]:
            yield f"- Failures {side}: {outcome[side]['failures']:,}, in {_jobs(outcome[side]['jobs'])}"
    yield ""


def _coverage(result: dict[str, Any]) -> Iterator[str]:
    lost, uncovered, namespace = result["lost"], result["uncovered_jobs"], result["namespace"]
    if not (lost["failures"] or uncovered):
        yield (
            f"The namespace {namespace} would lose no coverage."
            if namespace
            else "These monitors are all new."
        )
        return
    yield f"**The namespace {namespace} would lose coverage.**"
    if lost["failures"]:
        yield f"- Failures that would no longer alert: {lost['failures']:,}, in {_jobs(lost['jobs'])}"
    if uncovered:
        more = f" and {len(uncovered) - MAX_NAMED:,} more" if len(uncovered) > MAX_NAMED else ""
        yield f"- Jobs no longer covered: {', '.join(uncovered[:MAX_NAMED])}{more}"


def _jobs(jobs: list[dict[str, Any]]) -> str:
    return ", ".join(f"{job['name']} ({job['failures']:,})" for job in jobs)
