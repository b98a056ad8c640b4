import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager

from django.conf import settings


@contextmanager
def file_lock(name: str, *, wait: bool = True) -> Iterator[None]:
    """A lock for this machine only. Without `wait`, raises `BlockingIOError` if the lock is held."""
    file = os.open(f"{settings.TOCSIN_HOME}/{name}.lock", os.O_CREAT | os.O_RDWR, 0o600)
    try:
        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(file)
