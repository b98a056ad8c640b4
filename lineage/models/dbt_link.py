from django.core.exceptions import ValidationError
from django.db import models
from django.db.models import Q

from access.models import Guarded
from access.scope import Scope
from jobs.models import Integration
from lineage.models.warehouse import Warehouse


class DbtLink(Guarded):
    """Where the dbt runs go that Monte Carlo's CLI imports, since it names only a warehouse."""

    warehouse = models.OneToOneField(Warehouse, on_delete=models.CASCADE, related_name="dbt_link")
    integration = models.ForeignKey(Integration, on_delete=models.CASCADE, related_name="+")

    class Meta:
        verbose_name = "dbt link"

    def __str__(self) -> str:
        return f"{self.warehouse} to {self.integration}"

    def clean(self) -> None:
        if self.integration_id and not self.integration.is_dbt:
            raise ValidationError({"integration": "Choose a dbt integration."})

    @classmethod
    def reach(cls, scope: Scope, action: str) -> Q:
        return Q(
            warehouse__in=Warehouse.objects.filter(Warehouse.reach(scope, action)),
            integration__in=Integration.objects.filter(Integration.reach(scope, action)),
        )
