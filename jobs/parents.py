"""Finds the run that started a run, from the name in `Run.parent`."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple
from uuid import UUID

from jobs.models import Run, Step

AIRFLOW = "airflow:"  # then the DAG's id, a slash and the DAG run's id


class Parent(NamedTuple):
    job_id: UUID
    run_source_id: str


def parents_of(run_ids: Collection[UUID], among: Collection[UUID]) -> dict[UUID, Parent]:
    """By run id, where the parent is a run of one of the jobs `among`. A name that fits several fits none."""
    children = Run.objects.filter(pk__in=run_ids).exclude(parent="")
    named = list(children.values_list("pk", "parent", "job", "job__integration"))
    if not named:
        return {}
    names = {name for _, name, _, _ in named}
    run_names = names | {name.partition("/")[2] for name in names if name.startswith(AIRFLOW)}
    fitting: dict[str, dict[Parent, UUID]] = defaultdict(dict)
    runs = Run.objects.filter(job__in=among, source_id__in=run_names)
    for job, run, dag, integration in runs.values_list(
        "job", "source_id", "job__source_id", "job__integration"
    ):
        for name in (run, f"{AIRFLOW}{dag}/{run}"):
            fitting[name][Parent(job, run)] = integration
    steps = Step.objects.filter(external_id__in=names, run__job__in=among).exclude(external_id="")
    columns = ("external_id", "run__job", "run__source_id", "run__job__integration")
    for name, job, run, integration in steps.values_list(*columns):
        fitting[name][Parent(job, run)] = integration
    found = {}
    for pk, name, own_job, own_integration in named:
        others = {parent: home for parent, home in fitting[name].items() if parent.job_id != own_job}
        likeliest = [parent for parent, home in others.items() if home == own_integration] or list(others)
        if len(likeliest) == 1:
            found[pk] = likeliest[0]
    return found
