from typing import Any

from rest_framework import serializers

from access.api.base import EditViewSet, GatedSerializer
from access.api.routing import api_routes
from audiences.channels import CHANNELS
from audiences.models import Audience, Recipient
from audiences.recipients import set_recipients, shown_options


class RecipientSerializer(serializers.Serializer):
    id = serializers.UUIDField(read_only=True)
    channel = serializers.ChoiceField(list(CHANNELS))
    target = serializers.CharField(max_length=2000, help_text="Replies mask a target's secret part.")
    options = serializers.DictField(required=False)
    secret = serializers.CharField(read_only=True, help_text="A new webhook's signing secret, shown once.")

    def to_representation(self, instance: Recipient) -> dict[str, Any]:
        shown = {
            "id": instance.pk,
            "channel": instance.channel,
            "target": instance.label,
            "options": shown_options(instance),
        }
        if instance.channel == "webhook" and instance.pk in self.context.get("new_recipients", ()):
            shown["secret"] = instance.options["secret"]
        return shown


class AudienceSerializer(GatedSerializer):
    recipients = RecipientSerializer(many=True, required=False, max_length=500)  # type: ignore[call-arg]

    class Meta:
        model = Audience
        fields = ["id", "name", "description", "domain", "is_fallback", "recipients"]

    def write(self, row: Audience, values: dict[str, Any]) -> None:
        recipients = values.pop("recipients", None)
        super().write(row, values)
        if recipients is not None:
            self.context["new_recipients"] = [new.pk for new in set_recipients(row, recipients)]


class AudienceViewSet(EditViewSet):
    queryset = Audience.objects.prefetch_related("recipients")
    serializer_class = AudienceSerializer
    filterset_fields = ["name"]
    search_fields = ["name"]


urlpatterns = api_routes({"audiences": AudienceViewSet})
