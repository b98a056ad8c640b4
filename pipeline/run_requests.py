"""Run now for many monitors, such as all the checks that follow a load: in one request, or in a burst."""

import time
from datetime import timedelta

from django.db import transaction
from django.urls import path
from django.utils import timezone
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from access.gate import visible
from monitors.models import Monitor, ScheduledRule
from pipeline.scheduled_monitors import queue_due_rules
from ui.api import validated_input

MAX_MONITORS = 500
# A burst of requests has ended after this pause. A long burst starts to run before it ends.
PAUSE_SECONDS, MAX_PAUSES = 0.05, 5


def queue_rules_after_burst() -> None:
    """A periodic task. Each request wakes it, and it waits for the next, so that they can share scans."""
    for _ in range(MAX_PAUSES):
        now = timezone.now()
        just_now = (now - timedelta(seconds=PAUSE_SECONDS), now)
        if not ScheduledRule.objects.filter(requested_at__range=just_now).exists():
            break
        time.sleep(PAUSE_SECONDS)
    queue_due_rules()


class RunRequestSerializer(serializers.Serializer):
    ids = serializers.ListField(child=serializers.UUIDField(), min_length=1, max_length=MAX_MONITORS)


class RunMonitorsApiView(APIView):
    @extend_schema(operation_id="monitors_run_many", request=RunRequestSerializer, responses={202: None})
    def post(self, request: Request) -> Response:
        """Runs scheduled monitors now, all or none. Those of one table share their scan."""
        ids = set(validated_input(RunRequestSerializer, request)["ids"])
        monitors = visible(request.user, Monitor).in_bulk(ids)
        if unknown := ids - monitors.keys():
            raise serializers.ValidationError({"ids": f"There is no monitor {min(unknown)}."})
        with transaction.atomic():
            for pk in sorted(monitors):
                monitors[pk].kind.request_run(request.user, monitors[pk])
        # The requests are complete, so they need not wait for the scheduler's next round.
        queue_due_rules()
        return Response(status=202)


urlpatterns = [path("api/v1/monitors/run/", RunMonitorsApiView.as_view(), name="api-monitors-run-many")]
