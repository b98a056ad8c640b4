import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pipeline.inbox import GroupCommit


def test_each_row_is_stored_once_and_before_its_caller_goes_on():
    groups = []

    def write(rows):
        time.sleep(0.002)
        groups.append(rows)

    commits = GroupCommit(write)

    def add(number):
        commits.add([number])
        return any(number in group for group in list(groups))

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(add, range(400)))
    assert sorted(row for group in groups for row in group) == list(range(400))
    assert len(groups) < 400


def test_exactly_the_callers_whose_rows_were_not_stored_get_the_error():
    stored, writes = [], iter(range(1000))

    def write(rows):
        time.sleep(0.002)
        if next(writes) % 2:
            raise OSError("The disk is full")
        stored.extend(rows)

    commits = GroupCommit(write)
    with ThreadPoolExecutor(8) as threads:
        outcomes = [threads.submit(commits.add, [number]) for number in range(200)]
    assert sorted(stored) == [number for number, outcome in enumerate(outcomes) if not outcome.exception()]
    assert 0 < len(stored) < 200


def test_rows_refused_for_want_of_a_lock_are_not_stored_later(tmp_path, monkeypatch):
    stored = []
    commits = GroupCommit(stored.extend)
    with monkeypatch.context() as patch:
        patch.setattr("pipeline.inbox.sqlite_write_lock", lambda: (tmp_path / "no" / "lock").open())
        with pytest.raises(FileNotFoundError):
            commits.add(["refused"])
    commits.add(["accepted"])
    assert stored == ["accepted"]
