import fcntl
import os
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from threading import Thread

from django.conf import settings


@contextmanager
def file_lock(name: str, *, timeout: float | None = None) -> Iterator[None]:
    """A lock for this machine only. Raises `BlockingIOError` if it is still held after `timeout` seconds."""
    file = os.open(f"{settings.TOCSIN_HOME}/{name}.lock", os.O_CREAT | os.O_RDWR, 0o600)
    try:
        try:
            fcntl.flock(file, fcntl.LOCK_EX if timeout is None else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if not (timeout and _lock_within(file, timeout)):
                raise
        yield
    finally:
        os.close(file)


def _lock_within(file: int, seconds: float) -> bool:
    """`flock` has no timeout, and trying again and again would lose the place in its queue."""
    granted = Future[None]()

    def wait(same_file: int) -> None:
        fcntl.flock(same_file, fcntl.LOCK_EX)
        if not granted.set_running_or_notify_cancel():
            fcntl.flock(same_file, fcntl.LOCK_UN)  # A process that was forked meanwhile has the file too.
        os.close(same_file)

    waiter = Thread(target=wait, args=[os.dup(file)], daemon=True)
    waiter.start()
    waiter.join(seconds)
    return not granted.cancel()
