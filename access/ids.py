from hashlib import blake2b
from uuid import UUID

from uuid_utils.compat import uuid7


def new_id() -> UUID:
    """An id that sorts by time, so new rows sit together in an index."""
    return uuid7()


def derived_id(*parts: object) -> UUID:
    """The same id for the same parts, which makes the primary key the guard against duplicates."""
    name = "\0".join(map(str, parts)).encode(errors="replace")
    return UUID(bytes=blake2b(name, digest_size=16).digest(), version=5)
