"""Finds what is failing at tables, including the dbt models and tests whose alerts belong to a job."""

from collections.abc import Collection
from functools import partial
from uuid import UUID

from django.db.models import Q

from access.gate import visible
from access.models import AnyUser
from alerts.models import Alert, AlertOrigin, Failure
from alerts.root_cause import find_failures_at
from common.db.id_filters import with_ids
from lineage.graph.traversal import GraphReader, Visibility, id_list
from lineage.models import Edge, Node, Table
from lineage.models.graph import EdgeOrigin


def one_failure_at_each(nodes: Collection[int], visibility: Visibility) -> dict[int, Failure]:
    """For each of the nodes that has one: an open failure that the reader may see."""
    by_node = {node: [failure for _, failure in own] for node, own in _open_failures(nodes).items()}
    # A job can have thousands. Its last is nearly always visible, and then the others need no check.
    known = _visible_ids([own[-1] for own in by_node.values()], visibility)
    others = [failure for own in by_node.values() if own[-1].pk not in known for failure in own[:-1]]
    known |= _visible_ids(others, visibility)
    return {node: failure for node, own in by_node.items() for failure in own if failure.pk in known}


def alerts_of_table(user: AnyUser, table_id: UUID) -> Q:
    """Selects the alerts of the table's monitors, and the open ones in which its model or test fails."""
    measured = Q(pk__in=visible(user, AlertOrigin).filter(table=table_id).values("alert"))
    if not visible(user, Table).filter(pk=table_id).exists():
        return measured
    node = Node.id_for_table(table_id)
    failing = [(alert, failure) for alert, failure in _open_failures([node]).get(node, ()) if failure.job_id]
    known = _visible_ids([failure for _, failure in failing], partial(visible, user))
    in_jobs = {alert.pk for alert, failure in failing if failure.pk in known}
    if not in_jobs:
        return measured
    measured_ids = Alert.objects.filter(measured).values_list("pk", flat=True)
    # One list, because with OR PostgreSQL reads every alert that has ever existed.
    return Q(pk__in={*measured_ids, *in_jobs})


def _open_failures(nodes: Collection[int]) -> dict[int, list[tuple[Alert, Failure]]]:
    # A dbt model's failure is found through its job, so the jobs that write the tables are included.
    writes = Edge.objects.filter(target__in=id_list(nodes), origin=EdgeOrigin.RUN, source__kind="job")
    writing_jobs = writes.values_list("source", flat=True).distinct()
    by_node = find_failures_at({*nodes, *writing_jobs}, GraphReader())
    return {node: by_node[node] for node in nodes if node in by_node}


def _visible_ids(failures: list[Failure], visibility: Visibility) -> set[UUID]:
    if not failures:
        return set()
    rows = visibility(Failure).filter(with_ids({failure.pk for failure in failures}))
    return set(rows.values_list("pk", flat=True))
