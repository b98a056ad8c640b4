"""The jobs API lives here because it names each job's monitors."""

from functools import cached_property

from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from access.api.base import GatedSerializer, Named, ReadViewSet
from access.api.routing import api_routes
from jobs.api.jobs import JobFilter, JobSerializer
from jobs.models import Job
from monitors.models import Monitor
from monitors.rulebook import Rulebook, current_rulebook


class CoveredJobSerializer(JobSerializer, GatedSerializer):
    monitors = serializers.SerializerMethodField()

    class Meta(JobSerializer.Meta):
        fields = [*JobSerializer.Meta.fields, "monitors"]

    @cached_property
    def rulebook(self) -> Rulebook:
        return current_rulebook()

    @extend_schema_field(Named(many=True))
    def get_monitors(self, job: Job) -> list[dict[str, str]]:
        seen = self.visible_ids(Monitor)
        return [
            {"id": policy.id, "name": policy.name}
            for policy in self.rulebook.covering(job)
            if policy.id in seen
        ]


class JobViewSet(ReadViewSet):
    queryset = Job.objects.all()
    serializer_class = CoveredJobSerializer
    filterset_class = JobFilter
    search_fields = ["name"]
    ordering = ["name", "id"]


urlpatterns = api_routes({"jobs": JobViewSet})
