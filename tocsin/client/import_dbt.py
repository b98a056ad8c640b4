from tocsin.client.dbt.commands import import_dbt

__all__ = ["import_dbt"]
