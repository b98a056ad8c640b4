"""The two mails that an owner gets of a dbt run."""

from collections import Counter

from access.links import absolute
from access.text import shorten
from alerts.models.owners import NoticeStatus
from alerts.owners.results import NOTICE_STATUS
from alerts.owners.setting import preferences_url
from audiences.message import Item, Link, Message
from jobs.models import Job, Run, Step

MAX_LISTED, MAX_WITH_ERRORS, MAX_LISTED_ERROR = 500, 30, 1500
_VERBS = {"fails": "failed", "warning": "warned", "success": "succeeded"}
_SEVERITIES = {"fails": "error", "warning": "warning", "success": "info"}


def first_result(job: Job, run: Run, step: Step, address: str) -> Message:
    status = NOTICE_STATUS[step.status]
    return _message(
        job,
        run,
        address,
        status,
        type="owner.first_result",
        title=f"{step.name or step.source_id} {_VERBS[status]} in {job}",
        summary="This is your first result of a dbt run that is still going. One list follows when it ends.",
        items=[_item(step, step.error)],
    )


def closing_list(job: Job, run: Run, steps: list[Step], address: str) -> Message:
    """Failures come first, so that they are the last to be left out."""
    order = NoticeStatus.values
    steps = sorted(steps, key=lambda step: (order.index(NOTICE_STATUS[step.status]), step.name))
    counts = Counter(NOTICE_STATUS[step.status] for step in steps)
    tally = ", ".join(f"{count:,} {_VERBS[status]}" for status, count in counts.items())
    return _message(
        job,
        run,
        address,
        next(iter(counts)),
        type="owner.run_ended",
        title=f"{job} {'broke off' if run.broke_itself else 'ended'}: {tally}",
        summary="These are your results of this dbt run.",
        notes=[shorten(run.error, MAX_LISTED_ERROR)] if run.broke_itself and run.error else [],
        items=[
            _item(step, shorten(step.error, MAX_LISTED_ERROR) if number < MAX_WITH_ERRORS else "")
            for number, step in enumerate(steps[:MAX_LISTED])
        ],
        omitted=max(0, len(steps) - MAX_LISTED),
    )


def _message(job: Job, run: Run, address: str, worst: str, **content: object) -> Message:
    facts = {"Job": str(job), "Project": job.project, "Target": run.target, "Run": run.source_id}
    links = [Link(label="Open the job", url=absolute(job.get_absolute_url()))]
    if run.url:
        links.append(Link(label="Open the run", url=run.url))
    return Message.model_validate(
        {
            "facts": {name: value for name, value in facts.items() if value},
            "links": links,
            "severity": _SEVERITIES[worst],
            "unsubscribe_url": preferences_url(address),
            **content,
        }
    )


def _item(step: Step, error: str) -> Item:
    what = f"{step.kind.replace('_', ' ').capitalize()} {_VERBS[NOTICE_STATUS[step.status]]}"
    detail = " · ".join(filter(None, [what, step.table, step.group and f"group {step.group}"]))
    return Item(title=step.name or step.source_id, detail=detail, error=error)
