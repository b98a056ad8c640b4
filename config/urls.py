from importlib import import_module

from django.contrib import admin
from django.urls import path
from drf_spectacular.views import SpectacularAPIView, SpectacularSwaggerSplitView

from pipeline.intake import MODULES as INTAKE

# Each of these modules has its own `urlpatterns`.
MODULES = [
    *INTAKE,
    "accounts.api", "accounts.pages", "accounts.site_settings", "accounts.sso",
    "jobs.api", "jobs.pages.integrations", "jobs.pages.jobs",
    "lineage.api", "lineage.pages",
    "audiences.api", "audiences.pages.audiences", "audiences.pages.subscriptions",
    "monitors.api.monitors", "monitors.api.namespaces", "monitors.api.series_preview",
    "monitors.api.slas", "monitors.pages",
    "monitors.scheduled.form",
    "monitors.scheduled.sql_views",
    "alerts.api.alerts", "alerts.api.changes", "alerts.api.owners", "alerts.api.silences",
    "alerts.pages.alerts", "alerts.pages.changes", "alerts.pages.owners", "alerts.pages.silences",
    "alerts.api.reruns", "alerts.pages.reruns", "alerts.pages.slack",
    "pipeline.backtest.views",
    "pipeline.profiles", "pipeline.run_requests", "pipeline.trials.views",
    "overview.domains", "overview.graphql.views", "overview.health", "overview.home", "overview.insights",
    "overview.jobs", "overview.lineage", "overview.setup_guide", "overview.tables", "overview.watch_all",
]  # fmt: skip

handler404 = "ui.api.not_found"
urlpatterns = [
    # One flat list is searched faster than an `include` for each module.
    *(route for module in MODULES for route in import_module(module).urlpatterns),
    path("admin/", admin.site.urls),
    path("api/v1/schema/", SpectacularAPIView.as_view(), name="api-schema"),
    path(
        "api/v1/docs/",
        SpectacularSwaggerSplitView.as_view(url_name="api-schema", template_name="ui/api_docs.html"),
        name="api-docs",
    ),
]
