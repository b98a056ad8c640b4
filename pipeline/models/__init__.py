from pipeline.models.entry import Entry, Lane
from pipeline.models.handoff import Handoff
from pipeline.models.journal import JournalPage
from pipeline.models.pulse import Pulse

__all__ = ["Entry", "Handoff", "JournalPage", "Lane", "Pulse"]
