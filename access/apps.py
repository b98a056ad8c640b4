from django.apps import AppConfig
from django.db.models.signals import post_migrate


class AccessConfig(AppConfig):
    name = "access"

    def ready(self) -> None:
        from access import revision, roles

        post_migrate.connect(roles.install_roles, sender=self)
        revision.follow_edits()
