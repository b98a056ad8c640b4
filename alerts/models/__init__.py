from alerts.models.storm import FoldedAlert, Storm
from alerts.models.alert import Alert, AlertEvent, AlertMonitor, AlertOrigin, Status
from alerts.models.failure import AlertFailure, Failure, PrunedFailure, Verdict
from alerts.models.silence import Silence
from alerts.models.owners import DbtGroup, OwnerPreference, UnownedFailure

__all__ = ["DbtGroup", "OwnerPreference", "UnownedFailure", 'Alert', 'AlertEvent', 'AlertFailure', 'AlertMonitor', 'AlertOrigin', 'Failure', 'FoldedAlert', 'PrunedFailure', 'Silence', 'Status', 'Storm', 'Verdict']
