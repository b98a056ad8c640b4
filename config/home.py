"""The data folder, and the secrets generated into it on first use."""

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


def data_folder() -> Path:
    folder = Path(os.environ.get("TOCSIN_HOME") or "~/.tocsin").expanduser().resolve()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def stored_secret(path: Path, generate: Callable[[], str]) -> str:
    if not path.exists():
        # Linking a finished file lets processes that start together agree on one secret.
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            draft.write(generate())
            draft.flush()
            os.fsync(draft.fileno())
            with suppress(FileExistsError):
                os.link(draft.name, path)
    return path.read_text().strip()


def replace_secret(path: Path, secret: str) -> None:
    draft = path.with_suffix(".new")
    draft.unlink(missing_ok=True)
    stored_secret(draft, lambda: secret)
    draft.replace(path)
