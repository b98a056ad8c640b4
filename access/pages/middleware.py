from collections.abc import Callable
from urllib.parse import urlencode, urlsplit
from zoneinfo import ZoneInfo

from django.conf import settings
from django.http import HttpRequest, HttpResponse
from django.utils import timezone
from django_htmx.http import HttpResponseClientRedirect

Handler = Callable[[HttpRequest], HttpResponse]


def readers_time_zone(get_response: Handler) -> Handler:
    """Pages use the zone in the reader's profile, else their browser's. The API stays in UTC."""

    def middleware(request: HttpRequest) -> HttpResponse:
        if request.path.startswith("/api/"):
            return get_response(request)
        name = getattr(request.user, "time_zone", "") or request.COOKIES.get("time_zone", "UTC")
        try:
            zone = ZoneInfo(name)
        except (KeyError, ValueError, OSError):
            zone = ZoneInfo("UTC")
        with timezone.override(zone):
            return get_response(request)

    return middleware


def whole_page_sign_in(get_response: Handler) -> Handler:
    """When a session ends, htmx would otherwise put the sign-in form inside the part it was updating."""

    def middleware(request: HttpRequest) -> HttpResponse:
        response = get_response(request)
        if "HX-Request" in request.headers and response.get("Location", "").startswith(settings.LOGIN_URL):
            page = urlsplit(request.headers.get("HX-Current-URL", "/")).path
            return HttpResponseClientRedirect(f"{settings.LOGIN_URL}?{urlencode({'next': page})}")
        return response

    return middleware
