from alerts.models.alert import Alert, AlertEvent, AlertMonitor, AlertOrigin, Status
from alerts.models.failure import AlertFailure, Failure, PrunedFailure, Verdict
from alerts.models.owners import DbtGroup, OwnerPreference, UnownedFailure
from alerts.models.silence import Silence
from alerts.models.storm import FoldedAlert, Storm

__all__ = [
    "Alert",
    "AlertEvent",
    "AlertFailure",
    "AlertMonitor",
    "AlertOrigin",
    "DbtGroup",
    "Failure",
    "FoldedAlert",
    "OwnerPreference",
    "PrunedFailure",
    "Silence",
    "Status",
    "Storm",
    "UnownedFailure",
    "Verdict",
]
