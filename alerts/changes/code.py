"""Evidence from dbt's checksums, and from the commits of runs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from django.db.models import Exists, OuterRef, Q

from alerts.changes.evidence import Change, ChangeKind, Rank, Search, join_names
from alerts.models import Failure
from common.db.constant_queries import compile_exists
from jobs.models import CodeChange, Run
from lineage.graph.traversal import GraphReader, Visibility
from lineage.names import TableName

MAX_READ = 1000
SHORT_COMMIT = 7

_any_code_has_changed = compile_exists(CodeChange.objects.all())


def find_code_changes(searches: Sequence[Search], visibility: Visibility, graph: GraphReader) -> None:
    changes = _load_changes(searches, visibility) if _any_code_has_changed() else []
    own = [_net_change([c for c in changes if _is_own(c, s.failure) and s.covers(c.at)]) for s in searches]
    for search, steps in zip(searches, own, strict=True):
        if steps:
            search.add(_key(steps[0]), _own_change(search, steps))
    if changes and not graph.is_empty:
        _add_upstream_changes(searches, changes, graph)
    _add_commits(searches, visibility)


def _load_changes(searches: Sequence[Search], visibility: Visibility) -> list[CodeChange]:
    """Oldest first."""
    # Two jobs that build a table each see its code change. The table changed when the first of them ran.
    seen_by_another = CodeChange.objects.filter(
        at__gt=OuterRef("old_ran_at"),
        at__lt=OuterRef("at"),
        table=OuterRef("table"),
        checksum=OuterRef("checksum"),
    )
    since, until = min(s.since for s in searches), max(s.failure.occurred_at for s in searches)
    rows = visibility(CodeChange).filter(at__gt=since, at__lte=until)
    # The failures' own come first, so that a change to every model of a large project cannot crowd them out.
    is_own = Q(task__in={search.failure.subject for search in searches})
    rows = rows.annotate(is_repeat=Exists(seen_by_another)).alias(is_own=is_own).order_by("-is_own", "-at")
    return sorted(rows[:MAX_READ], key=lambda change: change.at)


def _key(change: CodeChange) -> tuple[str, str]:
    return "code", change.table or change.task


def _is_own(change: CodeChange, failure: Failure) -> bool:
    own = failure.job_id, failure.subject, failure.position.step_place, failure.position.target
    return (change.job_id, change.task, change.place, change.target) == own


def _net_change(steps: list[CodeChange]) -> list[CodeChange]:
    """Code that was changed and then changed back has not changed."""
    return steps if steps and steps[0].old_checksum != steps[-1].checksum else []


def _own_change(search: Search, steps: list[CodeChange]) -> Change:
    first, last = steps[0], steps[-1]
    what = last.name
    if first.old_checksum.split()[0] == last.checksum.split()[0]:
        what = f"an ephemeral model in {last.name}"
    since = f" since {'its' if what == last.name else 'the'} last success" if search.last_success_at else ""
    sentence = f"The code of {what} changed{since}{_commits(first.old_commit, last.commit)}."
    return Change(Rank.OWN_CODE, ChangeKind.CODE, first.at, sentence)


def _add_upstream_changes(searches: Sequence[Search], changes: list[CodeChange], graph: GraphReader) -> None:
    of_tables = [change for change in changes if change.table and not vars(change)["is_repeat"]]
    names = {change.table: TableName.parse(change.table) for change in of_tables}
    nodes, by_node = graph.table_nodes(names.values()), defaultdict(list)
    for change in of_tables:
        by_node[nodes[names[change.table]]].append(change)
    told: set[tuple[int, int]] = set()  # the nodes that an alert's earlier failure has named
    for search in searches:
        changed = {}
        for node in filter(by_node.__contains__, search.upstream):
            steps = _net_change([change for change in by_node[node] if search.covers(change.at)])
            if steps and _key(steps[0]) not in search.found and (id(search.found), node) not in told:
                told.add((id(search.found), node))
                changed[node] = steps
        if changed:
            is_upstream = all(search.upstream[node] for node in changed)
            search.add(tuple(changed), _upstream_change(search, changed.values(), is_upstream))


def _upstream_change(search: Search, changed: Iterable[list[CodeChange]], is_upstream: bool) -> Change:
    names = join_names([steps[-1].name for steps in changed])
    steps = sorted((step for steps in changed for step in steps), key=lambda step: step.at)
    # Two jobs may run code from different repositories.
    is_one_job = len({step.job_id for step in steps}) == 1
    commits = _commits(steps[0].old_commit, steps[-1].commit) if is_one_job else ""
    since = f" since the last success of {_name(search.failure)}" if search.last_success_at else ""
    sentence = f"{'Upstream, the' if is_upstream else 'The'} code of {names} changed{since}{commits}."
    return Change(Rank.UPSTREAM_CODE, ChangeKind.CODE, steps[0].at, sentence)


def _add_commits(searches: Sequence[Search], visibility: Visibility) -> None:
    """A new commit is the only sign of a changed macro or YAML file, and of the cause of a parse error."""
    unexplained = [
        search
        for search in searches
        if search.failure.run_id
        and search.failure.last_success
        and not any(change.kind == ChangeKind.CODE for change in search.found.values())
    ]
    if not unexplained:
        return
    wanted = Q(pk__in=[search.failure.run_id for search in unexplained]) | Q(
        job__in={search.failure.job_id for search in unexplained},
        started_at__in={search.last_good_run_started_at for search in unexplained},
    )
    runs = visibility(Run).filter(wanted).exclude(commit="").only("job", "started_at", "commit").in_bulk()
    by_start = {(run.job_id, run.started_at): run for run in runs.values()}
    for search in unexplained:
        failure = search.failure
        failed, passed = (
            runs.get(failure.run_id),
            by_start.get((failure.job_id, search.last_good_run_started_at)),
        )
        if failed and passed and not _is_same_commit(failed.commit, passed.commit):
            sentence = (
                f"This run used commit {failed.commit[:SHORT_COMMIT]}. "
                f"The last success of {_name(failure)} used {passed.commit[:SHORT_COMMIT]}."
            )
            search.add(failed.commit, Change(Rank.COMMIT, ChangeKind.CODE, failed.started_at, sentence))


def _commits(old: str, new: str) -> str:
    """A change within one commit was made in the working copy, so that commit does not contain it."""
    if not new or _is_same_commit(old, new):
        return ""
    if not old:
        return f" (now at commit {new[:SHORT_COMMIT]})"
    return f" (commits {old[:SHORT_COMMIT]}..{new[:SHORT_COMMIT]})"


def _is_same_commit(first: str, second: str) -> bool:
    return first[:SHORT_COMMIT] == second[:SHORT_COMMIT]


def _name(failure: Failure) -> str:
    return failure.subject_name or failure.subject or str(failure.job)
