from django.contrib.auth.decorators import login_not_required
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.urls import path
from drf_spectacular.utils import extend_schema
from rest_framework.decorators import api_view
from rest_framework.exceptions import PermissionDenied
from rest_framework.request import Request
from rest_framework.response import Response

from access.gate import may
from pipeline.inbox import OUTAGE
from pipeline.models import Entry
from pipeline.status import backlog


@login_not_required
def healthz(request: HttpRequest) -> HttpResponse:
    try:
        Entry.objects.exists()
    except OUTAGE:
        return JsonResponse({"status": "The database is unavailable."}, status=503)
    return JsonResponse({"status": "ok"})


@extend_schema(responses=dict[str, int])
@api_view()
def status(request: Request) -> Response:
    if not may(request.user, "view", Entry):
        raise PermissionDenied("Only admins see the status.")
    return Response(backlog())


urlpatterns = [path("healthz", healthz), path("api/v1/status/", status)]
