from lineage.models.check import Check
from lineage.models.dbt_link import DbtLink
from lineage.models.graph import Edge, Node, Receipt
from lineage.models.measurement import Measurement
from lineage.models.querylog import QueryLog, QueryTally
from lineage.models.table import Table
from lineage.models.warehouse import Warehouse

__all__ = [
    "Check",
    "DbtLink",
    "Edge",
    "Measurement",
    "Node",
    "QueryLog",
    "QueryTally",
    "Receipt",
    "Table",
    "Warehouse",
]
