"""Keeps Python from allocating and freeing memory at every call that crosses a certain depth."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def with_large_stack(function: Callable[..., T], *arguments: Any) -> T:
    """Calls the function. Use it around a loop that runs deep code, such as Django's query builder.

    CPython keeps frames in chunks of 16 KB, and returns a chunk to the system as soon as it is empty. A frame
    of just over 512 KB gets a chunk of 1 MB, and the calls below it use the rest.
    """
    return function(*arguments)


with_large_stack.__code__ = with_large_stack.__code__.replace(co_stacksize=2**16)
