"""Every write to an SQLite file waits for the file lock, and no way of ending a write keeps it."""

from contextlib import ExitStack, suppress
from threading import Timer

import pytest
from django.db import DEFAULT_DB_ALIAS, IntegrityError, OperationalError, connections, transaction

from common.db.sqlite.base import DatabaseWrapper
from common.file_lock import file_lock
from tests.support.waiting import eventually

ALIAS = "file"


def is_locked():
    with suppress(BlockingIOError), file_lock("write", timeout=0):
        return False
    return True


@pytest.fixture
def open_database(tmp_path, django_db_blocker):
    opened = []

    def connect():
        file = {"NAME": tmp_path / "db", "OPTIONS": {"transaction_mode": "IMMEDIATE", "timeout": 0.05}}
        settings = connections.configure_settings({DEFAULT_DB_ALIAS: file})[DEFAULT_DB_ALIAS]
        opened.append(DatabaseWrapper(settings, ALIAS))
        return opened[-1]

    with django_db_blocker.unblock():
        yield connect
        for database in opened:
            database.close()


@pytest.fixture
def database(open_database):
    connections[ALIAS] = database = open_database()
    database.cursor().execute(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, parent REFERENCES t DEFERRABLE INITIALLY DEFERRED)"
    )
    database.connection.create_function("is_locked", 0, is_locked)
    yield database
    del connections[ALIAS]


def test_a_single_write_holds_the_lock_and_a_read_does_not(database):
    database.cursor().execute("INSERT INTO t (id) VALUES (is_locked())")
    assert database.cursor().execute("SELECT id, is_locked() FROM t").fetchall() == [(1, 0)]


def test_a_transaction_holds_the_lock_until_it_commits(database):
    seen = []
    with transaction.atomic(ALIAS):
        transaction.on_commit(lambda: seen.append(is_locked()), ALIAS)
        with suppress(ValueError), transaction.atomic(ALIAS):
            raise ValueError
        database.cursor().execute("INSERT INTO t (id) VALUES (1)")
        seen.append(is_locked())
    assert seen == [True, False]


def test_a_lock_that_was_taken_early_outlasts_the_writes(database):
    with database.write_lock():
        database.cursor().execute("INSERT INTO t (id) VALUES (1)")
        with transaction.atomic(ALIAS):
            pass
        assert is_locked()
    assert not is_locked()


@pytest.mark.parametrize("values", ["(1, NULL), (1, NULL)", "(1, 2)"], ids=["at once", "at the commit"])
def test_a_write_that_fails_frees_the_lock(database, values):
    with pytest.raises(IntegrityError):
        database.cursor().execute(f"INSERT INTO t VALUES {values}")
    assert not is_locked()
    with pytest.raises(IntegrityError), transaction.atomic(ALIAS):
        database.cursor().execute(f"INSERT INTO t VALUES {values}")
    assert not is_locked()


def test_closing_in_a_transaction_frees_the_lock(database):
    with transaction.atomic(ALIAS):
        database.close()
        assert not is_locked()


def test_a_transaction_that_another_program_blocks_frees_the_lock(database, open_database):
    open_database().cursor().execute("BEGIN IMMEDIATE")
    with pytest.raises(OperationalError, match="locked"), transaction.atomic(ALIAS):
        pass
    assert not is_locked()


def test_a_write_gives_up_on_a_lock_that_stays_held_and_leaves_it_free_afterwards(database):
    with file_lock("write"), pytest.raises(OperationalError, match="locked"):
        database.cursor().execute("INSERT INTO t (id) VALUES (1)")
    with file_lock("write", timeout=60):
        assert database.cursor().execute("SELECT id FROM t").fetchall() == []
    eventually(lambda: not is_locked())


def test_a_write_waits_for_the_lock_and_then_holds_it(database):
    database.settings_dict["OPTIONS"]["timeout"], other = 60, ExitStack()
    other.enter_context(file_lock("write"))
    Timer(0.05, other.close).start()
    database.cursor().execute("INSERT INTO t (id) VALUES (is_locked())")
    assert database.cursor().execute("SELECT id, is_locked() FROM t").fetchall() == [(1, 0)]
