from lineage.models.table import Table
from lineage.models.warehouse import Warehouse

__all__ = ["Table", "Warehouse"]
