"""Intake for table lineage and query logs."""

from django.http import HttpRequest, HttpResponse
from django.urls import path

from lineage.formats.bi import PushedBi
from lineage.formats.push import PushedLineage
from lineage.formats.querylogs import PushedQueries
from pipeline.inbox import accept_all
from pipeline.intake.endpoint import accepted, intake, parse, pusher_of, read_body
from pipeline.intake.jobs import named_in
from pipeline.lineage import queue
from pipeline.querylogs import entries_of


@intake
def table_lineage(request: HttpRequest) -> HttpResponse:
    pusher = pusher_of(request)
    queue(parse(PushedLineage, read_body(request)).statements(pusher.warehouse))
    return accepted()


@intake
def bi_assets(request: HttpRequest) -> HttpResponse:
    pusher, pushed = pusher_of(request), parse(PushedBi, read_body(request))
    queue(pushed.statements(pusher.warehouse(named_in(pushed))))
    return accepted()


@intake
def query_logs(request: HttpRequest) -> HttpResponse:
    pusher = pusher_of(request)
    pushed = parse(PushedQueries, read_body(request))
    warehouse = pusher.warehouse(named_in(pushed))
    queries = (query.logged() for query in pushed.events)
    accept_all(entries_of(queries, warehouse, pusher.warehouses[warehouse], "push"))
    return accepted()


urlpatterns = [
    path("ingest/v1/bi/metadata", bi_assets),
    path("ingest/v1/lineage", table_lineage),
    path("ingest/v1/querylogs", query_logs),
]
