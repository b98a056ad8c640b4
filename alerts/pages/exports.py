"""The lists of alerts and failures as CSV, with the filters of their pages and of their API routes."""

from typing import Any

from django.http import HttpRequest, StreamingHttpResponse
from django.urls import path
from drf_spectacular.utils import extend_schema
from rest_framework.request import Request

from alerts.api.alerts import AlertViewSet
from alerts.api.failures import FailureViewSet
from alerts.export import alerts_csv, failures_csv
from alerts.pages.alerts import AlertList
from alerts.pages.failures import FailureList

as_csv = extend_schema(responses={(200, "text/csv"): str})


class AlertsCsv(AlertList):
    def get(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        return alerts_csv(request.user, self.filtered())


class FailuresCsv(FailureList):
    def get(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        return failures_csv(self.filtered())


class AlertExport(AlertViewSet):
    @as_csv
    def export(self, request: Request) -> StreamingHttpResponse:
        return alerts_csv(request.user, self.filter_queryset(self.get_queryset()))


class FailureExport(FailureViewSet):
    @as_csv
    def export(self, request: Request) -> StreamingHttpResponse:
        return failures_csv(self.filter_queryset(self.get_queryset()))


urlpatterns = [
    path("alerts/export.csv", AlertsCsv.as_view(), name="alerts-csv"),
    path("failures/export.csv", FailuresCsv.as_view(), name="failures-csv"),
    path("api/v1/alerts/export/", AlertExport.as_view({"get": "export"}), name="api-alerts-export"),
    path("api/v1/failures/export/", FailureExport.as_view({"get": "export"}), name="api-failures-export"),
]
