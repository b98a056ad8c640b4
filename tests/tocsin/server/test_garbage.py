import gc
import weakref

from tocsin.server.garbage import BYTES_BETWEEN_COLLECTIONS, GarbageCounter


class Request:
    def __init__(self):
        self.view = self


def test_finished_requests_are_freed_once_their_bodies_add_up():
    gc.disable()
    try:
        counter, request = GarbageCounter(), weakref.ref(Request())
        counter.add(BYTES_BETWEEN_COLLECTIONS - 1)
        assert request() is not None
        counter.add(1)
        assert request() is None
    finally:
        gc.enable()
