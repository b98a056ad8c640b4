from django_filters import rest_framework as filters
from rest_framework import serializers

from access.api.base import ReadViewSet
from access.api.routing import api_routes
from lineage.models.check import Check


class CheckSerializer(serializers.ModelSerializer):
    class Meta:
        model = Check
        fields = [
            "id",
            "name",
            "outcome",
            "source",
            "dimension",
            "job",
            "table",
            "column",
            "observed",
            "expected",
            "detail",
            "url",
            "checked_at",
        ]


class CheckFilter(filters.FilterSet):
    job = filters.UUIDFilter()

    class Meta:
        model = Check
        fields = ["outcome", "source", "dimension", "table"]


class CheckViewSet(ReadViewSet):
    queryset = Check.objects.all()
    serializer_class = CheckSerializer
    filterset_class = CheckFilter
    search_fields = ["name", "table"]
    ordering = ("-checked_at", "-id")


urlpatterns = api_routes({"checks": CheckViewSet})
