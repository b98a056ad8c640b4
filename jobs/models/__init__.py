from jobs.models.integration import Integration, IntegrationType
from jobs.models.job import Job, JobTag, Task
from jobs.models.run import Run, Step

__all__ = ["Integration", "IntegrationType", "Job", "JobTag", "Run", "Step", "Task"]
