from collections.abc import Callable
from importlib import import_module

from django.http import HttpRequest, HttpResponse

from pipeline.intake import MODULES

View = Callable[[HttpRequest], HttpResponse]


def intake_shortcut(get_response: View) -> View:
    """Sends intake straight to its view. It has no use for sessions, CSRF or pages, and is the hot path."""
    routes = [route for module in MODULES for route in import_module(module).urlpatterns]
    views = {f"/{route.pattern}": route.callback for route in routes if not route.pattern.converters}

    def dispatch(request: HttpRequest) -> HttpResponse:
        return views.get(request.path_info, get_response)(request)

    return dispatch
