"""Intake for the results of other data quality frameworks."""

from django.http import HttpRequest, HttpResponse
from django.urls import path

from jobs.formats.checks import PostedChecks
from pipeline.inbox import accept
from pipeline.intake.endpoint import accepted, intake, parse, pusher_of, read_body
from pipeline.intake.jobs import named_in
from pipeline.kinds import register

CHECKS = register("checks", PostedChecks)


@intake
def checks(request: HttpRequest) -> HttpResponse:
    pusher, body = pusher_of(request), read_body(request)
    accept(CHECKS, pusher.integration(named_in(parse(PostedChecks, body))), body)
    return accepted()


urlpatterns = [path("ingest/v1/checks", checks)]
