"""Translates the artifacts that dbt leaves in `target/`, and the progress that `tocsin dbt` sends."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Self

from pydantic import model_validator

from jobs.events import ClearedEvent, JobEvent, RunEvent, SourceEvent, StepEvent
from jobs.formats.base import Id, Shape, Time, Tolerant
from jobs.formats.dbt.schema import Arguments, Freshness, Manifest, Node, Profile, Result, Results, place_of
from jobs.formats.push import Envelope
from jobs.statuses import STEP_FAILED, SUCCEEDED
from tocsin.shared.dbt import UNHANDLED

# The status of a run that shows no failure, but whose results are too incomplete to call it a success.
IN_DOUBT = "warn"
RAN_NOTHING = "no nodes"
MAX_NAMED, MAX_NAMED_BATCHES, MAX_QUOTED_ERRORS = 5, 10, 3
_EPHEMERAL = re.compile(r"referenced ephemeral model (\S+)")
_IN_NODE = re.compile(r"\s*\w+ Error in (\w+ \S+) \(")
_UNCHECKED = re.compile(r"^\d+ of \d+ ERROR freshness of (\S+)", re.MULTILINE)
_UNITS = (("day", 86400), ("hour", 3600), ("minute", 60))
ErrorsByNode = dict[str, list[str]]


def step_of(
    result: Result, manifest: Manifest | None, at: datetime, args: Arguments, logged: ErrorsByNode
) -> StepEvent:
    node = manifest.everything.get(result.unique_id) if manifest else None
    details: dict = {}
    if manifest and node:
        subject = manifest.subject_of(node)
        parents = [] if subject else manifest.parents_of(node)
        details = {
            "name": node.name,
            "table": subject.relation if subject else "",
            "reads": [parent.relation for parent in parents if parent.relation],
            "group": manifest.group_of(node),
            "owners": manifest.owners_of(node),
            "owner_names": manifest.owner_names_of(node),
            "place": manifest.place_of(node),
            "checksum": manifest.checksum_of(node),
            "runbook": manifest.runbook_of(node),
        }
    elif relation := result.relation:
        details = {"table": "{}:{}.{}".format(*relation), "place": place_of(*relation[:2])}
    return StepEvent(
        result.unique_id,
        result.outcome,
        at,
        kind=result.kind,
        started_at=result.timing[0].started_at if result.timing else None,
        ended_at=result.timing[-1].completed_at if result.timing else None,
        error=error_text(result, node, logged),
        span=args.span_of(result, node),
        **details,
    )


def run_of(job: JobEvent, results: Results, manifest: Manifest | None) -> RunEvent | None:
    """The run's id is the file's invocation id, so an old file repeats an old run and changes nothing."""
    metadata, args, logged = results.metadata, results.args, results.logged_errors
    ended, builds = metadata.generated_at, not args.builds_nothing
    failures = [result for result in results.results if result.has_failed]
    own_failures = [result for result in failures if not (builds and result.is_node)]
    has_failed = bool(own_failures or results.failed or _no_source_was_checked(results))
    if not (builds or has_failed):
        return None
    notes = [f"In the results, {note}" for note in results.notes[:MAX_NAMED]]
    if manifest and _is_of_another_place(manifest, results):
        manifest = None
        notes.append("manifest.json was left out: another command wrote it, for other schemas.")
    elif manifest:
        notes += [f"In manifest.json, {note}" for note in manifest.notes[:MAX_NAMED]]
    broken_sources, unsure_sources = _sources_without_result(results, manifest)
    # The options come last in the file. Without them we cannot tell what a success proves.
    unproven = SUCCEEDED if results.is_partial else frozenset()
    listed = [result for result in results.results if result.outcome not in unproven]
    listed += [Result(unique_id=pk, status="runtime error") for pk in broken_sources]
    by_node, nodes = errors_by_node(logged), [result for result in listed if builds and result.is_node]
    steps = [step_of(result, manifest, ended, args, by_node) for result in nodes]
    blames_a_node = any(step.status in STEP_FAILED for step in steps)
    errors = [own.message or f"{own.unique_id or 'A node with no id'} failed." for own in own_failures]
    if not all(result.message for result in own_failures):
        errors += logged  # An operation's result has no message.
    if has_failed and not (errors or blames_a_node):
        errors = logged or [_unexplained_error(args, unsure_sources)]
    doubts = _doubts(results, [] if has_failed else unsure_sources)
    ran_nothing = not has_failed and all(result.outcome == "skipped" for result in listed)
    place = _target_place(results.profile, manifest, steps)
    run = RunEvent(
        job,
        metadata.invocation_id or ended.isoformat(),
        ended,
        status="failed" if has_failed or blames_a_node else IN_DOUBT if doubts else "success",
        started_at=ended - timedelta(seconds=results.elapsed_time),
        ended_at=ended,
        target=args.target or "",
        error="\n".join(errors),
        broke_itself=bool(own_failures),
        steps=steps,
        defined_tasks=_all_nodes(manifest, results) if builds and manifest else None,
        place=_run_place(place, args),
        subset=_subset(place, args) or (RAN_NOTHING if ran_nothing else ""),
        work="" if has_failed else args.work,
        notes=doubts + notes,
    )
    return _with_variables(run, args)


def _with_variables(run: RunEvent, args: Arguments) -> RunEvent:
    """`--vars` can choose the data that a run works on, and a date among them is its logical date."""
    return replace(run, variables=args.vars_digest or "", interval=args.vars_date)


def of_freshness(sources: Results) -> Results:
    """Marks the results as those of a freshness check, because sources.json does not name its command."""
    return sources.model_copy(update={"args": sources.args.model_copy(update={"which": "freshness"})})


class Invocation(Profile):
    """A dbt command that a client watched. `at` is when the client sent this."""

    id: Id
    started_at: Time
    at: Time
    target: str = ""
    args: Arguments = Arguments()

    def to_event(self, job: JobEvent, status: str, manifest: Manifest | None = None) -> RunEvent:
        place = self.place or (manifest.place if manifest else "")
        run = RunEvent(
            job,
            self.id,
            self.at,
            status,
            started_at=self.started_at,
            target=self.target,
            place=_run_place(place, self.args),
            subset=_subset(place, self.args),
            work=self.args.work,
        )
        return _with_variables(run, self.args)


class Ending(Shape):
    """How the client saw the command end."""

    failed: bool
    broke_itself: bool = False
    was_killed: bool = False
    ran_nothing: bool = False
    error: str = ""


class DbtPayload(Envelope, Tolerant):
    """The fields that name the job."""

    job: Id
    project: str | None = None
    environment: str | None = None
    tags: list[Id] | None = None
    remove_tags: list[Id] = []
    url: str | None = None
    parent: str | None = None
    parent_will_retry: bool | None = None
    runs_are_tasks: bool = False  # as under Cosmos, where one DAG run makes many different runs of the job
    commit: str | None = None
    omissions: list[str] = []  # what the sender had to leave out

    def job_event(self) -> JobEvent:
        project, environment = self.project or self._project_in_artifacts() or "dbt", self.environment or ""
        source_id = f"{project}/{self.job}/{environment}"
        job = JobEvent(source_id, self.job, project=project, environment=environment)
        job.schedule = {"kind": "tasks"} if self.runs_are_tasks else None
        return replace(job, added_tags=self.tags or [], removed_tags=self.remove_tags)

    def _project_in_artifacts(self) -> str | None:
        return None

    def _with_sender_details(self, run: RunEvent) -> RunEvent:
        return replace(
            run,
            url=self.url or "",
            parent=self.parent or "",
            parent_will_retry=self.parent_will_retry,
            commit=self.commit or "",
            notes=[*self.omissions, *self.notes, *run.notes],
            has_unique_id=True,
        )


class DbtProgress(DbtPayload):
    """The results since the client's last request. With none, it is a heartbeat."""

    invocation: Invocation
    results: list[Result] = []
    excerpt: Manifest | None = None  # only the nodes that the results need
    logged_errors: list[str] = []

    def translate(self) -> list[SourceEvent]:
        run = self.invocation.to_event(self.job_event(), "in_progress")
        args, logged = self.invocation.args, errors_by_node(self.logged_errors)
        nodes = [result for result in self.results if result.is_node]
        run.steps = [step_of(result, self.excerpt, run.at, args, logged) for result in nodes]
        return [self._with_sender_details(run)]


class DbtArtifacts(DbtPayload):
    manifest: Manifest | None = None
    run_results: Results | None = None
    sources: Results | None = None
    # Set by a client that saw the command end. It sends only the files that this command wrote.
    invocation: Invocation | None = None
    ending: Ending | None = None

    @model_validator(mode="after")
    def has_content(self) -> Self:
        if bool(self.invocation) != bool(self.ending):
            raise ValueError("Give invocation and ending together")
        if not (self.run_results or self.sources or self.ending) and self.lacks("run_results", "sources"):
            raise ValueError(" ".join(self.notes))  # There is no run to carry the note.
        if not (self.manifest or self.run_results or self.sources or self.ending):
            raise ValueError(" ".join(self.notes) or "Give at least one of run_results, sources and manifest")
        return self

    @property
    def files(self) -> list[Results]:
        found = filter(None, (self.run_results, self.sources and of_freshness(self.sources)))
        return sorted(found, key=lambda results: results.metadata.generated_at)

    def translate(self) -> list[SourceEvent]:
        job = self.job_event()
        runs = [run for results in self.files if (run := run_of(job, results, self.manifest))]
        if self.invocation and self.ending:
            run = _final_event(self.invocation.to_event(job, "success", self.manifest), self.ending, runs)
            if self.invocation.args.builds_nothing and run.status == "success":
                return [ClearedEvent(job, "", run.at, run.target, run.place, run.subset)]
            return [self._with_sender_details(run)]
        return [*map(self._with_sender_details, runs), *self._cleared_events(job)] or [job]

    def _cleared_events(self, job: JobEvent) -> list[SourceEvent]:
        """A command such as `dbt parse` is not stored as a run, but its success recovers its own failure."""
        results = self.run_results
        if not results or not results.args.builds_nothing or results.is_partial:
            return []
        if results.failed or any(result.has_failed for result in results.results):
            return []
        args, place = results.args, _target_place(results.profile, self.manifest, [])
        return [ClearedEvent(job, "", results.metadata.generated_at, args.target or "", place, args.subset)]

    def _project_in_artifacts(self) -> str | None:
        if self.manifest and self.manifest.metadata.project_name:
            return self.manifest.metadata.project_name
        # Manifests before dbt 1.6 do not name their project.
        ids = self.manifest.nodes if self.manifest else [r.unique_id for f in self.files for r in f.results]
        packages = Counter(unique_id.split(".")[1] for unique_id in ids if "." in unique_id)
        return packages.most_common(1)[0][0] if packages else None


def _all_nodes(manifest: Manifest, results: Results) -> list[str] | None:
    """None unless the manifest is complete and current, so that a node that it lacks has been removed."""
    # The build that follows a freshness check overwrites its manifest.
    is_newer = manifest.metadata.generated_at > results.metadata.generated_at
    is_own = manifest.metadata.invocation_id == results.metadata.invocation_id
    is_current = is_own or (is_newer and results.args.which == "freshness")
    return manifest.runnable if is_current and not manifest.lacks("nodes", "sources", "unit_tests") else None


def _doubts(results: Results, unsure_sources: list[str]) -> list[str]:
    """The reasons why a run that shows no failure may have had one."""
    doubts = []
    if unsure_sources:
        names = _first_names(unsure_sources)
        doubts.append(f"No result for {names}: not selected, or the check could not run.")
    if results.is_partial:
        doubts.append("The results could not be read whole, so only their failures count.")
    elif unknown := [result for result in results.results if not result.is_understood]:
        names = _first_names([f"{result.status} {result.unique_id}".strip() for result in unknown])
        doubts.append(f"Unknown status: {names}.")
    return doubts


def _unexplained_error(args: Arguments, unsure_sources: list[str]) -> str:
    if args.which != "freshness":
        return "dbt failed, and its results do not say why."
    named = f" These sources have no result: {_first_names(unsure_sources)}." if unsure_sources else ""
    return f"A freshness check could not run.{named}"


def _target_place(profile: Profile, manifest: Manifest | None, steps: list[StepEvent]) -> str:
    """The profile's place, unless the artifacts show that dbt used another. A parse error has no other."""
    places = {step.place for step in steps if step.place}
    if manifest and manifest.default_place:
        # A profile may leave the database to the adapter.
        agrees = f".{manifest.default_place}".endswith(f".{profile.place}")
    else:
        database = profile.place.rpartition(".")[0]
        agrees = not (database and places) or any(place.startswith(f"{database}.") for place in places)
    if profile.place and agrees:
        return profile.place
    return manifest.place if manifest else places.pop() if len(places) == 1 else ""


def _no_source_was_checked(results: Results) -> bool:
    """Whether no freshness check could run. If none was selected, dbt reports no elapsed time."""
    is_empty = results.args.which == "freshness" and not (results.results or results.is_partial)
    return is_empty and results.elapsed_time > 0 and results.failed is None


def _run_place(default_place: str, args: Arguments) -> str:
    """An operation or a freshness check gets its own place, so that only the same command recovers it."""
    return f"{default_place} (dbt {args.own_work})" if default_place and args.own_work else default_place


def is_place_of_own_work(place: str) -> bool:
    """Whether `_run_place` gave it to an operation or a freshness check."""
    return " (dbt " in place


def _subset(default_place: str, args: Arguments) -> str:
    """If the place is unknown, an operation is marked as reduced work instead. See `_run_place`."""
    return args.own_work if args.which == "run-operation" and not default_place else args.subset


def _is_of_another_place(manifest: Manifest, results: Results) -> bool:
    if manifest.metadata.invocation_id == results.metadata.invocation_id:
        return False
    for result in results.results:
        if (relation := result.relation) and (node := manifest.nodes.get(result.unique_id)):
            database, schema, _ = relation
            if place_of(database, schema) != place_of(database and node.database, node.schema_name):
                return True
    return False


def _sources_without_result(results: Results, manifest: Manifest | None) -> tuple[list[str], list[str]]:
    """Returns the sources whose check could not run, and those that perhaps were only not selected."""
    if not manifest or results.args.which != "freshness":
        return [], []
    listed = {result.unique_id for result in results.results}
    # dbt leaves a check that could not run out of sources.json, and names it only in its log.
    logged = {name for text in results.logged_errors for name in _UNCHECKED.findall(text)}
    if named := [pk for pk in manifest.sources if pk.split(".", 2)[-1] in logged and pk not in listed]:
        return named, []
    if results.failed is False or results.logged_errors:
        return [], []
    checked = [pk for pk, node in manifest.sources.items() if node.freshness and node.freshness.is_set]
    missing = [pk for pk in checked if pk not in listed]
    is_only_suspect = len(checked) == 1 and (results.failed or _no_source_was_checked(results))
    return (missing, []) if is_only_suspect else ([], missing)


def _first_names(names: list[str], limit: int = MAX_NAMED) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def _final_event(run: RunEvent, ending: Ending, parts: list[RunEvent]) -> RunEvent:
    """Combines how the client saw dbt end with the runs read from the artifacts."""
    steps = [step for part in parts for step in part.steps]
    for step in steps:
        step.at = run.at  # so that it overrides the progress sent earlier
    broke_itself = ending.broke_itself or any(part.broke_itself for part in parts)
    blames_a_node = any(step.status in STEP_FAILED for step in steps)
    hooks = "\n".join(part.error for part in parts if part.broke_itself)
    status = IN_DOUBT if any(part.status == IN_DOUBT for part in parts) else "success"
    subsets = [*(part.subset for part in parts), run.subset, RAN_NOTHING if ending.ran_nothing else ""]
    # Any later run recovers a parse error or a failed hook. After a kill, the same work must succeed.
    has_own_failure = broke_itself or (ending.failed and not blames_a_node)
    return replace(
        run,
        status="failed" if ending.failed or broke_itself or blames_a_node else status,
        ended_at=run.at,
        error="" if blames_a_node and not broke_itself else hooks or ending.error,
        broke_itself=broke_itself,
        steps=steps,
        defined_tasks=next((part.defined_tasks for part in parts), None),
        subset=next(filter(None, subsets), ""),
        work="" if has_own_failure and not ending.was_killed else run.work,
        notes=[note for part in parts for note in part.notes],
    )


# The error text of a node. For some kinds of node, dbt writes the reason only to its log.


def errors_by_node(logged: Sequence[str]) -> ErrorsByNode:
    """The first few errors of each node, by the log's name for it: its id, `table NAME` or `KIND NAME`."""
    found: ErrorsByNode = {}
    for text in logged:
        heading, _, error = text.partition("\n")
        if heading.startswith(UNHANDLED):
            name = heading.removeprefix(UNHANDLED)
            # For a batch, a text log names the table instead of the model.
            name = name if name.startswith("model.") else f"table {name.rpartition('.')[2]}"
            text = error.removeprefix("Exception on worker thread. ")
        elif named := _IN_NODE.match(heading):
            name = named[1]
        else:
            continue
        if len(errors := found.setdefault(name, [])) < MAX_QUOTED_ERRORS and text not in errors:
            errors.append(text)
    return found


def error_text(result: Result, node: Node | None, logged: ErrorsByNode) -> str:
    if not result.has_failed and result.outcome != "warn":
        return ""
    if result.kind == "source" and result.status != "runtime error":
        return _stale_source_text(result, result.criteria or (node and node.freshness) or Freshness())
    message = result.message or result.error or ""
    if (batches := result.batch_results) and batches.failed:
        starts = [f"{start:%Y-%m-%d %H:%M}".removesuffix(" 00:00") for start, _ in sorted(batches.failed)]
        total = len(starts) + len(batches.successful)
        tally = f"{len(starts):,} of {total:,} batches" if total > 1 else "The batch"
        summary = f"{tally} failed: {_first_names(starts, MAX_NAMED_BATCHES)}."
        return "\n".join([summary, *_errors_of(result.unique_id, node, logged)])
    if ephemeral := _EPHEMERAL.search(message):
        return "\n".join([message, *_errors_of(ephemeral[1], None, logged)])
    if message:
        return message
    if result.failures and isinstance(result.failures, float):
        return f"Got {result.failures:,.0f} failing rows."
    unexplained = "The freshness check could not run." if result.kind == "source" else ""
    return "\n".join(_errors_of(result.unique_id, node, logged)) or unexplained


def _errors_of(unique_id: str, node: Node | None, logged: ErrorsByNode) -> list[str]:
    kind, name = unique_id.partition(".")[0], node.name if node else unique_id.rpartition(".")[2]
    names = unique_id, f"table {node.alias if node and node.alias else name}", f"{kind} {name}"
    return next((logged[key] for key in names if key in logged), [])


def _stale_source_text(result: Result, rule: Freshness) -> str:
    verb, limit = ("warns", rule.warn_after) if result.outcome == "warn" else ("fails", rule.error_after)
    threshold = ""
    if limit and limit.count is not None and limit.period:
        threshold = f" It {verb} after {_with_unit(limit.count, limit.period)}."
    # dbt writes the year 1 when the time is null.
    if (result.max_loaded_at or "").startswith("0001-"):
        matching = " that matches its freshness filter" if rule.filter else ""
        return f"The source has no loaded row{matching}."
    age = f"{_duration(result.age)} old" if result.age is not None else ""
    loaded = f"was loaded at {result.max_loaded_at}" if result.max_loaded_at else ""
    newest = " and ".join(filter(None, [age and f"is {age}", loaded]))
    return f"The source is stale{newest and f': its newest row {newest}'}.{threshold}"


def _duration(seconds: float) -> str:
    """Uses the two largest units, as in `2 days 3 hours`."""
    parts: list[str] = []
    for unit, length in _UNITS:
        count, seconds = divmod(max(seconds, 0), length)
        if count or parts:
            parts.append(_with_unit(count, unit) if count else "")
    return " ".join(filter(None, parts[:2])) or "under a minute"


def _with_unit(count: float, unit: str) -> str:
    return f"{count:,g} {unit}{'' if count == 1 else 's'}"
