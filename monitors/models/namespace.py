from django.db import models

from access.models import DomainOwned
from audiences.models import Audience
from jobs.models import Job


class Namespace(DomainOwned):
    """What one set of YAML files owns. Its domain is the one that all its monitors and audiences share."""

    name = models.CharField(max_length=200, unique=True)
    audiences = models.ManyToManyField(Audience, blank=True, related_name="namespaces")
    sla_jobs = models.ManyToManyField(Job, blank=True, editable=False, related_name="+")
    updated_at = models.DateTimeField(auto_now=True)

    roles = {"view": "viewer", **dict.fromkeys(["add", "change", "delete"], "responder")}

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name
