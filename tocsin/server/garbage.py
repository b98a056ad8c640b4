"""Frees the bodies and replies of finished requests.

Django and DRF leave them in reference cycles. Python's collector counts objects and not bytes, so hundreds
of large bodies could pile up before it ran.
"""

import gc

BYTES_BETWEEN_COLLECTIONS = 32 * 2**20


class GarbageCounter:
    """Threads share it without a lock, because a lost count only delays a collection."""

    def __init__(self) -> None:
        self._bytes = 0

    def add(self, size: int) -> None:
        self._bytes += size
        if self._bytes >= BYTES_BETWEEN_COLLECTIONS:
            self._bytes = 0
            gc.collect()
