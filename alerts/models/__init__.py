from alerts.models.storm import FoldedAlert, Storm
from alerts.models.alert import Alert, AlertEvent, AlertMonitor, AlertOrigin, Status
from alerts.models.failure import AlertFailure, Failure, PrunedFailure, Verdict
from alerts.models.silence import Silence

__all__ = ['Alert', 'AlertEvent', 'AlertFailure', 'AlertMonitor', 'AlertOrigin', 'Failure', 'FoldedAlert', 'PrunedFailure', 'Silence', 'Status', 'Storm', 'Verdict']
