"""Intake for OpenLineage, the push API for jobs and runs, and dbt's artifacts."""

from uuid import UUID

from django.http import HttpRequest, HttpResponse
from django.urls import path

from jobs.formats.dbt import DbtArtifacts
from jobs.formats.openlineage import OpenLineageEvent
from jobs.formats.push import Envelope, PushedJobs, PushedRuns
from pipeline.inbox import accept
from pipeline.intake.endpoint import accepted, intake, parse, pusher_of, read_body
from pipeline.kinds import register

MAX_DBT_BYTES = 300 * 2**20

OPENLINEAGE = register("openlineage", OpenLineageEvent)
JOBS = register("jobs", PushedJobs)
RUNS = register("runs", PushedRuns)
DBT_ARTIFACTS = register("dbt_artifacts", DbtArtifacts)


@intake
def openlineage(request: HttpRequest) -> HttpResponse:
    source, body = pusher_of(request).integration(None), read_body(request)
    parse(OpenLineageEvent, body)
    accept(OPENLINEAGE, source, body)
    return accepted()


@intake
def jobs(request: HttpRequest) -> HttpResponse:
    pusher, body = pusher_of(request), read_body(request)
    accept(JOBS, pusher.integration(named_in(parse(PushedJobs, body))), body)
    return accepted()


@intake
def runs(request: HttpRequest) -> HttpResponse:
    pusher, body = pusher_of(request), read_body(request)
    accept(RUNS, pusher.integration(named_in(parse(PushedRuns, body))), body)
    return accepted()


@intake
def dbt_artifacts(request: HttpRequest) -> HttpResponse:
    pusher = pusher_of(request)
    artifacts = parse(DbtArtifacts, read_body(request, MAX_DBT_BYTES))
    accept_dbt(pusher.integration(named_in(artifacts), "dbt"), artifacts)
    return accepted()


def accept_dbt(integration_id: UUID, artifacts: DbtArtifacts, route: str = "push") -> None:
    """Stores only the fields we read, which are a small part of a manifest."""
    accept(DBT_ARTIFACTS, integration_id, artifacts.model_dump_json(exclude_defaults=True).encode(), route)


def named_in(envelope: Envelope) -> UUID | None:
    return envelope.resource.uuid if envelope.resource else None


urlpatterns = [
    path("api/v1/lineage", openlineage),
    path("ingest/v1/etl/metadata", jobs),
    path("ingest/v1/etl/runs", runs),
    path("ingest/v1/dbt/artifacts", dbt_artifacts),
]
