from monitors.models.monitor import Monitor, MonitorAudience, Priority, Triage

__all__ = ["Monitor", "MonitorAudience", "Priority", "Triage"]
