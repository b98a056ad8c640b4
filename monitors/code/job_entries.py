"""Entries of `montecarlo.job`, from YAML and back."""

from collections.abc import Iterator
from typing import Any
from uuid import UUID

from jobs.conditions import conditions_for
from jobs.models import Integration
from monitors.code.directory import Directory, describe, reference_to
from monitors.code.findings import Misfit, Path, suggestion
from monitors.code.monitor_entries import without_defaults
from monitors.code.spec import JobEntry, TableLimits
from monitors.models import Monitor
from monitors.selection import JobRef


def read_job_keys(entry: JobEntry, monitor: Monitor, directory: Directory) -> None:
    monitor.integration = integration = directory.integration(entry.integration)
    offered = [condition.value for condition in conditions_for(integration.type)]
    monitor.conditions = [ref.condition.lower() for ref in entry.alert_conditions]
    for index, condition in enumerate(monitor.conditions):
        if condition not in offered:
            message = f"{integration.get_type_display()} has no condition {condition!r}."
            raise Misfit(message + suggestion(condition, offered), "alert_conditions", index, "condition")
    own = entry.model_dump(mode="json", exclude_defaults=True, include={"jobs", *TableLimits.model_fields})
    nested = entry.asset_selection.stored()
    for key in own.keys() & nested.keys():
        raise Misfit("Give this here or under asset_selection, not in both places.", key)
    monitor.selection = {"all_jobs": not (entry.jobs or entry.asset_selection.filters), **own, **nested}
    for index, ref in enumerate(entry.jobs if monitor.domain else ()):
        named = directory.jobs(integration).named_by(ref)
        if named and monitor.domain and not any(directory.holds(monitor.domain, job) for job in named):
            raise Misfit(f"The job {describe(ref)} is not in the domain {monitor.domain}.", "jobs", index)


def unreported(entry: JobEntry, directory: Directory) -> Iterator[tuple[Path, str]]:
    """Warnings about jobs and projects that are not known yet. They are kept by name."""
    integration = directory.integration(entry.integration)
    refs: list[tuple[Path, JobRef]] = [(("jobs", index), ref) for index, ref in enumerate(entry.jobs)]
    for key in ("filters", "exclusions"):
        for position, rule in enumerate(getattr(entry.asset_selection, key)):
            path = ("asset_selection", key, position)
            refs += [((*path, "jobs", index), ref) for index, ref in enumerate(rule.jobs)]
            for index, project in enumerate(rule.dbt_projects):
                if project not in (known := directory.jobs(integration).projects):
                    message = f"The project {project!r} has not reported yet.{suggestion(project, known)}"
                    yield (*path, "dbt_projects", index), message
    for where, ref in refs:
        jobs = directory.jobs(integration)
        if not jobs.named_by(ref):
            yield where, f"The job {describe(ref)} has not reported yet.{jobs.hint(ref)}"


def write_job_keys(monitor: Monitor, directory: Directory) -> dict[str, Any]:
    integration, rules = monitor.integration, dict(monitor.selection)
    assert integration

    def named(refs: list[dict[str, str]]) -> list[dict[str, str]]:
        return [by_name(ref, integration, directory) for ref in refs]

    picks = named(rules.pop("jobs", []))
    if rules.pop("all_jobs", False):
        picks, rules["filters"], rules["filters_joiner"] = [], None, None
    tables = {key: rules.pop(key, None) for key in TableLimits.model_fields}
    for key in ("filters", "exclusions"):
        rules[key] = [
            {**rule, "jobs": named(rule["jobs"])} if "jobs" in rule else rule for rule in rules.get(key) or ()
        ]
    return without_defaults(
        integration={"type": integration.type, "name": integration.name},
        jobs=picks,
        asset_selection=without_defaults(**rules),
        **tables,
        alert_conditions=[{"condition": condition} for condition in monitor.conditions],
    )


def by_name(ref: dict[str, str], integration: Integration, directory: Directory) -> dict[str, str]:
    """A picked job's name, if that name picks it alone."""
    if "id" in ref:
        jobs = directory.jobs(integration)
        for job in jobs.by_key.get(UUID(ref["id"]), ()):
            if jobs.named_by(reference_to(job)) == [job]:
                return reference_to(job).stored()
    return ref
