"""The commands that run on the server's own data. Each loads Django when it runs."""

import gc
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import click


def load_django() -> None:
    import django
    from django.core.exceptions import ImproperlyConfigured

    os.environ["DJANGO_SETTINGS_MODULE"] = "config.settings"
    try:
        django.setup()
    except ImproperlyConfigured as error:
        raise click.ClickException(str(error)) from None
    gc.freeze()  # The loaded code lives as long as the process, so the collector need not search it.


def address_options(command: Callable[..., Any]) -> Callable[..., Any]:
    host = click.option("--host", default="127.0.0.1", show_default=True)
    port = click.option("--port", default=8000, type=click.IntRange(1, 65535), show_default=True)
    return host(port(command))


def _run_server(address: tuple[str, int] | None, *, workers: bool, migrate: bool = False) -> None:
    if address:
        host, port = address
        name = "127.0.0.1" if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        # Links in messages point at this address, unless TOCSIN_URL names a public one.
        os.environ["TOCSIN_URL"] = os.environ.get("TOCSIN_URL") or f"http://{name}:{port}"
    load_django()
    from tocsin.server.startup import prepare, require_right_keys, require_sessions
    from tocsin.server.supervisor import supervise

    if migrate:
        prepare()
    else:
        require_sessions()
        require_right_keys()
    supervise(address, workers)


@click.command()
@address_options
def serve(host: str, port: int) -> None:
    """Migrate, then run the web server and the workers."""
    _run_server((host, port), workers=True, migrate=True)


@click.command()
@address_options
def web(host: str, port: int) -> None:
    """Run the web server alone."""
    _run_server((host, port), workers=False)


@click.command()
def worker() -> None:
    """Run the workers alone."""
    _run_server(None, workers=True)


@click.command()
def migrate() -> None:
    """Bring the database up to date, and create the first admin."""
    load_django()
    from tocsin.server.startup import prepare

    prepare()


@click.command(context_settings={"ignore_unknown_options": True}, add_help_option=False)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def manage(arguments: tuple[str, ...]) -> None:
    """Run one of Django's commands."""
    load_django()
    from django.core.management import execute_from_command_line

    execute_from_command_line(["tocsin manage", *arguments])


@click.command()
@click.argument("username", metavar="USER")
def key(username: str) -> None:
    """Print a new key for USER, as id:secret."""
    load_django()
    from access.keys import issue_key
    from access.models import User
    from tocsin.server.startup import prepare

    prepare()
    user = None
    with suppress(User.DoesNotExist):
        user = User.objects.get_by_natural_key(username)
    if user is None or not user.is_active:
        raise click.ClickException(f"There is no active user named {username}.")
    click.echo(issue_key(user, "Made on the command line")[1])


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, resolve_path=True, path_type=Path))
def backup(file: Path) -> None:
    """Write the database and its keys to FILE. Tocsin may be running."""
    if not file.parent.is_dir():
        raise click.ClickException(f"There is no folder {file.parent}.")
    load_django()
    from tocsin.server.backups import back_up

    back_up(file)
    click.echo(f"Wrote {file}. It holds the keys to every stored secret, so keep it safe.")


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def restore(file: Path) -> None:
    """Load the backup FILE into an empty SQLite or PostgreSQL database."""
    load_django()
    from tocsin.server.backups import restore_from

    restore_from(file)
    click.echo(f"Restored {file}.")


@click.command("rotate-key")
def rotate_key() -> None:
    """Encrypt every stored secret with a new key."""
    load_django()
    from tocsin.server.key_rotation import rotate_encryption_key

    rotate_encryption_key()
    click.echo("Every stored secret now uses the new key.")
