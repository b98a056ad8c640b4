import os
import subprocess
import sys
from pathlib import Path

from tests.support.samples import ROOT


def environment(name, *packages):
    """The `bin` folder of an environment under .tools/, or of the one that NAME_ENV names."""
    if given := os.environ.get(f"{name.upper().replace('-', '_')}_ENV"):
        return Path(given, "bin")
    folder = ROOT / ".tools" / name
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin" / "pip", "install", "-q", *packages], check=True)
        (folder / "installed").touch()
    return folder / "bin"
