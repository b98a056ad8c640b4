import json
from pathlib import Path
from typing import Any

import click

from tocsin.client.api import call

ARTIFACTS = {"manifest": "manifest.json", "run_results": "run_results.json", "sources": "sources.json"}
# Most of an artifact's size, and all of its SQL. The server reads none of it.
UNREAD = frozenset(
    {
        "macros",
        "docs",
        "disabled",
        "parent_map",
        "child_map",
        "columns",
        "raw_code",
        "compiled_code",
        "raw_sql",
        "compiled_sql",
        "env",
        "vars",
        "invocation_command",
    }
)


def read_artifact(path: Path) -> dict[str, Any]:
    try:
        artifact = json.loads(path.read_bytes(), object_hook=_without_unread)
    except (OSError, ValueError, RecursionError) as error:
        raise click.ClickException(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(artifact, dict):
        raise click.ClickException(f"{path} is not a dbt artifact.")
    return artifact


def _without_unread(fields: dict[str, Any]) -> dict[str, Any]:
    for name in UNREAD.intersection(fields):
        del fields[name]
    return fields


@click.command("import-dbt")
@click.argument("folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--job", required=True, help="The job's name in Tocsin.")
@click.option("--environment", help="Keeps this job apart from the same job elsewhere.")
@click.option("--tag", "tags", multiple=True, help="A tag for the job, such as tier:gold. Repeatable.")
def import_dbt(folder: Path, job: str, environment: str | None, tags: tuple[str, ...]) -> None:
    """Upload the artifacts in DIR, which is dbt's target folder."""
    found = {
        field: read_artifact(folder / name) for field, name in ARTIFACTS.items() if (folder / name).exists()
    }
    if not found:
        raise click.ClickException(f"{folder} holds none of {', '.join(ARTIFACTS.values())}.")
    call(
        "POST",
        "/ingest/v1/dbt/artifacts",
        {"job": job, "environment": environment, "tags": tags or None, **found},
    )
    click.echo(f"Imported {', '.join(ARTIFACTS[field] for field in found)} for {job}.")
