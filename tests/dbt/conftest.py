import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.samples import ROOT


@pytest.fixture
def dbt(api):
    return api.integration("dbt-core")


class Wrapper:
    """Runs `tocsin dbt` on a stand-in for dbt, against `receiver`."""

    def __init__(self, folder, receiver):
        self.project, self.receiver = folder / "shop", receiver
        self.project.mkdir()
        (self.project / "dbt_project.yml").write_text("name: shop\n")
        program = folder / "dbt"
        program.write_text(f"#!{sys.executable}\n{Path(__file__).with_name('replaying_dbt.py').read_text()}")
        program.chmod(0o755)
        receiver.reply = lambda request: (202, {})
        self.env = {
            "PATH": str(folder),
            "PYTHONPATH": str(ROOT),
            "TOCSIN_URL": receiver.url,
            "TOCSIN_KEY": "id:secret",
            "TOCSIN_SPOOL": str(folder / "spool"),
            "TOCSIN_WAIT_SECONDS": "30",
        }

    def start(self, recording, *arguments, **settings):
        command = [sys.executable, "-m", "tocsin", "dbt", "--job", "nightly", "--", *(arguments or ["build"])]
        env = {**self.env, "RECORDING": os.fspath(recording), **settings}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, cwd=self.project, env=env, **pipes)

    def run(self, *arguments, **settings):
        with self.start(*arguments, **settings) as process:
            output = process.communicate()
        return subprocess.CompletedProcess(process.args, process.returncode, *output)

    def forward(self, api, integration):
        """Hands what the wrapper sent to the real intake."""
        while self.receiver.requests:
            request = self.receiver.requests.pop(0)
            api.push(integration, request.path, json.loads(request.body))


@pytest.fixture
def wrapper(tmp_path, receiver):
    return Wrapper(tmp_path, receiver)
