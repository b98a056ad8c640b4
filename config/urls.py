from django.contrib import admin
from django.urls import include, path
from drf_spectacular.views import SpectacularAPIView, SpectacularSwaggerSplitView

from pipeline.intake import MODULES as INTAKE

# Each lists its own routes as `urlpatterns`.
MODULES = [
    *INTAKE,
    "access.api.grants",
    "access.api.keys",
    "access.api.profile",
    "access.api.users",
    "access.pages.profile",
    "access.sign_in.urls",
    "alerts.api.alerts",
    "alerts.api.failures",
    "alerts.api.silences",
    "alerts.pages.alerts",
    "alerts.pages.failures",
    "alerts.pages.responding",
    "alerts.pages.silences",
    "alerts.pages.lineage",
    "alerts.api.owners",
    "alerts.api.silences",
    "alerts.pages.owners",
    "alerts.storms.pages",
    "audiences.api.audiences",
    "audiences.api.subscriptions",
    "audiences.pages.audiences",
    "audiences.pages.recipients",
    "audiences.pages.subscriptions",
    "jobs.api.integrations",
    "jobs.api.jobs",
    "jobs.pages.job",
    "jobs.api.slas",
    "jobs.pages.slas",
    "jobs.pages.integrations",
    "lineage.api.checks",
    "lineage.api.domains",
    "lineage.api.querylogs",
    "lineage.pages.queries",
    "lineage.api.warehouses",
    "monitors.api.jobs",
    "monitors.api.monitors",
    "monitors.api.namespaces",
    "monitors.pages.detail",
    "monitors.pages.editing",
    "monitors.pages.listing",
    "monitors.pages.picker",
    "monitors.pages.job_list",
    "pipeline.health",
    "pipeline.metrics",
    "pipeline.pages.home",
]

urlpatterns = [
    *(path("", include(module)) for module in MODULES),
    path("admin/", admin.site.urls),
    path("api/v1/schema/", SpectacularAPIView.as_view(), name="api-schema"),
    path("api/v1/docs/", SpectacularSwaggerSplitView.as_view(url_name="api-schema"), name="api-docs"),
]
