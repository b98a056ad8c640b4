from typing import Any

from django_filters import rest_framework as filters
from rest_framework import serializers

from access.api.base import GatedSerializer, ReadViewSet
from access.api.routing import api_routes
from alerts.messages import failure_data
from alerts.models import Failure
from monitors.models import Monitor


class FailureSerializer(GatedSerializer):
    """The fields describe `failure_data` to the OpenAPI document."""

    job_name = serializers.CharField(allow_null=True)
    run = serializers.CharField()
    table = serializers.CharField(allow_null=True)

    class Meta:
        model = Failure
        fields = [
            "id", "job", "job_name", "run", "subject", "condition", "table", "error", "url", "occurred_at",
            "verdict", "verdicts",
        ]  # fmt: skip

    def to_representation(self, instance: Failure) -> dict[str, Any]:
        seen = self.visible_ids(Monitor)
        return {
            **failure_data(instance),
            "verdicts": {pk: v for pk, v in instance.verdicts.items() if pk in seen},
        }


class FailureFilter(filters.FilterSet):
    job = filters.UUIDFilter()
    job_name = filters.CharFilter("job__name")
    run = filters.CharFilter("run_source_id")
    alert = filters.UUIDFilter("alert_links__alert")
    since = filters.IsoDateTimeFilter("arrived_at", "gte")

    class Meta:
        model = Failure
        fields = ["condition", "verdict", "subject"]


class FailureViewSet(ReadViewSet):
    queryset = Failure.objects.prefetch_related("job")
    serializer_class = FailureSerializer
    filterset_class = FailureFilter
    ordering = ["-arrived_at", "-id"]


urlpatterns = api_routes({"failures": FailureViewSet})
