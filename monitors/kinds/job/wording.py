"""Describes a job monitor's selection in words."""

from dataclasses import dataclass
from uuid import UUID

from access.gate import visible
from access.models import AnyUser
from common.db.id_filters import with_ids
from jobs.models import Job
from monitors.kinds.job.spec import JobRef, JobSelector, Selection, TableSelector

HIDDEN_JOB = "A job that is gone or outside your domains"


@dataclass
class SelectionText:
    """One text for each item of the selection's lists, in the same order."""

    rules: list[str]
    picks: list[str]
    exclusions: list[str]
    tables: list[str]
    table_exclusions: list[str]


def describe_selection(
    user: AnyUser, selection: Selection, picks: list[JobRef] | None = None
) -> SelectionText:
    """A page that shows only some of the picked jobs passes those as `picks`."""
    picks = selection.jobs if picks is None else picks
    selectors = [*selection.filters, *selection.exclusions]
    ids = {ref.id for refs in (picks, *(selector.jobs for selector in selectors)) for ref in refs if ref.id}
    names = {job.pk: str(job) for job in visible(user, Job).filter(with_ids(ids)).only("name", "environment")}
    return SelectionText(
        rules=[_describe_jobs(selector, names) for selector in selection.filters],
        picks=[describe_ref(ref, names) for ref in picks],
        exclusions=[_describe_jobs(selector, names) for selector in selection.exclusions],
        tables=[_describe_tables(selector) for selector in selection.table_filters],
        table_exclusions=[_describe_tables(selector) for selector in selection.table_exclusions],
    )


def summarize_selection(user: AnyUser, selection: Selection) -> str:
    """One line, such as `All jobs; except Jobs tagged test`."""
    text = describe_selection(user, selection)
    parts = {
        "": ["All jobs"]
        if selection.all_jobs
        else [_join(text.rules, selection.filters_joiner), *text.picks],
        "except ": [_join(text.exclusions, selection.exclusions_joiner)],
        "limited to ": [_join(text.tables, selection.table_filters_joiner)],
        "not on ": [_join(text.table_exclusions, selection.table_exclusions_joiner)],
    }
    return "; ".join(prefix + ", ".join(filter(None, items)) for prefix, items in parts.items() if any(items))


def describe_ref(ref: JobRef, names_by_id: dict[UUID, str]) -> str:
    if ref.id:
        return names_by_id.get(ref.id, HIDDEN_JOB)
    place = ", ".join(filter(None, [ref.group, ref.project, ref.environment]))
    return f"{ref.name} ({place})" if place else str(ref.name)


def _describe_jobs(selector: JobSelector, names_by_id: dict[UUID, str]) -> str:
    if selector.jobs:
        jobs = ", ".join(describe_ref(ref, names_by_id) for ref in selector.jobs)
        return f"Any job but {jobs}" if selector.negated else jobs
    subject = "Jobs not" if selector.negated else "Jobs"
    if selector.dbt_projects:
        return f"{subject} in project {' or '.join(selector.dbt_projects)}"
    tags = _join(sorted(selector.tags), "AND" if selector.job_tags_operator == "HAS_ALL" else "OR")
    return f"{subject} tagged {tags}"


def _describe_tables(selector: TableSelector) -> str:
    if selector.full_table_id:
        text = f"table {selector.full_table_id}"
    elif selector.names:
        text = f"database or schema {' or '.join(selector.names)}"
    elif selector.databases:
        text = f"database {' or '.join(selector.databases)}"
    else:
        text = "schema " + " or ".join(f"{selector.database or '*'}:{schema}" for schema in selector.schemas)
    return f"Anything but {text}" if selector.negated else text[0].upper() + text[1:]


def _join(texts: list[str], joiner: str) -> str:
    return f" {joiner.lower()} ".join(texts)
