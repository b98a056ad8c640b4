"""Keeps `Monitor.named_jobs`: the ids of the jobs that a monitor selects by name.

With these ids, a job stays covered, or excluded, after it is renamed at its source.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any
from uuid import UUID

from django.db.models import Q, QuerySet

from access.config_cache import cached_config, invalidate_config
from common.chunks import in_chunks
from common.db.id_filters import with_ids
from jobs.models import Job
from monitors.config import current_monitor_config
from monitors.kinds.job.matching import MATCHED_FIELDS, CompiledMonitor, JobIndex
from monitors.kinds.job.spec import JobRef
from monitors.models import Monitor


def index_named_jobs(jobs: QuerySet[Job], refs: Collection[JobRef], has_task_refs: bool = False) -> JobIndex:
    """Loads only the jobs that the references could mean."""
    names = {name for ref in refs if not ref.id for name in (ref.name, ref.group) if name}
    filters = [with_ids({pk for ref in refs for pk in ref.job_ids})]
    filters += [Q(name__in=chunk) | Q(source_id__in=chunk) for chunk in in_chunks(names, 5000)]
    rows = jobs.values_list(*MATCHED_FIELDS, "is_active", named=True)
    return JobIndex((job for condition in filters for job in rows.filter(condition)), has_task_refs)


def set_named_jobs(monitors: Sequence[Monitor], stored: Mapping[UUID, Monitor]) -> None:
    """For monitors that are about to be saved. A name that has left the selection is forgotten."""
    by_integration = defaultdict(list)
    for monitor in monitors:
        monitor.named_jobs = stored[monitor.pk].named_jobs if monitor.pk in stored else {}
        vars(monitor).pop("parsed_selection", None)
        refs = [ref for ref in monitor.parsed_selection.refs if not ref.id]
        by_integration[monitor.integration_id].append((monitor, refs))
    for integration_id, pairs in by_integration.items():
        all_refs = [ref for _, refs in pairs for ref in refs]
        index = index_named_jobs(Job.objects.filter(integration=integration_id), all_refs)
        for monitor, refs in pairs:
            ids_by_key = {ref.key: sorted(str(job.pk) for job in index.find(ref)) for ref in refs}
            monitor.named_jobs = {key: ids for key, ids in ids_by_key.items() if ids}
            monitor.parsed_selection.with_job_ids(monitor.named_jobs)


def note_reported_jobs(batch: Any) -> None:
    """A batch hook. It records the jobs that first report after a monitor has named them."""
    # A job whose name is its source id needs no record, because that id never changes.
    renameable = {
        change.job.pk: change.job for change in batch.changes if change.job.name != change.job.source_id
    }
    monitors_by_name = _monitors_by_job_name() if renameable else {}
    additions = defaultdict(list)
    for job in renameable.values():
        for compiled in monitors_by_name.get((job.integration_id, job.name), ()):
            for ref in compiled.refs_naming(job):
                if job.pk not in ref.job_ids:
                    additions[compiled.monitor_id].append((ref.key, str(job.pk)))
    if not additions:
        return
    monitors = list(Monitor.objects.select_for_update().filter(pk__in=additions).only("named_jobs"))
    for monitor in monitors:
        for key, pk in additions[str(monitor.pk)]:
            monitor.named_jobs[key] = sorted({*monitor.named_jobs.get(key, ()), pk})
    Monitor.objects.bulk_update(monitors, ["named_jobs"])
    invalidate_config()


@cached_config
def _monitors_by_job_name() -> dict[tuple[UUID, str | None], list[CompiledMonitor]]:
    by_name = defaultdict(list)
    for integration_id, matcher in current_monitor_config().matchers.items():
        for monitor in matcher.monitors:
            for name in {ref.name for ref in monitor.selection.refs if not ref.id}:
                by_name[integration_id, name].append(monitor)
    return dict(by_name)
