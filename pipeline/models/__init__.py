from pipeline.models.entry import Entry, Lane
from pipeline.models.pulse import Pulse

__all__ = ["Entry", "Lane", "Pulse"]
