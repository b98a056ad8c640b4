"""The domains API lives here because a domain holds both jobs and tables."""

from rest_framework import serializers

from access.api.base import EditViewSet, GatedSerializer, VisibleRelation
from access.api.routing import api_routes
from access.models import Domain
from jobs.models import Integration, Job
from lineage.models import Table, Warehouse


class DomainSerializer(GatedSerializer):
    integrations = VisibleRelation(many=True, required=False, queryset=Integration.objects.all())
    warehouses = VisibleRelation(many=True, required=False, queryset=Warehouse.objects.all())
    picked_jobs = VisibleRelation(many=True, required=False, queryset=Job.objects.all())
    picked_tables = VisibleRelation(many=True, required=False, queryset=Table.objects.all())
    tags = serializers.ListField(child=serializers.CharField(), required=False)
    databases = serializers.ListField(child=serializers.CharField(), required=False)
    schemas = serializers.ListField(child=serializers.CharField(), required=False)

    class Meta:
        model = Domain
        fields = [
            "id", "name", "description", "integrations", "warehouses", "tags", "databases", "schemas",
            "picked_jobs", "picked_tables",
        ]  # fmt: skip


class DomainViewSet(EditViewSet):
    queryset = Domain.objects.prefetch_related("integrations", "warehouses", "picked_jobs", "picked_tables")
    serializer_class = DomainSerializer
    filterset_fields = ["name"]


urlpatterns = api_routes({"domains": DomainViewSet})
