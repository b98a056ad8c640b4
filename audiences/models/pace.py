from datetime import datetime, timedelta

from django.db import models


class Pace(models.Model):
    """When something last happened, for deciding that it happens too often. Its name gives the id."""

    id = models.UUIDField(primary_key=True)
    moments = models.JSONField(default=list)

    def within(self, period: timedelta, now: datetime) -> int:
        return sum(moment > (now - period).timestamp() for moment in self.moments)

    def note(self, now: datetime, keep: int) -> None:
        self.moments = [*self.moments, now.timestamp()][-keep:]
