"""What lies upstream and downstream of a job, a table or an alert, on pages and in the API."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any
from urllib.parse import urlencode
from uuid import UUID

from django.core.paginator import Paginator
from django.db import models
from django.db.models import Max, Q, QuerySet, TextField, When
from django.db.models.functions import Coalesce
from django.http import Http404, HttpRequest
from django.urls import path, reverse
from drf_spectacular.utils import extend_schema
from rest_framework import serializers, viewsets
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from access.gate import visible
from access.models import AnyUser
from alerts.impact import MAX_NAMED, Impact, ImpactQuery, find_impacts, impact_data, nodes_data
from alerts.models import Alert, Failure
from alerts.root_cause import FailureNodes
from alerts.summaries import summarize_alerts
from jobs.models import Job
from lineage.graph import traversal
from lineage.graph.traversal import EDGE_ENDS, MAX_EDGES, Direction, GraphReader, NodesByKind, id_list
from lineage.models import Edge, Node, Table
from lineage.models.graph import EdgeOrigin, NodeKind
from monitors.models import monitors_by_node, monitors_of
from overview.lineage_graph import MAX_FULL_NODES, MAX_NEIGHBOURS, GraphView
from overview.lineage_list import ListedNode, count_kinds, list_nodes, matching
from tocsin.shared.text import one_line
from ui.api import GatedViewSet, Named, api_routes, validated_input
from ui.csv import csv_response
from ui.pages import DetailPage
from ui.pagination import Page

MAX_FAILURES = 500
MAX_LISTED = 50
ROWS_A_PAGE = 250


class ObjectLineage:
    """The lineage of one job, table or alert, as one user may see it."""

    def __init__(self, user: AnyUser, row: Job | Table | Alert) -> None:
        self.row, self.visibility = row, partial(visible, user)

    @cached_property
    def failures(self) -> list[Failure]:
        """For an alert: the failures that have not recovered or, if all have, all of its failures."""
        if not isinstance(self.row, Alert):
            return []
        failures = self.visibility(Failure).filter(alert_links__alert=self.row).order_by("-arrived_at")
        monitors = self.row.state.monitors.values()
        active = {failure.failure_id for monitor in monitors for failure in monitor.failures.values()}
        return list((failures.filter(pk__in=active) if active else failures).defer("error")[:MAX_FAILURES])

    def starts(self, direction: Direction) -> tuple[int, ...]:
        if isinstance(self.row, Job):
            return traversal.job_nodes(self.row.pk, direction)
        if isinstance(self.row, Table):
            return (Node.id_for_table(self.row.pk),)
        return self._failure_nodes.of_all(self.failures, direction)

    def nodes(self, direction: Direction) -> QuerySet[Node]:
        """All nodes in one direction, at any distance. A failed dbt node's own table counts as downstream."""
        starts = self.starts(direction)
        left_out = set(starts)
        if direction == "downstream":
            job_failures = [failure for failure in self.failures if failure.job_id]
            left_out.difference_update(self._failure_nodes.of_all(job_failures, direction))
        reached = traversal.reachable(starts, direction)
        return self.visibility(Node).filter(pk__in=reached).exclude(pk__in=left_out)

    def nodes_by_kind(self, direction: Direction) -> NodesByKind:
        # A large result is mostly tables without owners. For speed, only their names are read.
        plain_name = When(kind=NodeKind.TABLE, owners="", then="name")
        names = dict(self.nodes(direction).values_list("pk", models.Case(plain_name)))
        other_ids = id_list(pk for pk, name in names.items() if name is None)
        others = traversal.node_rows(Node.objects.filter(pk__in=other_ids))
        jobs = traversal.visible_jobs(others, self.visibility)
        grouped = NodesByKind.of(others, {pk: job for pk, job in jobs.items() if pk not in self._own_jobs})
        grouped.tables |= {pk: name for pk, name in names.items() if name is not None}
        return grouped

    def listed(self, direction: Direction) -> list[ListedNode]:
        return list_nodes(self.nodes(direction), self.visibility, self._own_jobs)

    def nearby_impact(self) -> Impact:
        """For an alert: the impact as its message gives it, from a limited walk."""
        return find_impacts([ImpactQuery(self.row.pk, self.failures, self.visibility)], GraphReader())[0]

    def impact(self) -> Impact:
        """Includes everything downstream."""
        affected = self.nodes_by_kind("downstream")
        tables = id_list(affected.tables) if len(affected.tables) <= MAX_EDGES else Node.objects.values("pk")
        nearby = self.nearby_impact() if isinstance(self.row, Alert) else Impact(writers=self._writers())
        monitors = monitors_of(affected.tables, monitors_by_node(self.visibility, tables))
        return replace(nearby, affected=affected, is_complete=True, monitors=monitors)

    def _writers(self) -> list[Job]:
        if not isinstance(self.row, Table):
            return []
        edges = Edge.objects.filter(target=Node.id_for_table(self.row.pk))
        return list(self.visibility(Job).filter(pk__in=edges.values("source__job")))

    @cached_property
    def _own_jobs(self) -> set[object]:
        return {self.row.pk, *(failure.job_id for failure in self.failures)}

    @cached_property
    def _failure_nodes(self) -> FailureNodes:
        return FailureNodes(self.failures, GraphReader())


class LineageList(DetailPage):
    """A page loads this and `AlertImpact` after itself, so that a large graph cannot delay the page."""

    model = Job  # each URL replaces this
    template_name = "overview/lineage/list.html"

    def get_context_data(self, **kwargs: Any) -> dict[str, Any]:
        lineage = ObjectLineage(self.request.user, self.object)
        words = self.request.GET.get("q", "").replace("\0", "")
        sides = [_list_direction(lineage, direction, words.strip()[:200]) for direction in EDGE_ENDS]
        GraphView(lineage.visibility).mark_problems([drawn for side in sides for drawn, _ in side["rows"]])
        for side in sides:
            side["rows"].sort(key=lambda row: not row[0].problem)
        all_url = lineage_url(self.object, "affected")
        return super().get_context_data(sides=sides, words=words, all_url=all_url, **kwargs)


class GraphPage(DetailPage):
    model = Job  # each URL replaces this
    template_name = "overview/lineage/graph.html"

    def get_context_data(self, **kwargs: Any) -> dict[str, Any]:
        return super().get_context_data(name=_name_of(self.request.user, self.object), **kwargs)


class AffectedPage(DetailPage):
    """Everything downstream, or everything upstream, at any distance."""

    model = Job  # each URL replaces this
    template_name = "overview/lineage/affected.html"

    @cached_property
    def direction(self) -> Direction:
        return "upstream" if self.request.GET.get("direction") == "upstream" else "downstream"

    @cached_property
    def words(self) -> str:
        return one_line(self.request.GET.get("q", ""), 200)

    @cached_property
    def nodes(self) -> list[ListedNode]:
        return ObjectLineage(self.request.user, self.object).listed(self.direction)

    def get_context_data(self, **kwargs: Any) -> dict[str, Any]:
        return super().get_context_data(
            name=_name_of(self.request.user, self.object),
            direction=self.direction,
            words=self.words,
            counts=count_kinds(self.nodes),
            page=self._page(),
            graph_url=lineage_url(self.object, "graph"),
            csv_url=lineage_url(self.object, "affected-csv"),
            **kwargs,
        )

    def _page(self) -> Page:
        page = Paginator(matching(self.nodes, self.words), ROWS_A_PAGE).get_page(self.request.GET.get("page"))
        view = GraphView(partial(visible, self.request.user))
        drawn = view.describe([node.id for node in page])
        view.mark_problems(drawn.values())

        def url(number: int) -> str:
            query = urlencode({"direction": self.direction, "q": self.words, "page": number})
            return f"?{query}" if number in page.paginator.page_range else ""

        return Page([(node, drawn.get(node.id)) for node in page], url(page.number - 1), url(page.number + 1))


class AffectedCsv(AffectedPage):
    def get(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        rows = ((node.kind, node.name, node.owners) for node in matching(self.nodes, self.words))
        return csv_response(f"{self.direction}.csv", ("kind", "name", "owners"), rows)


class AlertImpact(DetailPage):
    model = Alert
    template_name = "overview/lineage/impact.html"

    def get_context_data(self, **kwargs: Any) -> dict[str, Any]:
        impact = ObjectLineage(self.request.user, self.object).nearby_impact()
        first_tables = list(impact.affected.tables.values())[:MAX_NAMED]
        return super().get_context_data(impact=impact, first_tables=first_tables, **kwargs)


class ReachedSerializer(serializers.Serializer):
    tables = serializers.ListField(child=serializers.CharField(), help_text="Full names.")
    jobs = serializers.ListField(child=serializers.CharField(), help_text="Names.")
    exposures = serializers.ListField(child=serializers.DictField(), help_text="Includes dashboards.")
    assets = serializers.ListField(child=serializers.DictField(), help_text="Files, topics and datasets.")
    owners = serializers.ListField(child=serializers.CharField())


class ImpactSerializer(ReachedSerializer):
    monitors = Named(many=True, help_text="The enabled monitors on those tables.")
    likely_causes = serializers.ListField(
        child=serializers.DictField(), help_text="Open alerts upstream of an alert."
    )
    writers = serializers.ListField(child=serializers.DictField(), help_text="The jobs that write a table.")
    is_complete = serializers.BooleanField()


class DrawingSerializer(serializers.Serializer):
    centre = serializers.ListField(child=serializers.CharField())
    nodes = serializers.ListField(child=serializers.DictField())
    edges = serializers.ListField(child=serializers.DictField())


class DrawingQuery(serializers.Serializer):
    full = serializers.BooleanField(
        default=False,
        help_text=f"At any distance, up to {MAX_FULL_NODES} nodes in each direction.",
    )


class LineageViewSet(GatedViewSet):
    @extend_schema(responses=ImpactSerializer)
    @action(detail=True, filter_backends=[])
    def impact(self, request: Request, pk: UUID) -> Response:
        return Response(_sorted(impact_data(self._lineage().impact())))

    @extend_schema(responses=ReachedSerializer)
    @action(detail=True, filter_backends=[])
    def upstream(self, request: Request, pk: UUID) -> Response:
        return Response(_sorted(nodes_data(self._lineage().nodes_by_kind("upstream"))))

    @extend_schema(responses=ReachedSerializer)
    @action(detail=True, filter_backends=[])
    def downstream(self, request: Request, pk: UUID) -> Response:
        return Response(_sorted(nodes_data(self._lineage().nodes_by_kind("downstream"))))

    @extend_schema(parameters=[DrawingQuery], responses=DrawingSerializer)
    @action(detail=True, filter_backends=[])
    def graph(self, request: Request, pk: UUID) -> Response:
        """The nearest nodes, as the page draws them."""
        lineage = self._lineage()
        view = GraphView(lineage.visibility)
        draw = view.draw_all if validated_input(DrawingQuery, request)["full"] else view.draw_around
        centre = draw({direction: lineage.starts(direction) for direction in EDGE_ENDS})
        return Response(view.data(centre))

    def _lineage(self) -> ObjectLineage:
        return ObjectLineage(self.request.user, self.get_object())


class JobLineageViewSet(LineageViewSet):
    queryset = Job.objects.all()


class TableLineageViewSet(LineageViewSet):
    queryset = Table.objects.all()


class AlertLineageViewSet(LineageViewSet):
    queryset = Alert.objects.all()


class NeighboursQuery(serializers.Serializer):
    node = serializers.CharField(help_text="An `id` from a graph.")
    direction = serializers.ChoiceField(list(EDGE_ENDS))
    skip = serializers.IntegerField(min_value=0, max_value=MAX_NEIGHBOURS, default=0)


class NeighboursViewSet(viewsets.ViewSet):
    @extend_schema(parameters=[NeighboursQuery], responses=DrawingSerializer)
    def list(self, request: Request) -> Response:
        """The next few neighbours of one node of a graph."""
        query = validated_input(NeighboursQuery, request)
        key, direction, skip = query["node"], query["direction"], query["skip"]
        view = GraphView(partial(visible, request.user))
        frontier = list(view.describe(_node_ids(key, direction)).values())
        if not frontier:
            raise Http404
        view.nodes[frontier[0].key] = frontier[0]
        view.expand(frontier, direction, skip)
        return Response(view.data())


def lineage_url(row: Job | Table | Alert, page: str) -> str:
    return reverse(f"{row._meta.model_name}s-{page}", args=[row.pk])


def _name_of(user: AnyUser, row: Job | Table | Alert) -> str:
    return summarize_alerts(user, [row])[0].title if isinstance(row, Alert) else str(row)


def _list_direction(lineage: ObjectLineage, direction: Direction, words: str) -> dict[str, Any]:
    """Lists the direct neighbours first, with their edges' origins and times, and then the rest by name."""
    near, far = EDGE_ENDS[direction]
    starts = lineage.starts(direction)
    nodes = lineage.nodes(direction).annotate(label=Coalesce("job__name", "name", output_field=TextField()))
    found = nodes.filter(~Q(label=""), label__icontains=words).exclude(pk__in=starts).order_by("label")
    ids = list(found.values_list("pk", flat=True))
    direct = Edge.objects.filter(**{f"{near}__in": starts}).values_list(far, "origin")
    reported: dict[int, dict[str, Any]] = {}
    for node, origin, seen_at in direct.annotate(last=Max("seen_at")).order_by("last"):
        reported.setdefault(node, {"origins": []})["origins"].append(EdgeOrigin(origin).label)
        reported[node]["seen_at"] = seen_at
    listed = sorted(ids, key=lambda pk: pk not in reported)[:MAX_LISTED]
    described = GraphView(lineage.visibility).describe(listed)
    rows = {described[pk].key: (described[pk], reported.get(pk)) for pk in listed if pk in described}
    rows.pop(str(lineage.row.pk), None)
    return {
        "title": direction.capitalize(),
        "rows": list(rows.values()),
        "more": len(ids) - len(listed),
        "total": len(ids) - len(listed) + len(rows),
    }


def _node_ids(key: str, direction: Direction) -> tuple[int, ...]:
    """A drawn node's key is a job's UUID, or any other node's integer id."""
    with suppress(ValueError):
        return (int(key) % 2**63,) if len(key) < 32 else traversal.job_nodes(UUID(key), direction)
    return ()


def _sorted(data: dict[str, Any]) -> dict[str, Any]:
    return {**data, "tables": sorted(data["tables"]), "jobs": sorted(data["jobs"])}


_VIEWSETS = {"jobs": JobLineageViewSet, "tables": TableLineageViewSet, "alerts": AlertLineageViewSet}
_PAGES = {
    "lineage": ("lineage/", LineageList),
    "graph": ("graph/", GraphPage),
    "affected": ("affected/", AffectedPage),
    "affected-csv": ("affected.csv", AffectedCsv),
}
urlpatterns = [
    *(
        path(f"{prefix}/<uuid:pk>/{ending}", page.as_view(model=model), name=f"{prefix}-{name}")
        for prefix, model in {"jobs": Job, "tables": Table, "alerts": Alert}.items()
        for name, (ending, page) in _PAGES.items()
    ),
    path("alerts/<uuid:pk>/impact/", AlertImpact.as_view(), name="alert-impact"),
    *api_routes({**_VIEWSETS, "neighbours": NeighboursViewSet}),
]
