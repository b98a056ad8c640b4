"""What every intake view shares: checking the key, reading and parsing the body, and the replies."""

import gzip
import io
import logging
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import wraps
from typing import IO, Any, TypeVar
from uuid import UUID

import pydantic
from django.contrib.auth.decorators import login_not_required
from django.db import connection
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.views.decorators.csrf import csrf_exempt

from access.config_cache import cached_config
from access.gate import permitted
from access.ids import new_id
from access.keys import find_key, presented_credential
from common.db.connections import OUTAGE_ERRORS
from common.validation import describe_errors, errors_with_paths
from jobs.models import Integration, Job
from jobs.sources import TRAITS, Custom, DbtCore
from lineage.models import Warehouse
from pipeline.backlog import current_refusals
from tocsin.shared.text import printable

logger = logging.getLogger(__name__)

P = TypeVar("P", bound=pydantic.BaseModel)
View = Callable[..., HttpResponse]
MAX_BODY_BYTES = 10 * 2**20
MAX_TRIES = 3
_WAYS_TO_NAME = {
    "integration": ("resource.uuid, ?integration=NAME or --integration", "name_an_integration"),
    "warehouse": ("resource.uuid", "name_a_warehouse"),
}
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_ESCAPES = re.compile(rb"(\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w)|\\ud[89a-f]\w\w", re.IGNORECASE)


class Rejected(Exception):
    def __init__(self, status: int, detail: str, headers: dict[str, str] | None = None, **extra: Any) -> None:
        super().__init__(detail)
        self.response = JsonResponse({"detail": detail, **extra}, status=status, headers=headers)


@dataclass(frozen=True)
class Pusher:
    """The integrations and warehouses that a key may push to, as ids with their types."""

    integrations: dict[UUID, str]
    warehouses: dict[UUID, str]
    job: str = ""  # the job's name, which the client commands send to help choose the integration
    refused: frozenset[UUID | None] = frozenset()  # those that have filled the inbox

    def integration(self, named: UUID | None, family: str = "") -> UUID:
        """The named integration or, if none is named, the key's only one. See `Traits.family`."""
        is_ambiguous = self.job and not named and len(self.integrations) > 1
        allowed = self._likely_integrations(family) if is_ambiguous else self.integrations
        return self._unless_refused(_choose(allowed, named, family, "integration"))

    def _likely_integrations(self, family: str) -> dict[UUID, str]:
        """Prefers integrations that have the job already, and then the usual type for the client command."""
        ids = [pk for pk, type in self.integrations.items() if _is_of_family(type, family)]
        is_the_job = Q(name=self.job) if family else Q(source_id=self.job)
        jobs = Job.objects.filter(is_the_job, integration__in=ids)
        ids = list(jobs.values_list("integration", flat=True)) or ids
        usual = DbtCore.name if family else Custom.name
        ids = [pk for pk in ids if self.integrations[pk] == usual] or ids
        return {pk: self.integrations[pk] for pk in ids} or self.integrations

    def warehouse(self, named: UUID | None) -> UUID:
        return self._unless_refused(_choose(self.warehouses, named, "", "warehouse"))

    def lineage_warehouse(self, named: UUID | None) -> UUID:
        """Lineage waits in the inbox under no warehouse, so all of it is refused together."""
        if None in self.refused:
            raise _inbox_full()
        return self.warehouse(named)

    def _unless_refused(self, source: UUID) -> UUID:
        if source in self.refused:
            raise _inbox_full()
        return source


def intake(view: View) -> View:
    """Decorates a POST view that does its own authentication, and so does not need the middleware."""

    @wraps(view)
    def answer(request: HttpRequest, **arguments: Any) -> HttpResponse:
        # Django's health check would cost a query for each event. A lost connection is retried instead.
        connection.health_check_done = True
        try:
            if request.method != "POST":
                raise Rejected(405, "Use POST.", {"Allow": "POST"})
            return _call_with_retries(view, request, arguments)
        except Rejected as rejection:
            return rejection.response

    return login_not_required(csrf_exempt(answer))


def database_unavailable() -> Rejected:
    return Rejected(503, "The database is unavailable. Send this again.", {"Retry-After": "5"})


def too_large(limit: int) -> Rejected:
    return Rejected(413, f"The body is larger than {limit // 2**20} MB.")


def authenticate(request: HttpRequest, *, retries: bool = True) -> Pusher:
    """Checks the key. A sender that `retries` may also be rejected because the inbox is full."""
    query: Any = request.GET if request.META.get("QUERY_STRING") else {}
    name, job = query.get("integration", ""), query.get("job", "")
    pusher = _pusher(presented_credential(request.META)[:200], printable(name)[:200])
    if pusher is None:
        detail = "The key is missing, wrong or revoked, or its user is suspended."
        raise Rejected(401, detail, {"WWW-Authenticate": "Bearer"})
    if retries and any(refusals := current_refusals()):
        # Most keys reach one source, and are refused before their body is parsed.
        reached = {*pusher.integrations, *pusher.warehouses}
        if refusals.everyone or (reached and reached <= refusals.sources):
            raise _inbox_full()
        pusher = replace(pusher, refused=refusals.sources)
    return replace(pusher, job=printable(job)) if job else pusher


def read_body(request: HttpRequest) -> bytes:
    return repair_json(b"".join(body_chunks(request, MAX_BODY_BYTES)))


def body_chunks(request: HttpRequest, limit: int) -> Iterator[bytes]:
    declared = str(request.META.get("CONTENT_LENGTH", ""))
    if declared.isdecimal() and int(declared) > limit:
        raise too_large(limit)
    chunks = _chunks(_rewound_body(request) or request, limit)
    encoding = request.META.get("HTTP_CONTENT_ENCODING", "identity").lower()
    if encoding not in ("identity", "gzip"):
        raise Rejected(415, "Send the body plain or as gzip.")
    return _unzipped(b"".join(chunks), limit) if encoding == "gzip" else chunks


def repair_json(body: bytes) -> bytes:
    """Removes a byte order mark, and replaces unpaired surrogates, which a truncated error may contain."""
    body = body.removeprefix(b"\xef\xbb\xbf")
    return _ESCAPES.sub(lambda found: found[1] or rb"\ufffd", body) if _SURROGATE.search(body) else body


def parse(shape: type[P], body: bytes) -> P:
    try:
        return shape.model_validate_json(body)
    except pydantic.ValidationError as error:
        found = [{"field": field, "message": message} for field, message in errors_with_paths(error)]
        raise Rejected(400, describe_errors(error)[0], errors=found) from None


def accepted(warnings: Sequence[str] = ()) -> HttpResponse:
    if warnings:
        return JsonResponse({"invocation_id": new_id(), "warnings": warnings}, status=202)
    return HttpResponse(f'{{"invocation_id": "{new_id()}"}}', status=202, content_type="application/json")


def _inbox_full() -> Rejected:
    # OpenLineage's client retries after 503, but not after 429.
    return Rejected(503, "Tocsin is behind on its inbox. Send this again.", {"Retry-After": "10"})


def _call_with_retries(view: View, request: HttpRequest, arguments: dict[str, Any]) -> HttpResponse:
    """Retries if the database connection was lost. That is safe: a repeated event changes nothing."""
    for _ in range(MAX_TRIES):
        try:
            return view(request, **arguments)
        except (*OUTAGE_ERRORS, OSError) as error:
            if connection.in_atomic_block:
                break
            # After a timeout, or on SQLite, another try would only wait as long again.
            may_help = connection.vendor == "postgresql" and connection.connection is not None
            connection.close()
            if not (may_help and _rewound_body(request)):
                logger.warning("An event could not be stored: %s", error)
                break
    raise database_unavailable()


@cached_config
def _pusher(credential: str, name: str) -> Pusher | None:
    if (key := find_key(credential)) is None:
        return None

    def pushable(rows: QuerySet) -> dict[UUID, str]:
        rows = permitted(key.user, "change", rows) if key.user else rows.filter(key=key)
        return dict(rows.values_list("pk", "type"))

    integrations = pushable(Integration.objects.filter(name=name) if name else Integration.objects.all())
    if name and not integrations:
        raise Rejected(400, f"This key reaches no integration named {name!r}.", code="name_an_integration")
    return Pusher(integrations, pushable(Warehouse.objects.all()))


def _choose(allowed: dict[UUID, str], named: UUID | None, family: str, noun: str) -> UUID:
    if not allowed or (named and named not in allowed):
        raise Rejected(403, f"This key may not push to that {noun}.")
    matching = [pk for pk in ([named] if named else allowed) if _is_of_family(allowed[pk], family)]
    if not matching:
        raise Rejected(403, f"This needs the key of a {family} {noun}.")
    if len(matching) > 1:
        how, code = _WAYS_TO_NAME[noun]
        detail = f"This key reaches several {noun}s. Use the {noun}'s own key, or name one with {how}."
        raise Rejected(400, detail, code=code)
    return matching[0]


def _is_of_family(type: str, family: str) -> bool:
    return not family or TRAITS[type].family == family


def _rewound_body(request: HttpRequest) -> Any:
    """The body's file, at its start. Tocsin's web server has the whole body; another server may give None."""
    stream = request.META["wsgi.input"]
    if not (isinstance(stream, io.IOBase) and stream.seekable()):
        return None
    stream.seek(0)
    return stream


def _unzipped(body: bytes, limit: int) -> Iterator[bytes]:
    try:
        yield from _chunks(gzip.GzipFile(fileobj=io.BytesIO(body)), limit)
    except (OSError, EOFError, zlib.error):
        raise Rejected(400, "The body is marked as gzip, but is not valid gzip.") from None


def _chunks(stream: IO[bytes] | gzip.GzipFile | HttpRequest, limit: int) -> Iterator[bytes]:
    size = 0
    while chunk := stream.read(2**18):
        if (size := size + len(chunk)) > limit:
            raise too_large(limit)
        yield chunk
