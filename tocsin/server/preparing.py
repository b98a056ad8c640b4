import os
import secrets

import click
from django.contrib.auth.models import Group
from django.core.management import call_command
from django.db import OperationalError, connection, transaction
from django.db.migrations.executor import MigrationExecutor

from access.locks import one_at_a_time
from access.models import User


def prepare() -> None:
    """Migrates, and on the first start creates the user `admin`."""
    try:
        connection.ensure_connection()
    except OperationalError as error:
        raise click.ClickException(f"The database cannot be opened: {error}") from None
    with one_at_a_time("migrate"):
        executor = MigrationExecutor(connection)
        is_new = executor.migration_plan(executor.loader.graph.leaf_nodes()) or not User.objects.exists()
        if is_new:
            call_command("migrate", verbosity=0, skip_checks=True)
        if not User.objects.exists():
            _create_admin()


@transaction.atomic
def _create_admin() -> None:
    given = os.environ.get("TOCSIN_ADMIN_PASSWORD")
    password = given or secrets.token_urlsafe(12)
    admin = User.objects.create_superuser("admin", password=password, all_domains=True)
    admin.groups.add(Group.objects.get(name="admin"))
    if not given:
        click.echo(f"Sign in as admin with the password {password}\nIt is not shown again.", err=True)
