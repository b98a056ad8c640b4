from django.apps import AppConfig
from django.db.models.signals import post_migrate


class AudiencesConfig(AppConfig):
    name = "audiences"

    def ready(self) -> None:
        from audiences.reports.built_in import install_reports

        post_migrate.connect(install_reports, sender=self)
