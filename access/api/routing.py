from typing import Any

from django.urls import URLResolver, include, path
from rest_framework.routers import SimpleRouter


def api_routes(viewsets: dict[str, Any]) -> list[URLResolver]:
    """Routes under `/api/v1/`, named `api-PREFIX-list`, `api-PREFIX-detail` and so on."""
    router = SimpleRouter(use_regex_path=False)
    for prefix, viewset in viewsets.items():
        router.register(prefix, viewset, basename=f"api-{prefix}")
    return [path("api/v1/", include(router.urls))]
