from django.db import models
from django.db.models import Q

from access.encryption import EncryptedJSONField
from access.models import Domain, Guarded, Key
from access.scope import Scope


class Warehouse(Guarded):
    name = models.CharField(max_length=200, unique=True)
    type = models.CharField(max_length=40)
    key = models.OneToOneField(Key, null=True, blank=True, editable=False, on_delete=models.SET_NULL)
    domains = models.ManyToManyField(Domain, blank=True, related_name="warehouses")
    settings = EncryptedJSONField(default=dict)

    is_set_up = True

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name

    @classmethod
    def reach(cls, scope: Scope, action: str) -> Q:
        return Q(pk__in=cls.domains.through.objects.filter(domain__in=scope.domain_ids).values("warehouse"))
