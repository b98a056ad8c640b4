from typing import Any

from django.db.models import Prefetch, QuerySet
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from access.api.base import EditViewSet, GatedSerializer, VisibleRelation
from access.api.routing import api_routes
from access.gate import visible
from audiences.models.report import Capability, Report
from audiences.models.subscription import OWN_ADDRESSES, Subscription
from audiences.reports.wording import preview
from audiences.subscribing import MAX_INTERFACES, save_subscription
from jobs.models import Job


def _names(**options: Any) -> serializers.ListField:
    return serializers.ListField(
        child=serializers.CharField(max_length=500), required=False, max_length=MAX_INTERFACES, **options
    )


class SubscriptionSerializer(serializers.ModelSerializer):
    serializer_related_field = VisibleRelation

    report = serializers.SlugRelatedField("slug", queryset=Report.objects.filter(is_enabled=True))
    jobs = VisibleRelation(many=True, required=False, queryset=Job.objects.all())
    groups = _names()
    tags = _names()
    channels = serializers.ListField(
        child=serializers.ChoiceField(list(OWN_ADDRESSES)), required=False, max_length=10
    )

    class Meta:
        model = Subscription
        fields = ["id", "report", "integration", "jobs", "groups", "tags", "covers_all", "channels", "paused"]
        read_only_fields = ["covers_all"]

    def to_internal_value(self, data: Any) -> Any:
        # Each id costs a query, so they are counted before they are looked up.
        if isinstance(data, dict) and isinstance(jobs := data.get("jobs"), list) and jobs[MAX_INTERFACES:]:
            raise serializers.ValidationError({"jobs": [f"Name at most {MAX_INTERFACES:,} jobs."]})
        return super().to_internal_value(data)

    def create(self, validated_data: dict[str, Any]) -> Subscription:
        return self.update(Subscription(), validated_data)

    def update(self, instance: Subscription, validated_data: dict[str, Any]) -> Subscription:
        save_subscription(self.context["request"].user, instance, validated_data)
        return self.context["view"].get_queryset().get(pk=instance.pk)


class SubscriptionViewSet(EditViewSet):
    """The caller's own subscriptions."""

    queryset = Subscription.objects.select_related("report")
    serializer_class = SubscriptionSerializer
    filterset_fields = ["paused"]

    def get_queryset(self) -> QuerySet:
        user = self.request.user
        jobs = Prefetch("jobs", visible(user, Job).only("pk"))
        return super().get_queryset().filter(user=user.pk).prefetch_related(jobs)


class CapabilitySerializer(GatedSerializer):
    class Meta:
        model = Capability
        fields = ["id", "name", "description"]


class CapabilityViewSet(EditViewSet):
    queryset = Capability.objects.all()
    serializer_class = CapabilitySerializer


class ReportSerializer(GatedSerializer):
    class Meta:
        model = Report
        fields = [
            "id",
            "slug",
            "name",
            "description",
            "capability",
            "is_enabled",
            "kind",
            "filters",
            "window_hours",
            "subject",
            "body",
            "severity",
        ]


class PreviewSerializer(serializers.Serializer):
    title = serializers.CharField()
    summary = serializers.CharField()


class ReportViewSet(EditViewSet):
    queryset = Report.objects.all()
    serializer_class = ReportSerializer
    filterset_fields = ["slug", "kind"]

    @extend_schema(responses=PreviewSerializer(many=True))
    @action(detail=True, pagination_class=None, filter_backends=[])
    def preview(self, request: Request, pk: str) -> Response:
        """What the report says of the five newest records that it matches."""
        return Response(PreviewSerializer(preview(request.user, self.get_object()), many=True).data)


urlpatterns = api_routes(
    {"subscriptions": SubscriptionViewSet, "capabilities": CapabilityViewSet, "reports": ReportViewSet}
)
