"""Keyset pagination for pages. It needs no COUNT and no OFFSET, so the last page is as fast as the first."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from django.core import signing
from django.db.models import Q, QuerySet
from django.http import HttpRequest

from common.chunks import CHUNK_SIZE

PAGE_SIZE = 50
FIRST_STREAMED = 1000


@dataclass
class Page:
    rows: list[Any]
    previous_url: str = ""
    next_url: str = ""

    def __iter__(self) -> Iterator[Any]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)


def paginate(
    request: HttpRequest,
    queryset: QuerySet,
    ordering: Sequence[str],
    size: int = PAGE_SIZE,
    parameter: str = "cursor",
) -> Page:
    """The fields or annotations in `ordering` must never be null, and the last one must be unique."""
    signer = signing.Signer(salt=f"{queryset.model._meta.label} {ordering}")
    try:
        backwards, position = signer.unsign_object(request.GET.get(parameter, ""))
    except signing.BadSignature:
        backwards, position = False, None
    order = [_reversed(name) for name in ordering] if backwards else ordering
    if position:
        queryset = queryset.filter(_after(order, position))
    rows = list(queryset.order_by(*order)[: size + 1])
    has_more, rows = len(rows) > size, rows[:size]

    def url_from(row: Any, goes_backwards: bool) -> str:
        query = request.GET.copy()
        query[parameter] = signer.sign_object([goes_backwards, _position(row, ordering)])
        return f"{request.path}?{query.urlencode()}"

    if not rows:
        return Page(rows, previous_url=request.path if position else "")
    same_direction = url_from(rows[-1], backwards) if has_more else ""
    other_direction = url_from(rows[0], not backwards) if position else ""
    if backwards:
        return Page(rows[::-1], previous_url=same_direction, next_url=other_direction)
    return Page(rows, previous_url=other_direction, next_url=same_direction)


def stream_in_order(queryset: QuerySet, ordering: Sequence[str]) -> Iterator[Any]:
    """Every row, for an export. `ordering` is as for `paginate`.

    PostgreSQL computes all of a query's rows before it returns the first. Each query here asks for more
    rows than the last, so a download starts at once, and still takes only a few queries.
    """
    rest = queryset = queryset.order_by(*ordering)
    size = FIRST_STREAMED
    while True:
        count = 0
        for row in rest[:size].iterator(CHUNK_SIZE):
            count += 1
            yield row
        if count < size:
            return
        rest, size = queryset.filter(_after(ordering, _position(row, ordering))), 8 * size


def _position(row: Any, ordering: Sequence[str]) -> list[str]:
    return [str(attrgetter(name.lstrip("-").replace("__", "."))(row)) for name in ordering]


def _reversed(name: str) -> str:
    return name[1:] if name.startswith("-") else f"-{name}"


def _after(order: Sequence[str], position: Sequence[str]) -> Q:
    name, lookup = order[0].lstrip("-"), "lt" if order[0].startswith("-") else "gt"
    strictly_after = Q(**{f"{name}__{lookup}": position[0]})
    if len(order) == 1:
        return strictly_after
    # The `>=` or `<=` is outside the OR, so that the database can start an index scan from it.
    return Q(**{f"{name}__{lookup}e": position[0]}) & (strictly_after | _after(order[1:], position[1:]))
