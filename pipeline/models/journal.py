from django.db import models


class JournalPage(models.Model):
    """What one batch brought one integration, as far as any monitor could care. Backtests replay it."""

    integration_id = models.UUIDField()
    at = models.DateTimeField()
    is_history = models.BooleanField(default=False)
    beats = models.TextField()

    class Meta:
        indexes = [models.Index(fields=["integration_id", "at", "id"]), models.Index(fields=["at"])]
