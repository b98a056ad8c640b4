"""Intake for table lineage and query logs."""

from django.http import HttpRequest, HttpResponse
from django.urls import path

from lineage.formats.push import PushedBi, PushedLineage, PushedQueries
from pipeline.inbox import accept_all
from pipeline.intake.endpoint import accepted, authenticate, intake, parse, read_body
from pipeline.intake.jobs import resource_id_of
from pipeline.lineage import queue_edge_sets
from pipeline.querylogs import query_entries


@intake
def table_lineage(request: HttpRequest) -> HttpResponse:
    pusher = authenticate(request)
    queue_edge_sets(parse(PushedLineage, read_body(request)).edge_sets(pusher.lineage_warehouse))
    return accepted()


@intake
def bi_assets(request: HttpRequest) -> HttpResponse:
    pusher, pushed = authenticate(request), parse(PushedBi, read_body(request))
    queue_edge_sets(pushed.edge_sets(pusher.lineage_warehouse(resource_id_of(pushed))))
    return accepted()


@intake
def query_logs(request: HttpRequest) -> HttpResponse:
    pusher, pushed = authenticate(request), parse(PushedQueries, read_body(request))
    warehouse = pusher.warehouse(resource_id_of(pushed))
    queries = (query.to_logged_query() for query in pushed.events)
    accept_all(query_entries(queries, warehouse, pusher.warehouses[warehouse], "push"))
    return accepted()


urlpatterns = [
    path("ingest/v1/bi/metadata", bi_assets),
    path("ingest/v1/lineage", table_lineage),
    path("ingest/v1/querylogs", query_logs),
]
