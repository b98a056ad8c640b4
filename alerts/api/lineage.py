"""The lineage API lives here because it marks what is failing."""

from contextlib import suppress
from typing import Any
from uuid import UUID

from django.db.models import Q, QuerySet
from django.http import Http404
from django_filters import rest_framework as filters
from drf_spectacular.utils import extend_schema, extend_schema_field
from rest_framework import mixins, serializers, viewsets
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from access.api.base import GatedSerializer, GatedViewSet, Named
from access.api.routing import api_routes
from alerts.lineage.drawing import MAX_NEIGHBOURS, Drawing
from alerts.lineage.impact import impact_data, reached_data
from alerts.lineage.subjects import Subject
from alerts.models import Alert
from jobs.models import Job
from lineage.models import Edge, Node, Table
from lineage.sight import sight_of_user
from lineage.statements import job_nodes
from lineage.walking import ENDS, Direction


class ReachedSerializer(serializers.Serializer):
    tables = serializers.ListField(child=serializers.CharField(), help_text="Full names.")
    jobs = serializers.ListField(child=serializers.CharField(), help_text="Names.")
    exposures = serializers.ListField(child=serializers.DictField(), help_text="Dashboards too.")
    assets = serializers.ListField(child=serializers.DictField(), help_text="Files, topics and datasets.")
    owners = serializers.ListField(child=serializers.CharField())


class ImpactSerializer(ReachedSerializer):
    monitors = Named(many=True, help_text="The volume rules on the tables.")
    likely_causes = serializers.ListField(
        child=serializers.DictField(), help_text="Open alerts upstream of an alert."
    )
    writers = serializers.ListField(child=serializers.DictField(), help_text="The jobs that write a table.")
    is_complete = serializers.BooleanField()


class DrawingSerializer(serializers.Serializer):
    centre = serializers.ListField(child=serializers.CharField())
    nodes = serializers.ListField(child=serializers.DictField())
    edges = serializers.ListField(child=serializers.DictField())


class LineageViewSet(GatedViewSet):
    @extend_schema(responses=ImpactSerializer)
    @action(detail=True, filter_backends=[])
    def impact(self, request: Request, pk: UUID) -> Response:
        return Response(_sorted(impact_data(self._subject().impact())))

    @extend_schema(responses=ReachedSerializer)
    @action(detail=True, filter_backends=[])
    def upstream(self, request: Request, pk: UUID) -> Response:
        return Response(_sorted(reached_data(self._subject().reached("upstream"))))

    @extend_schema(responses=ReachedSerializer)
    @action(detail=True, filter_backends=[])
    def downstream(self, request: Request, pk: UUID) -> Response:
        return Response(_sorted(reached_data(self._subject().reached("downstream"))))

    @extend_schema(responses=DrawingSerializer)
    @action(detail=True, filter_backends=[])
    def graph(self, request: Request, pk: UUID) -> Response:
        """The nearest nodes, as the page draws them."""
        subject = self._subject()
        drawing = Drawing(subject.sight)
        return Response(
            drawing.data(drawing.begin({direction: subject.starts(direction) for direction in ENDS}))
        )

    def _subject(self) -> Subject:
        return Subject(self.request.user, self.get_object())


class JobLineageViewSet(LineageViewSet):
    queryset = Job.objects.all()


class TableLineageViewSet(LineageViewSet):
    queryset = Table.objects.all()


class AlertLineageViewSet(LineageViewSet):
    queryset = Alert.objects.all()


class NeighboursQuery(serializers.Serializer):
    node = serializers.CharField(help_text="An `id` from a graph.")
    direction = serializers.ChoiceField(list(ENDS))
    skip = serializers.IntegerField(min_value=0, max_value=MAX_NEIGHBOURS, default=0)


class NeighboursViewSet(viewsets.ViewSet):
    @extend_schema(parameters=[NeighboursQuery], responses=DrawingSerializer)
    def list(self, request: Request) -> Response:
        """The next few neighbours of one node of a graph."""
        query = NeighboursQuery(data=request.query_params)
        query.is_valid(raise_exception=True)
        key, direction, skip = (query.validated_data[name] for name in ("node", "direction", "skip"))
        drawing = Drawing(sight_of_user(request.user))
        frontier = list(drawing.describe(_nodes_of(key, direction)).values())
        if not frontier:
            raise Http404
        drawing.nodes[frontier[0].key] = frontier[0]
        drawing.expand(frontier, direction, skip)
        return Response(drawing.data())


class EdgeSerializer(GatedSerializer):
    source = serializers.SerializerMethodField()  # type: ignore[assignment]
    target = serializers.SerializerMethodField()

    class Meta:
        model = Edge
        fields = ["id", "source", "target", "origin", "job", "task", "seen_at"]

    @extend_schema_field(serializers.DictField())
    def get_source(self, edge: Edge) -> dict[str, Any]:
        return _end(edge.source)

    @extend_schema_field(serializers.DictField())
    def get_target(self, edge: Edge) -> dict[str, Any]:
        return _end(edge.target)


class EdgeFilter(filters.FilterSet):
    job = filters.UUIDFilter(method="touching")
    table = filters.UUIDFilter(method="touching")

    class Meta:
        model = Edge
        fields = ["origin"]

    def touching(self, edges: QuerySet[Edge], name: str, pk: UUID) -> QuerySet[Edge]:
        nodes = Node.objects.filter(**{name: pk}).values("pk")
        return edges.filter(Q(source__in=nodes) | Q(target__in=nodes))


class EdgeViewSet(mixins.ListModelMixin, GatedViewSet):
    queryset = Edge.objects.prefetch_related("source__job", "target__job")
    serializer_class = EdgeSerializer
    filterset_class = EdgeFilter

    def get_queryset(self) -> QuerySet:
        unreported = Node.objects.filter(job__isnull=False).exclude(job__in=Job.objects.all())
        return super().get_queryset().exclude(source__in=unreported).exclude(target__in=unreported)

    def paginate_queryset(self, queryset: Any) -> Any:
        """Two tables that the reader sees may have been linked by a job that they do not."""
        edges = super().paginate_queryset(queryset) or []
        jobs = sight_of_user(self.request.user)(Job).filter(pk__in={edge.job_id for edge in edges})
        known = set(jobs.values_list("pk", flat=True))
        for edge in edges:
            if edge.job_id not in known:
                edge.job_id, edge.task = None, ""
        return edges


def _end(node: Node) -> dict[str, Any]:
    return {
        "kind": node.kind,
        "id": node.table_id or node.job_id,
        "name": node.job.name if node.job else node.name,
    }


def _nodes_of(key: str, direction: Direction) -> tuple[int, ...]:
    with suppress(ValueError):
        return (int(key) % 2**63,) if len(key) < 32 else job_nodes(UUID(key), direction)
    return ()


def _sorted(data: dict[str, Any]) -> dict[str, Any]:
    return {**data, "tables": sorted(data["tables"]), "jobs": sorted(data["jobs"])}


urlpatterns = api_routes(
    {
        "jobs": JobLineageViewSet,
        "tables": TableLineageViewSet,
        "alerts": AlertLineageViewSet,
        "edges": EdgeViewSet,
        "neighbours": NeighboursViewSet,
    }
)
