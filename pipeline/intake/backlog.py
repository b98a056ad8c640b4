import time

from django.conf import settings

from pipeline.models import Entry, Lane

_last_look = (0.0, False)


def is_backlogged() -> bool:
    """Whether the inbox holds more than TOCSIN_MAX_BACKLOG entries. Looked up once a second."""
    global _last_look
    if time.monotonic() - _last_look[0] > 1:
        waiting = Entry.objects.filter(lane__in=[Lane.FAST, Lane.SLOW]).values("pk")
        _last_look = (time.monotonic(), waiting[settings.TOCSIN_MAX_BACKLOG :].exists())
    return _last_look[1]
