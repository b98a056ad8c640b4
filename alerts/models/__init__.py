from alerts.models.alert import Alert, AlertEvent, AlertMonitor, AlertOrigin, Status
from alerts.models.failure import AlertFailure, Failure, PrunedFailure, Verdict
from alerts.models.silence import Silence

__all__ = [
    "Alert",
    "AlertEvent",
    "AlertFailure",
    "AlertMonitor",
    "AlertOrigin",
    "Failure",
    "PrunedFailure",
    "Silence",
    "Status",
    "Verdict",
]
