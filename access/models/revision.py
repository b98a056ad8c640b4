from django.db import models


class Revision(models.Model):
    """One row, whose token changes with any edit to the set-up. See `access.revision`."""

    token = models.CharField(max_length=32)
