"""`/api/v1/monitors/`, for every kind of monitor."""

from functools import cached_property
from typing import Any, cast
from uuid import UUID

from django.db.models import QuerySet
from django.http import StreamingHttpResponse
from django.shortcuts import get_object_or_404
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter, extend_schema, extend_schema_field
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from access.gate import has_grant, visible
from access.models import Domain
from audiences.models import Audience
from common.validation import parse_json_field
from jobs.api import JobSerializer
from jobs.models import Integration
from monitors.editing import MAX_SWITCHED_AT_ONCE, delete_monitors, save_monitor, set_all_enabled, set_enabled
from monitors.kinds import DEFAULT_KIND, all_kinds, get_kind, kind_prefetches
from monitors.kinds.job.covered_jobs import MonitorJobs
from monitors.kinds.job.spec import Selection
from monitors.listing import MonitorFilter, monitors_csv
from monitors.models import Monitor, MonitorAudience, ResultState, TableResult
from monitors.spec import MAX_ESCALATION_MINUTES, Grouping, Triage
from monitors.warnings import warnings_by_monitor, warnings_for
from tocsin.shared.monitor_kinds import KINDS
from ui.api import EditViewSet, GatedSerializer, VisibleRelation, api_routes, validated_input
from ui.api_policies import ApiPagination


@extend_schema_field(Selection)  # type: ignore[arg-type]
class SelectionField(serializers.JSONField):
    pass


@extend_schema_field(Grouping)  # type: ignore[arg-type]
class GroupingField(serializers.JSONField):
    pass


# In a monitor's own reply. `monitors/{id}/results/` lists them all, in pages.
MAX_RESULTS, MAX_RESULTS_OF_TABLE_MONITOR = 1000, 100


class AudienceLink(serializers.Serializer):
    """An audience with its limits. The id of an audience alone is accepted too."""

    audience = VisibleRelation(queryset=Audience.objects.all())
    triage_priorities = serializers.ListField(child=serializers.ChoiceField(Triage.choices), required=False)
    escalate_after_minutes = serializers.IntegerField(
        min_value=1, max_value=MAX_ESCALATION_MINUTES, allow_null=True, required=False
    )

    def to_internal_value(self, data: Any) -> MonitorAudience:
        values = super().to_internal_value({"audience": data} if isinstance(data, str) else data)
        if "audience" not in values:
            raise serializers.ValidationError({"audience": "This field is required."})
        return MonitorAudience(**values)


class ResultSerializer(serializers.ModelSerializer):
    table_name = serializers.CharField(source="table.full_name", allow_null=True)

    class Meta:
        model = TableResult
        fields = [
            "table", "table_name", "subject", "label", "state", "since", "judged_at", "detail", "value",
            "trains_until",
        ]  # fmt: skip


class VisibleResults(serializers.ListSerializer):
    def get_attribute(self, monitor: Any) -> Any:
        if not (rule := getattr(monitor, "rule", None)):
            return None
        user = self.context["request"].user
        is_listed = self.root is not self.parent
        if is_listed and not monitor.rule_with_named_tables:
            return None
        results = rule.results.all()
        # A grant on a monitor does not show the results of tables outside the user's domains.
        if rule.kind.selects_tables or has_grant(user, "view", monitor):
            results = visible(user, TableResult).filter(rule=rule).select_related("table")
        if monitor.rule_with_named_tables:
            return results
        if rule.kind.selects_tables:
            return _most_urgent_results(results, MAX_RESULTS_OF_TABLE_MONITOR)
        first = list(results.select_related("table")[: MAX_RESULTS + 1])
        return first if len(first) <= MAX_RESULTS else _most_urgent_results(results, MAX_RESULTS)


def _most_urgent_results(results: QuerySet[TableResult], limit: int) -> list[TableResult]:
    found: list[TableResult] = []
    for state in ResultState.values:
        if (room := limit - len(found)) > 0:
            found += results.filter(state=state).select_related("table")[:room]
    return found


class MonitorSerializer(GatedSerializer):
    """A monitor. To create another type than a job monitor, send the field that has the type's name."""

    status = serializers.ChoiceField(["enabled", "disabled", "draft"], required=False)
    selection = SelectionField(required=False, help_text="For a job monitor. All jobs, if left out.")
    conditions = serializers.ListField(
        child=serializers.CharField(), required=False, help_text="For a job monitor. All, if left out."
    )
    grouping = GroupingField(required=False)
    tags = serializers.ListField(child=serializers.CharField(max_length=200), required=False)
    audiences = AudienceLink(many=True, required=False, source="audience_links")
    version = serializers.IntegerField(
        required=False, help_text="Send the version that you read, to get 409 if the monitor has changed."
    )
    warnings = serializers.SerializerMethodField(
        help_text="For example, that a tag matches no job or that the monitor notifies nobody."
    )
    # These four are null unless the monitor runs on a schedule.
    state = serializers.CharField(source="rule.state", read_only=True, allow_null=True)
    results = VisibleResults(
        child=ResultSerializer(),
        read_only=True,
        allow_null=True,
        help_text=f"Volume and freshness rules give all. Other monitors give none in a list, and else their "
        f"{MAX_RESULTS:,} most urgent ({MAX_RESULTS_OF_TABLE_MONITOR} for a table monitor).",
    )
    last_run_at = serializers.DateTimeField(source="rule.last_run_at", read_only=True, allow_null=True)
    next_run_at = serializers.DateTimeField(source="rule.next_run_at", read_only=True, allow_null=True)

    class Meta:
        model = Monitor
        fields = [
            "id", "type", "name", "description", "status", "domain", "integration", "selection", "conditions",
            "audiences", "route_to_owners", "failure_audiences", "grouping", "priority",
            "data_quality_dimension", "notes", "tags", "namespace", "version", "created_at", "updated_at",
            "state", "results", "last_run_at", "next_run_at", "warnings",
        ]  # fmt: skip
        read_only_fields = ["type", "namespace"]
        validators: list[Any] = []

    def get_fields(self) -> dict[str, Any]:
        fields = super().get_fields()
        for kind in all_kinds():
            fields.update(kind.api_fields())
        return fields

    def get_warnings(self, monitor: Monitor) -> list[str]:
        return self._warnings_of_page[monitor.pk] if self.parent else warnings_for(monitor)

    def to_representation(self, instance: Monitor) -> dict[str, Any]:
        if not isinstance(instance.conditions, list):
            instance.drop_unreadable()
        data, audience_ids = super().to_representation(instance), self.visible_ids(Audience)
        data["audiences"] = [link for link in data["audiences"] if link["audience"] in audience_ids]
        return data

    def create(self, validated_data: dict[str, Any]) -> Monitor:
        name = next((name for name in KINDS if validated_data.get(name) is not None), DEFAULT_KIND)
        return self.update(get_kind(name).new_monitor(), {**validated_data, "version": 0})

    def update(self, instance: Any, validated_data: dict[str, Any]) -> Monitor:
        if validated_data.keys() == {"status"} and "draft" not in (instance.status, validated_data["status"]):
            set_enabled(self.user, instance, validated_data["status"] == "enabled")
            return instance
        audiences = validated_data.pop("audience_links", None)
        failure_audiences = validated_data.pop("failure_audiences", None)
        for name, value in validated_data.items():
            if name not in KINDS:
                setattr(instance, name, value)
            elif name != instance.type and value is not None:
                message = f"A {instance.kind.noun} cannot become a {get_kind(name).noun}."
                raise serializers.ValidationError({name: message})
        instance.kind.read_api_values(self.user, instance, validated_data)
        return save_monitor(self.user, instance, audiences, failure_audiences)

    @cached_property
    def _warnings_of_page(self) -> dict[UUID, list[str]]:
        return warnings_by_monitor(cast(list[Monitor], self.parent.instance))


class RequestedRunSerializer(serializers.Serializer):
    """A monitor whose run has been requested. A volume rule also has every other field of a monitor."""

    id = serializers.UUIDField()
    type = serializers.CharField()
    name = serializers.CharField()
    status = serializers.CharField()


class SwitchSerializer(serializers.Serializer):
    ids = serializers.ListField(
        child=VisibleRelation(queryset=Monitor.objects.all()),
        max_length=MAX_SWITCHED_AT_ONCE,
        write_only=True,
    )
    enabled = serializers.BooleanField(write_only=True)
    changed = serializers.IntegerField(read_only=True)


class CoverageSerializer(serializers.Serializer):
    count = serializers.IntegerField()
    covers = serializers.CharField(source="sentence")
    warnings = serializers.ListField(child=serializers.CharField())


class UnsavedSelectionSerializer(serializers.Serializer):
    integration = VisibleRelation(queryset=Integration.objects.all())
    domain = VisibleRelation(queryset=Domain.objects.all(), required=False, allow_null=True)
    selection = SelectionField()

    def validate_selection(self, selection: Any) -> dict[str, Any]:
        return parse_json_field(Selection, selection, "selection").stored()


class MonitorViewSet(EditViewSet):
    queryset = Monitor.objects.prefetch_related("audience_links", "failure_audiences")
    serializer_class = MonitorSerializer
    filterset_class = MonitorFilter
    search_fields = ["name", "description"]

    def get_queryset(self) -> QuerySet:
        monitors = super().get_queryset()
        is_whole = self.action not in ("run", "results")
        return monitors.prefetch_related(*kind_prefetches()) if is_whole else monitors.prefetch_related(None)

    def get_object(self) -> Monitor:
        return super().get_object().drop_unreadable()

    def perform_destroy(self, instance: Monitor) -> None:
        delete_monitors(self.request.user, [instance])

    @extend_schema(request=None)
    @action(detail=True, methods=["post"])
    def enable(self, request: Request, pk: str) -> Response:
        return self._set_enabled(True)

    @extend_schema(request=None)
    @action(detail=True, methods=["post"])
    def disable(self, request: Request, pk: str) -> Response:
        return self._set_enabled(False)

    @extend_schema(request=SwitchSerializer, responses=SwitchSerializer)
    @action(detail=False, methods=["post"])
    def switch(self, request: Request) -> Response:
        """Enables or disables many monitors, all or none. It skips drafts."""
        given = validated_input(SwitchSerializer, request)
        return Response({"changed": set_all_enabled(request.user, list(set(given["ids"])), given["enabled"])})

    @extend_schema(request=None, responses={202: RequestedRunSerializer})
    @action(detail=True, methods=["post"], filter_backends=[])
    def run(self, request: Request, pk: str) -> Response:
        """Runs a scheduled monitor now. `status/` counts the run in `inbox` until its result is stored."""
        monitor = self.get_object()
        monitor.kind.request_run(request.user, monitor)
        # Writing out a whole monitor costs more than running it. Only volume rules have promised that reply.
        reply = self.get_serializer(monitor) if monitor.type == "volume" else RequestedRunSerializer(monitor)
        return Response(reply.data, status=202)

    @extend_schema(
        responses=ResultSerializer(many=True), parameters=[OpenApiParameter("state", enum=ResultState.values)]
    )
    @action(detail=True, filter_backends=[])
    def results(self, request: Request, pk: str) -> Response:
        """What a scheduled monitor last found for each of its tables."""
        monitor = get_object_or_404(self.get_queryset(), pk=pk)
        rule = getattr(monitor, "rule", None)
        results = visible(request.user, TableResult).filter(rule=rule) if rule else TableResult.objects.none()
        if state := request.query_params.get("state"):
            if state not in ResultState.values:
                raise serializers.ValidationError({"state": f"Choose from {', '.join(ResultState.values)}."})
            results = results.filter(state=state)
        pages = ApiPagination()
        page = pages.paginate_queryset(results.select_related("table"), request, self)
        return pages.get_paginated_response(ResultSerializer(page, many=True).data)

    @extend_schema(responses={(200, "text/csv"): OpenApiTypes.STR}, filters=True)
    @action(detail=False)
    def export(self, request: Request) -> StreamingHttpResponse:
        return monitors_csv(request.user, self.filter_queryset(self.get_queryset()))

    @extend_schema(responses=CoverageSerializer)
    @action(detail=True)
    def coverage(self, request: Request, pk: str) -> Response:
        """How many jobs a job monitor covers today, or would cover if it were enabled."""
        return Response(CoverageSerializer(self._jobs_of(pk)).data)

    @extend_schema(responses=JobSerializer(many=True))
    @action(detail=True, filter_backends=[])
    def jobs(self, request: Request, pk: str) -> Response:
        """The jobs that a job monitor covers today, or would cover if it were enabled."""
        pages = ApiPagination()
        page = pages.paginate_queryset(self._jobs_of(pk).covered, request, self)
        return pages.get_paginated_response(JobSerializer(page, many=True, context={"request": request}).data)

    @extend_schema(request=UnsavedSelectionSerializer, responses=CoverageSerializer)
    @action(detail=False, methods=["post"])
    def count(self, request: Request) -> Response:
        """How many jobs a selection would cover. Nothing is saved."""
        monitor = Monitor(**validated_input(UnsavedSelectionSerializer, request))
        return Response(CoverageSerializer(MonitorJobs(request.user, monitor)).data)

    def _set_enabled(self, enabled: bool) -> Response:
        monitor = self.get_object()
        set_enabled(self.request.user, monitor, enabled)
        return Response(self.get_serializer(monitor).data)

    def _jobs_of(self, pk: str) -> MonitorJobs:
        monitor = get_object_or_404(self.get_queryset(), pk=pk, integration__isnull=False)
        return MonitorJobs(self.request.user, monitor.drop_unreadable())


urlpatterns = api_routes({"monitors": MonitorViewSet})
