from typing import Any

from rest_framework import serializers

from access.api.base import EditViewSet, GatedSerializer
from access.api.routing import api_routes
from access.keys import replace_key
from jobs.models import Integration


class IntegrationSerializer(GatedSerializer):
    key = serializers.CharField(read_only=True, source="credential", help_text="Shown once, on creation.")
    webhook_status = serializers.CharField(read_only=True)

    class Meta:
        model = Integration
        fields = ["id", "name", "type", "domains", "key", "last_push_at", "webhook_status"]

    def write(self, row: Any, values: dict[str, Any]) -> None:
        super().write(row, values)
        if row.key is None:
            row.credential = replace_key(row)


class IntegrationViewSet(EditViewSet):
    queryset = Integration.objects.prefetch_related("domains")
    serializer_class = IntegrationSerializer
    filterset_fields = ["name", "type"]


urlpatterns = api_routes({"integrations": IntegrationViewSet})
