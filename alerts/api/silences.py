from typing import Any

from access.api.base import EditViewSet, GatedSerializer
from access.api.routing import api_routes
from alerts.filters import SilenceFilter
from alerts.models import Silence
from alerts.silencing import end_silence, save_silence


class SilenceSerializer(GatedSerializer):
    class Meta:
        model = Silence
        fields = ["id", "job", "tag", "monitor", "domain", "reason", "starts_at", "ends_at", "created_by"]

    def update(self, instance: Any, validated_data: dict[str, Any]) -> Silence:
        for name, value in validated_data.items():
            setattr(instance, name, value)
        return save_silence(self.user, instance)


class SilenceViewSet(EditViewSet):
    """Deleting a silence ends it now, and keeps it on record."""

    queryset = Silence.objects.all()
    serializer_class = SilenceSerializer
    filterset_class = SilenceFilter

    def perform_destroy(self, instance: Silence) -> None:
        end_silence(self.request.user, instance)


urlpatterns = api_routes({"silences": SilenceViewSet})
