"""Works the entries that may take a while, such as manifests and query logs, away from the drain."""

from access.locks import one_at_a_time
from pipeline import inbox
from pipeline.kinds import KINDS
from pipeline.models import Entry, Lane


def work_once() -> bool:
    if not Entry.objects.filter(lane=Lane.SLOW).exists():
        return False
    with one_at_a_time("slow_lane"):
        for entry in inbox.take(Lane.SLOW, 1):
            with inbox.attempt([entry]):
                kind = KINDS[entry.kind]
                assert kind.work
                kind.work(entry, kind.payload.model_validate_json(bytes(entry.body)))
                entry.delete()
    return True
