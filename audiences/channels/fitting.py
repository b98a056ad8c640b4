"""Shortens a message until a channel can carry it. What is cut leaves a note that says so."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from access.text import one_line, shorten
from audiences.message import Item, Message

T = TypeVar("T")
MAX_FACTS, MAX_NOTES, MAX_IMPACT, MAX_LINKS = 10, 5, 20, 5


def fitted(
    message: Message, shape: Callable[[Message], T], fits: Callable[[T], bool], *, items: int, text: int
) -> T:
    """The fullest shape that fits, from at most so many items and characters in each text."""
    items = min(items, len(message.items))
    while not fits(shaped := shape(abridged(message, items, text))) and (items or text > 40):
        # Errors give way first, down to a few lines each, so that more failures are at least named.
        if text > 300 or not items:
            text //= 2
        else:
            items = items * 3 // 4
    return shaped


def abridged(message: Message, items: int, text: int) -> Message:
    line = min(2 * text, 300)
    return message.model_copy(
        update={
            "title": one_line(message.title, line),
            "summary": shorten(message.summary, 2 * text),
            "facts": {
                one_line(name, 60): one_line(value, line)
                for name, value in list(message.facts.items())[:MAX_FACTS]
            },
            "items": [
                Item(
                    title=one_line(item.title, line),
                    detail=one_line(item.detail, line),
                    error=shorten(item.error, text),
                    url=item.url,
                )
                for item in message.items[:items]
            ],
            "omitted": message.omitted + len(message.items[items:]),
            "notes": [shorten(note, 2 * text) for note in _first(message.notes, MAX_NOTES)],
            "impact": [one_line(entry, line) for entry in _first(message.impact, MAX_IMPACT)],
            "links": message.links[:MAX_LINKS],
        }
    )


def _first(texts: Sequence[str], count: int) -> list[str]:
    more = len(texts) - count
    return [*texts[:count], *([f"{more:,} more not shown."] if more > 0 else [])]
