from monitors.models.monitor import Monitor, MonitorAudience, Priority, Triage
from monitors.models.namespace import Namespace
from monitors.models.volume import VolumeResult, VolumeRule

__all__ = ["Monitor", "MonitorAudience", "Namespace", "Priority", "Triage", "VolumeResult", "VolumeRule"]
