from jobs.models.integration import Integration, IntegrationType
from jobs.models.job import Job, JobTag, Task
from jobs.models.live_run import LiveRun
from jobs.models.run import Run, Step
from jobs.models.sla import Sla
from jobs.models.source_state import Cue, GuessedAttempts, SourceState

__all__ = [
    "Cue",
    "GuessedAttempts",
    "Integration",
    "IntegrationType",
    "Job",
    "JobTag",
    "LiveRun",
    "Run",
    "Sla",
    "SourceState",
    "Step",
    "Task",
]
