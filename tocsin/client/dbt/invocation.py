"""Tracks one running dbt command, which dbt calls an invocation, and sends its progress to the server."""

import re
import time
import uuid
from collections import defaultdict
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from functools import cached_property
from pathlib import Path

import click

from tocsin.client.api import timestamp
from tocsin.client.child import ChildProcess
from tocsin.client.dbt import artifacts
from tocsin.client.dbt.artifacts import FAILED, FILES, RESULT_FILES, read_artifact, without_manifest
from tocsin.client.dbt.settings import DBT_EXIT_CODES, UNKNOWN_SHAPE, Settings, default_place
from tocsin.client.spool import HEARTBEAT_SECONDS, Spool
from tocsin.shared.dbt import BUILDING, NOT_BUILDING, Json, clean_errors, node_error

# A node counts as run only if it has one of these entries. Ephemeral models and single batches have none.
RESULT_KINDS = ("Model", "Seed", "Snapshot", "Test", "Function", "Freshness")
RESULT_ENTRIES = {"SkippingDetails", *(f"Log{kind}Result" for kind in RESULT_KINDS)}
BATCH = re.compile(r"batch (\d{4})(?:-(\d\d))?(?:-(\d\d))?(?:[T ](\d\d))?")
FATAL_ENTRIES = {"MainEncounteredError", "RunningOperationCaughtError", "RunningOperationUncaughtError"}

PROGRESS_PATH, ARTIFACTS_PATH = "/ingest/v1/dbt/progress", "/ingest/v1/dbt/artifacts"
# dbt's exit codes for a command that ran to its end, with or without failed nodes.
COMPLETED_CODES = (0, 1)
LAST_ERRORS = 3


class Invocation:
    """What the command has done so far.

    Create it before dbt starts, so that it can tell new artifacts from those of earlier commands.
    """

    def __init__(self, settings: Settings) -> None:
        self.id: str | None = None
        self.started_at = timestamp()
        self.project, self.target, self.options = settings.project, settings.target, settings.options
        self._paths = {field: settings.target_dir / name for field, name in FILES.items()}
        self._earlier_mtimes = {path: _mtime(path) for path in self._paths.values()}
        if settings.command == "retry":
            with suppress(click.ClickException):
                state = settings.project_dir / (settings.option("state") or settings.target_dir)
                self.options = read_artifact(state / FILES["run_results"])["args"]
                self.target = self.options.get("target", "")
        self.builds = self.options.get("which") in BUILDING
        self.notes: list[str] = []
        self._settings = settings
        self.logged_errors: list[str] = []
        self._batches: dict[str, Json] = defaultdict(lambda: {"successful": [], "failed": []})
        # These results are held back, because only sources.json has each source's age.
        self._stale_sources: list[Json] = []
        self.manifest: Json | None = None
        self.errors: list[str] = []
        self.hook_failed = False
        # dbt logs an error for each node that it cancels. So once it is cancelling, only artifacts count.
        self.is_cancelling = False
        self._fails_fast = False
        self.result_entries: dict[str, Json] = {}
        self._finished: list[Json] = []

    @cached_property
    def place(self) -> Json:
        return default_place(self._settings, self.target)

    def read_entry(self, entry: Json) -> None:
        info, data = entry["info"], entry.get("data") or {}
        name, node = info.get("name"), data.get("node_info") or {}
        self.id = self.id or info.get("invocation_id")
        if name == "GenericExceptionOnRun":
            self.logged_errors.append(node_error(data["unique_id"], data["exc"]))
        elif name == "CatchableExceptionOnRun":
            self.logged_errors.append(str(data["exc"]))
        elif info.get("level") == "error":
            self.logged_errors.append(str(info.get("msg") or ""))
        if name == "MainReportArgs":
            self._fails_fast = data["args"].get("fail_fast") == "True"
        elif name == "ArtifactWritten":
            self._update_path(Path(data["artifact_path"]), data.get("artifact_type"))
        elif name == "LogBatchResult":
            outcome = "failed" if data["status"] in ("error", "skipped") else "successful"
            self._batches[node["unique_id"]][outcome] += _batch_range(data["description"])
        elif name == "FoundStats":
            self._load_manifest()
        elif name in RESULT_ENTRIES:
            self.result_entries[node["unique_id"]] = data
        elif name == "NodeFinished" and node["unique_id"] in self.result_entries and not self.is_cancelling:
            self._add_result(node["unique_id"], data["run_result"])
        elif name == "LogHookEndLine":
            self.hook_failed |= data["status"] == "error"
        elif name in FATAL_ENTRIES:
            self.errors.append(str(data["exc"]))
        elif name == "RunResultError" and (node.get("resource_type") == "operation" or not self.builds):
            self.errors.append(str(data["msg"]))

    def take_results(self) -> Json:
        """The results since the last call, with the part of the manifest that describes them."""
        results, self._finished = self._finished, []
        if not results:
            return {}
        payload: Json = {"results": results}
        if any(result["status"] in FAILED for result in results):
            payload["logged_errors"] = clean_errors(self.logged_errors)
        with suppress(*UNKNOWN_SHAPE):
            manifest = self.manifest or self._manifest_from_log()
            payload["excerpt"] = artifacts.excerpt(manifest, [result["unique_id"] for result in results])
        return payload

    def new_artifacts(self, failed: bool) -> Json:
        """The artifacts that this command wrote."""
        self._load_manifest()
        found = {field: results for field in RESULT_FILES if (results := self._read_new_artifact(field))}
        for results in found.values():
            results.update(failed=failed, logged_errors=clean_errors(self.logged_errors) if failed else [])
        if "sources" not in found or found["sources"].get("is_cut_off"):
            self._finished += self._stale_sources
        return {"manifest": self.manifest, **found} if self.manifest else found

    def _add_result(self, unique_id: str, result: Json) -> None:
        status = result["status"]
        self.is_cancelling = self._fails_fast and status in FAILED
        is_stale = unique_id.startswith("source.") and status in ("warn", "error")
        (self._stale_sources if is_stale else self._finished).append(
            {
                "unique_id": unique_id,
                "status": status,
                "message": result.get("message"),
                "timing": result.get("timing_info") or [],
                "batch_results": self._batches.get(unique_id),
            }
        )

    def _update_path(self, path: Path, kind: str | None) -> None:
        """Prefers the path that dbt logged for an artifact to the one that was derived from its settings."""
        for field, name in FILES.items():
            # `source freshness --output` may give the file any name.
            is_this_file = field == "sources" if kind == "FreshnessResult" else path.name == name
            if is_this_file and path.is_absolute():
                self._paths[field] = path

    def _load_manifest(self) -> None:
        self.manifest = self.manifest or self._read_new_artifact("manifest")
        if self.manifest:
            self.project = self.project or self.manifest["metadata"].get("project_name")

    def _read_new_artifact(self, field: str) -> Json | None:
        path = self._paths[field]
        if _mtime(path) == self._earlier_mtimes.get(path):
            return None
        artifact, problem = artifacts.read_what_is_left(path, field)
        if problem and problem not in self.notes:
            self.notes.append(problem)
        if not artifact:
            return None
        written_by = artifact["metadata"].get("invocation_id")
        self.id = self.id or written_by
        return artifact if written_by == self.id else None

    def _manifest_from_log(self) -> Json:
        """A minimal manifest, for `--no-write-json`, with which dbt writes none."""
        nodes, groups = {}, {}
        for unique_id, line in self.result_entries.items():
            node, group = line["node_info"], line.get("group") or {}
            nodes[unique_id] = {
                **node.get("node_relation", {}),
                "name": node["node_name"],
                "resource_type": node["resource_type"],
                "attached_node": line.get("attached_node"),
                "group": group.get("name"),
            }
            if group.get("name"):
                groups[group["name"]] = group
        return {"metadata": {"generated_at": self.started_at}, "nodes": nodes, "groups": groups}


class Uploader:
    """Sends an invocation's heartbeats, its results, and how it ended."""

    def __init__(self, job: Json, invocation: Invocation, spool: Spool) -> None:
        self._job, self._invocation, self._spool = job, invocation, spool
        self._last_sent_at = float("-inf")
        self._has_sent_manifest = False

    def send_progress(self) -> None:
        invocation = self._invocation
        is_heartbeat_due = time.monotonic() - self._last_sent_at > HEARTBEAT_SECONDS
        if invocation.builds and invocation.manifest and not self._has_sent_manifest:
            # Before any result, so that a failure's notification can name the downstream tables.
            self._send_manifest()
        # While the server is down, collect results into few requests, and do not pile up heartbeats.
        may_send = self._spool.is_empty or is_heartbeat_due
        if invocation.builds and invocation.id and invocation.project and may_send:
            results = invocation.take_results()
            if results or (is_heartbeat_due and self._spool.is_empty):
                self._put(PROGRESS_PATH, results, {"excerpt": None})

    def send_ending(self, child: ChildProcess) -> None:
        invocation, code = self._invocation, child.wait()
        written = invocation.new_artifacts(failed=bool(code))
        if not code and not (invocation.builds and invocation.id):
            # This command built nothing, so it is not a run. It only recovers its own earlier failure.
            if invocation.id and invocation.project and invocation.options.get("which") in NOT_BUILDING:
                payload: Json = {"manifest": invocation.manifest, "ending": {"failed": False}}
                self._put(ARTIFACTS_PATH, payload, without_manifest(payload))
            elif invocation.manifest:
                self._send_manifest()
            return
        if not invocation.id:
            invocation.id = str(uuid.uuid4())
            if child.process and not child.stopped_by:
                invocation.errors.append("dbt ended before it logged anything, as it does on a bad argument.")
        if invocation.builds and (results := invocation.take_results()):
            self._put(PROGRESS_PATH, results, {"excerpt": None})
        was_stopped = bool(code and child.stopped_by)
        errors = [*filter(None, invocation.errors)]
        if code == 1 and not errors:
            errors = clean_errors(invocation.logged_errors[-LAST_ERRORS:])
        ending = {
            "failed": bool(code),
            "broke_itself": code not in COMPLETED_CODES or was_stopped or invocation.hook_failed,
            "was_killed": was_stopped or bool(child.process and code not in DBT_EXIT_CODES),
            "ran_nothing": not (code or written.keys() & RESULT_FILES or invocation.result_entries),
            "error": "\n".join([*errors, child.exit_message]) if code else "",
        }
        payload = {**written, "ending": ending, "omissions": invocation.notes}
        self._put(ARTIFACTS_PATH, payload, without_manifest(payload))

    def _send_manifest(self) -> None:
        fields = {"project": self._invocation.project, "manifest": self._invocation.manifest}
        self._spool.put(ARTIFACTS_PATH, self._job | fields)
        self._has_sent_manifest = True

    def _put(self, path: str, fields: Json, smaller: Json | None = None) -> None:
        invocation = self._invocation
        details = {
            "id": invocation.id,
            "started_at": invocation.started_at,
            "at": timestamp(),
            "target": invocation.target,
            "args": invocation.options,
            **invocation.place,
        }
        body = {**self._job, "project": invocation.project, "invocation": details, **fields}
        self._spool.put(path, body, smaller)
        self._last_sent_at = time.monotonic()


def _batch_range(description: str) -> list[list[str]]:
    """The start and end of a microbatch. For example, `batch 2026-01 of orders` is all of January."""
    found = BATCH.match(description)
    parts = [int(part) for part in found.groups() if part] if found else []
    with suppress(ValueError, OverflowError):
        year, month, day, hour = *parts, *(0, 1, 1, 0)[len(parts) :]
        start = datetime(year, month, day, hour, tzinfo=timezone.utc)
        if len(parts) > 2:
            end = start + timedelta(hours=1 if len(parts) == 4 else 24)
        else:
            end = (start + timedelta(days=31 if len(parts) == 2 else 366)).replace(day=1)
        return [[start.isoformat(), end.isoformat()]]
    return []


def _mtime(path: Path) -> int | None:
    with suppress(OSError):
        return path.stat().st_mtime_ns
    return None
