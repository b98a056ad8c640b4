"""Intake for the results that `tocsin dbt` reports while dbt runs."""

from django.http import HttpRequest, HttpResponse
from django.urls import path

from jobs.formats.dbt import DbtProgress
from pipeline.inbox import accept
from pipeline.intake.endpoint import accepted, intake, parse, pusher_of, read_body
from pipeline.intake.jobs import named_in
from pipeline.kinds import register

DBT_PROGRESS = register("dbt_progress", DbtProgress)


@intake
def dbt_progress(request: HttpRequest) -> HttpResponse:
    pusher, body = pusher_of(request), read_body(request)
    accept(DBT_PROGRESS, pusher.integration(named_in(parse(DbtProgress, body)), "dbt"), body)
    return accepted()


urlpatterns = [path("ingest/v1/dbt/progress", dbt_progress)]
