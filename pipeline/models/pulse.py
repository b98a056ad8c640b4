from django.db import models


class Pulse(models.Model):
    """When a worker or a periodic duty last ran, on any machine."""

    name = models.CharField(primary_key=True, max_length=100)
    at = models.DateTimeField()
    # When it last came back from a gap, which is when grace periods start.
    steady_since = models.DateTimeField()

    def __str__(self) -> str:
        return self.name
