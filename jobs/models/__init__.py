from jobs.models.integration import Integration, IntegrationType
from jobs.models.job import Job, JobTag, Task
from jobs.models.run import Run, Step
from jobs.models.source_state import Cue, GuessedAttempts, SourceState
from jobs.models.live_run import LiveRun
from jobs.models.sla import Sla

__all__ = ["LiveRun", "Sla", "Cue", "GuessedAttempts", "SourceState", "Integration", "IntegrationType", "Job", "JobTag", "Run", "Step", "Task"]
