"""Prepares and checks the database before the server starts."""

import os
import secrets
from contextlib import suppress

import click
from django.contrib.auth.models import Group
from django.core.exceptions import ImproperlyConfigured
from django.core.management import call_command
from django.db import DatabaseError, OperationalError, connection, transaction
from django.db.migrations.executor import MigrationExecutor

from access.encryption import encrypted_fields
from access.models import User
from common.db.connections import keeps_sessions
from common.db.locks import session_lock


def prepare() -> None:
    """Migrates, and on the first start creates the user `admin`."""
    try:
        connection.ensure_connection()
    except OperationalError as error:
        raise click.ClickException(f"The database cannot be opened: {error}") from None
    require_sessions()
    with session_lock("migrate"):
        executor = MigrationExecutor(connection)
        if executor.migration_plan(executor.loader.graph.leaf_nodes()) or not User.objects.exists():
            call_command("migrate", verbosity=0, skip_checks=True)
        if not User.objects.exists():
            _create_admin()
    require_right_keys()


def require_sessions() -> None:
    """A pooler that does not keep sessions would pass one process's locks to another, with the connection."""
    with suppress(DatabaseError):
        if not keeps_sessions():
            raise click.ClickException(
                "DATABASE_URL leads to a pooler in transaction or statement mode. Tocsin holds locks "
                "across transactions, so it needs session mode: set pool_mode = session for this "
                "database in PgBouncer, or connect to PostgreSQL directly."
            )


def require_right_keys() -> None:
    """With the wrong keys, every message would fail to send, and a backup could never be decrypted."""
    # The keys cannot be tested while the database is down, or before it is migrated.
    with suppress(DatabaseError):
        try:
            for model, names in encrypted_fields():
                model._base_manager.order_by("pk").values_list(*names).first()
        except ImproperlyConfigured as error:
            raise click.ClickException(str(error)) from None


@transaction.atomic
def _create_admin() -> None:
    given = os.environ.get("TOCSIN_ADMIN_PASSWORD")
    password = given or secrets.token_urlsafe(12)
    address = os.environ.get("TOCSIN_ADMIN_EMAIL", "")
    admin = User.objects.create_superuser("admin", address, password, all_domains=True)
    admin.groups.add(Group.objects.get(name="admin"))
    if not given:
        click.echo(f"Sign in as admin with the password {password}\nIt is not shown again.", err=True)
