from django.db import models
from django.db.models import Exists, OuterRef, Q

from access.models import Domain, Guarded
from access.scope import Scope
from lineage.models.warehouse import Warehouse


class Table(Guarded):
    warehouse = models.ForeignKey(
        Warehouse, null=True, blank=True, on_delete=models.CASCADE, related_name="tables"
    )
    database = models.CharField(max_length=500, blank=True)
    schema = models.CharField(max_length=500, blank=True)
    name = models.CharField(max_length=500)
    domains = models.ManyToManyField(Domain, blank=True, related_name="picked_tables")

    def __str__(self) -> str:
        return self.full_name

    def get_absolute_url(self) -> str:
        return f"/tables/{self.pk}/"

    @property
    def full_name(self) -> str:
        return f"{self.database}:{self.schema}.{self.name}"

    @classmethod
    def reach(cls, scope: Scope, action: str) -> Q:
        whole = Warehouse.domains.through.objects.filter(domain__in=scope.domain_ids).values("warehouse")
        picked = cls.domains.through.objects.filter(domain__in=scope.domain_ids).values("table")
        reached = Q(warehouse__in=whole) | Q(pk__in=picked) | Q(pk__in=scope.granted("lineage.view_table"))
        for database in scope.databases:
            reached |= Q(database__iexact=database)
        for database, _, schema in (name.partition(":") for name in scope.schemas):
            reached |= Q(database__iexact=database, schema__iexact=schema)
        return reached

    @classmethod
    def reached_by(cls, scope: Scope, path: str = "table") -> Q:
        """For rows that follow their table."""
        return Q(Exists(cls.objects.filter(cls.reach(scope, "view"), pk=OuterRef(path))))
