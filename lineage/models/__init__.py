from lineage.models.graph import Edge, Node
from lineage.models.table import Table
from lineage.models.warehouse import Warehouse

__all__ = ["Edge", "Node", "Table", "Warehouse"]
