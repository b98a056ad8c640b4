"""The `tocsin` command. A command's module is imported only when it runs, so clients start at once."""

from pkgutil import resolve_name

import click

COMMANDS = {
    "backup": "tocsin.server.commands:backup",
    "dbt": "tocsin.client.dbt.commands:dbt",
    "demo": "tocsin.demo.command:demo",
    "import-dbt": "tocsin.client.dbt.commands:import_dbt",
    "key": "tocsin.server.commands:key",
    "manage": "tocsin.server.commands:manage",
    "migrate": "tocsin.server.commands:migrate",
    "monitors": "tocsin.client.monitors:monitors",
    "restore": "tocsin.server.commands:restore",
    "rotate-key": "tocsin.server.commands:rotate_key",
    "run": "tocsin.client.run:run",
    "serve": "tocsin.server.commands:serve",
    "web": "tocsin.server.commands:web",
    "worker": "tocsin.server.commands:worker",
}


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return resolve_name(COMMANDS[cmd_name]) if cmd_name in COMMANDS else None


@click.group(cls=LazyGroup)
@click.version_option(package_name="tocsin")
def main() -> None:
    """Alerting for data pipelines."""
