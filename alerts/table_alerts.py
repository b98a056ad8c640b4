"""Finds what is failing at tables, including the dbt models and tests whose alerts belong to a job."""

from collections.abc import Collection
from functools import partial
from uuid import UUID

from django.db.models import Q

from access.gate import visible
from access.models import AnyUser
from alerts.models import Alert, AlertOrigin, Failure
from alerts.root_cause import find_failures_at
from lineage.graph.traversal import GraphReader, Visibility, id_list
from lineage.models import Edge, Node, Table
from lineage.models.graph import EdgeOrigin
from monitors.kinds.job.coverage import with_ids


def failures_at_and_in_writers(
    nodes: Collection[int], visibility: Visibility
) -> list[tuple[int, Alert, Failure]]:
    """The open failures that the reader may see, each with its node and its alert."""
    # A dbt model's failure is found through its job, so the jobs that write the tables are included.
    writes = Edge.objects.filter(target__in=id_list(nodes), origin=EdgeOrigin.RUN, source__kind="job")
    writing_jobs = writes.values_list("source", flat=True).distinct()
    by_node = find_failures_at({*nodes, *writing_jobs}, GraphReader())
    found = [(node, alert, failure) for node, own in by_node.items() for alert, failure in own]
    if not found:
        return []
    ids = {failure.pk for _, _, failure in found}
    known = set(visibility(Failure).filter(with_ids(ids)).values_list("pk", flat=True))
    return [(node, alert, failure) for node, alert, failure in found if failure.pk in known]


def alerts_of_table(user: AnyUser, table_id: UUID) -> Q:
    """Selects the alerts of the table's monitors, and the open ones in which its model or test fails."""
    measured = Q(pk__in=visible(user, AlertOrigin).filter(table=table_id).values("alert"))
    if not visible(user, Table).filter(pk=table_id).exists():
        return measured
    node = Node.id_for_table(table_id)
    failing = failures_at_and_in_writers([node], partial(visible, user))
    in_jobs = {alert.pk for at, alert, failure in failing if at == node and failure.job_id}
    if not in_jobs:
        return measured
    measured_ids = Alert.objects.filter(measured).values_list("pk", flat=True)
    # One list, because with OR PostgreSQL reads every alert that has ever existed.
    return Q(pk__in={*measured_ids, *in_jobs})
