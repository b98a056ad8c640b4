from typing import Any

from django.db import transaction
from django.db.models import Prefetch, QuerySet
from django_filters import rest_framework as filters
from drf_spectacular.utils import extend_schema, extend_schema_field
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from access.api.base import Named, ReadViewSet, VisibleRelation
from access.api.routing import api_routes
from access.gate import visible
from access.models import User
from alerts import responding
from alerts.models import Alert, AlertMonitor, AlertOrigin, Status
from monitors.models import Triage


class AlertSerializer(serializers.ModelSerializer):
    priority = serializers.SerializerMethodField()
    job_names = serializers.SerializerMethodField()
    monitors = serializers.SerializerMethodField()

    class Meta:
        model = Alert
        fields = [
            "id", "status", "priority", "triage_priority", "job_names", "monitors", "failure_count", "assignee",
            "opened_at", "last_failure_at", "acknowledged_at", "closed_at",
        ]  # fmt: skip

    def get_priority(self, alert: Alert) -> str | None:
        return alert.priority or None

    def get_job_names(self, alert: Alert) -> list[str]:
        return sorted({origin.job.name for origin in alert.origins.all() if origin.job})

    @extend_schema_field(Named(many=True))
    def get_monitors(self, alert: Alert) -> list[dict[str, Any]]:
        return [
            {"id": link.monitor_id, "name": link.monitor.name, "status": link.status}
            for link in alert.monitor_links.all()
        ]


class AlertChange(serializers.Serializer):
    status = serializers.ChoiceField(Status.choices, required=False)
    monitors = serializers.ListField(
        child=serializers.UUIDField(), required=False, help_text="Limits `status`."
    )
    triage_priority = serializers.ChoiceField(Triage.choices, required=False)
    assignee = VisibleRelation(queryset=User.objects.all(), allow_null=True, required=False)
    comment = serializers.CharField(required=False)

    @transaction.atomic
    def apply(self, user: Any, alerts: list[Alert]) -> None:
        self.is_valid(raise_exception=True)
        values = self.validated_data
        if "comment" in values:
            responding.comment(user, alerts, values["comment"])
        if "assignee" in values:
            responding.assign(user, alerts, values["assignee"])
        if "triage_priority" in values:
            responding.set_triage_priority(user, alerts, values["triage_priority"])
        if "status" in values:
            responding.set_status(user, alerts, values["status"], values.get("monitors"))


class AlertFilter(filters.FilterSet):
    class Meta:
        model = Alert
        fields = ["status", "priority", "triage_priority"]


class AlertViewSet(ReadViewSet):
    queryset = Alert.objects.defer("memory")
    serializer_class = AlertSerializer
    filterset_class = AlertFilter

    def get_queryset(self) -> QuerySet:
        user = self.request.user
        return (
            super()
            .get_queryset()
            .prefetch_related(
                Prefetch("origins", visible(user, AlertOrigin).select_related("job")),
                Prefetch("monitor_links", visible(user, AlertMonitor).select_related("monitor")),
            )
        )

    @extend_schema(request=AlertChange)
    def partial_update(self, request: Request, pk: str) -> Response:
        AlertChange(data=request.data, context={"request": request}).apply(request.user, [self.get_object()])
        return self.retrieve(request)


urlpatterns = api_routes({"alerts": AlertViewSet})
