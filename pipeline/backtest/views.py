"""The backtest API, and the preview beside the monitor form."""

from collections import Counter
from typing import Any

from django.core.exceptions import ValidationError
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.urls import path
from django.views.decorators.http import require_POST
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.generics import get_object_or_404
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from access.gate import visible
from access.ids import new_id
from access.models import AnyUser
from audiences.models import Audience
from monitors.api.monitors import MonitorSerializer
from monitors.api.namespaces import DiagnosticSerializer, NamespaceFilesSerializer, invalid_config_response
from monitors.as_code.apply import NamespaceFiles, NamespacePlan
from monitors.as_code.diagnostics import Diagnostics, InvalidConfig
from monitors.as_code.sections import Sections
from monitors.editing import MonitorEdit
from monitors.kinds.job.form import posted_monitor
from monitors.models import Monitor
from pipeline.backtest import service
from pipeline.backtest.journal import MAX_DAYS
from ui.api import refuse_unknown_keys, validated_input

# About a second of work. A count rather than a time limit, so that the same form gives the same result.
MAX_PREVIEW_EVENTS = 10_000


class BacktestPeriod(serializers.Serializer):
    days = serializers.IntegerField(min_value=1, max_value=MAX_DAYS, default=service.DEFAULT_DAYS)


class MonitorBacktestInput(BacktestPeriod):
    id = serializers.UUIDField(required=False, help_text="A stored monitor. `monitor` is then an edit of it.")
    monitor = serializers.DictField(default=dict, help_text="Fields as `monitors/` takes them.")


class NamespaceBacktestInput(NamespaceFilesSerializer, BacktestPeriod):
    namespace = serializers.CharField(
        default="", allow_blank=True, help_text="By default, the one that has monitors with these names."
    )


class MonitorBacktestView(APIView):
    @extend_schema(request=MonitorBacktestInput, responses=service.MonitorBacktest)
    def post(self, request: Request) -> Response:
        """Shows what a job monitor would have done with past events. Nothing is saved."""
        given = validated_input(MonitorBacktestInput, request)
        stored = None
        if "id" in given:
            stored = get_object_or_404(visible(request.user, Monitor), pk=given["id"], type="job")
        fields = MonitorSerializer(stored, data=given["monitor"], partial=True, context={"request": request})
        refuse_unknown_keys(fields)
        fields.is_valid(raise_exception=True)
        edit = _build_edit(request.user, stored, dict(fields.validated_data))
        edit.check()
        return Response(service.backtest_monitor(request.user, edit, given["days"]).model_dump(mode="json"))


def _build_edit(user: AnyUser, stored: Monitor | None, values: dict[str, Any]) -> MonitorEdit:
    integration = values.pop("integration", None)
    conditions = integration.traits.conditions if integration else []
    monitor = stored or Monitor(
        name="Backtest", integration=integration, selection={"all_jobs": True}, conditions=conditions
    )
    kept = stored.audience_links.filter(audience__in=visible(user, Audience)) if stored else []
    links = values.pop("audience_links", kept)
    for name in values.keys() & {
        "name",
        "domain",
        "selection",
        "conditions",
        "grouping",
        "priority",
        "route_to_owners",
    }:
        setattr(monitor, name, values[name])
    return MonitorEdit(monitor, list(links))


class NamespaceBacktestView(APIView):
    @extend_schema(request=NamespaceBacktestInput, responses=service.NamespaceBacktest)
    def post(self, request: Request) -> Response:
        """Shows what a configuration's job monitors would have done, and what they would stop covering."""
        given = validated_input(NamespaceBacktestInput, request)
        days, source = given.pop("days"), NamespaceFiles(**given)
        try:
            name = source.namespace = source.namespace or _guess_namespace(request.user, source)
            source.namespace = name or new_id().hex
            plan = NamespacePlan(request.user, source, omits_recipients=True)
        except InvalidConfig as refused:
            return invalid_config_response(refused)
        result = service.backtest(request.user, plan.monitors.pairs, days, audiences=plan.audiences.planned)
        skipped = dict.fromkeys(problem for entry in plan.left_out for problem in entry.problems)
        warnings = DiagnosticSerializer([*skipped, *plan.diagnostics.warnings], many=True).data
        result.namespace, result.warnings = name, list(warnings)
        return Response(result.model_dump(mode="json"))


def _guess_namespace(user: AnyUser, source: NamespaceFiles) -> str:
    names = {entry.title for entry in Sections(source.config, Diagnostics({})).entries["job"].values()}
    owned = visible(user, Monitor).exclude(namespace="").values_list("name", "namespace")
    best = Counter(namespace for name, namespace in owned if name in names).most_common(2)
    if len(best) == 2 and best[0][1] == best[1][1]:
        problem = f"Both {best[0][0]} and {best[1][0]} hold monitors of these names. Name the namespace."
        raise serializers.ValidationError({"detail": problem})
    return best[0][0] if best else ""


@require_POST
def preview(request: HttpRequest) -> HttpResponse:
    """The browser asks for this again whenever a field of the form changes."""
    try:
        edit = MonitorEdit(*posted_monitor(request))
    except ValidationError as error:
        return render(request, "pipeline/backtest.html", {"waiting_for": error.messages[0]})
    result = service.backtest_monitor(request.user, edit, max_events=MAX_PREVIEW_EVENTS)
    tallest = max(day.failures for day in result.timeline)
    context = {"result": result, "tallest": tallest, "days": service.DEFAULT_DAYS}
    return render(request, "pipeline/backtest.html", context)


urlpatterns = [
    path("api/v1/backtests/", MonitorBacktestView.as_view(), name="api-backtest"),
    path("api/v1/backtests/namespace/", NamespaceBacktestView.as_view(), name="api-backtest-namespace"),
    path("monitors/backtest/", preview, name="monitor-backtest"),
]
