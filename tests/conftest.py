import gc
import sqlite3
from contextlib import closing

import pytest
from _pytest import runner
from django.db import connection
from django.db.models import QuerySet
from hypothesis import HealthCheck
from hypothesis import settings as hypothesis_settings

from access.keys import issue_key
from common.stack import with_large_stack
from tests.support.databases import name_of
from tests.support.driver import Driver, create_admin
from tests.support.migrated import migrated_database, migrated_file
from tests.support.receiver import Mailbox, Receiver
from tests.support.server import Server

pytest_plugins = ["tests.support.as_code_fixtures", "tests.support.channel_fixtures"]

hypothesis_settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
hypothesis_settings.load_profile("seeded")


def pytest_collection_finish():
    """Django and the collected tests live as long as the process, so the collector need not search them."""
    gc.freeze()
    # Tests make many small cycles. Freeing them in smaller lots than the server does takes half the time.
    gc.set_threshold(15_000, 20, 1000)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    return with_large_stack(runner.pytest_runtest_protocol, item, nextitem)


@pytest.fixture(scope="session")
def django_db_modify_db_settings(django_db_modify_db_settings):
    """Makes the test database start as a copy of the migrated one."""
    if template := migrated_database():
        connection.settings_dict["TEST"]["TEMPLATE"] = name_of(template)
        yield
        return
    # A database in memory lasts while it has a connection.
    with closing(sqlite3.connect(connection.creation._get_test_db_name(), uri=True)) as in_memory:
        with closing(sqlite3.connect(f"{migrated_file().as_uri()}?immutable=1", uri=True)) as source:
            source.backup(in_memory)
        yield


@pytest.fixture
def admin_user(db):
    return create_admin()


@pytest.fixture
def api(admin_user):
    """The API in this process, as the admin. For pages, use pytest-django's `admin_client`."""
    return Driver(issue_key(admin_user)[1])


@pytest.fixture
def receiver():
    server = Receiver()
    yield server
    server.stop()


@pytest.fixture
def mailbox(settings):
    box = Mailbox()
    settings.EMAIL_BACKEND = "django.core.mail.backends.smtp.EmailBackend"
    settings.EMAIL_HOST, settings.EMAIL_PORT = "127.0.0.1", box.port
    yield box
    box.stop()


@pytest.fixture
def etl(api):
    return api.integration()


@pytest.fixture
def dbt(api):
    return api.integration("dbt-core")


@pytest.fixture
def hook(api, receiver):
    """An audience that is one webhook on `receiver`."""
    return api.audience(receiver.url)


@pytest.fixture(scope="session")
def new_install(tmp_path_factory):
    install = Server(tmp_path_factory.mktemp("install"), migrated=True)
    yield install
    install.discard()


@pytest.fixture
def server(tmp_path_factory, new_install, mailbox):
    """A real server that mails to `mailbox`. Mark the test `system`."""
    running = Server(tmp_path_factory.mktemp("home"), copy_of=new_install, EMAIL_URL=mailbox.url)
    try:
        yield running.start()
    finally:
        running.discard()


@pytest.fixture(scope="session", autouse=True)
def no_write_during_an_open_read():
    """On an SQLite file, such a write fails if another process has committed since the read began."""
    iterate = QuerySet._iterator

    def refuse_writes(execute, sql, *rest):
        assert not sql.startswith(("INSERT", "UPDATE", "DELETE")), f"A write during `iterator()`: {sql[:80]}"
        return execute(sql, *rest)

    def watched(queryset, *arguments):
        if any(not block._from_testcase for block in connection.atomic_blocks):
            return (yield from iterate(queryset, *arguments))  # The transaction keeps other writers out.
        # At the front, because `execute_wrapper` blocks remove the last, and a generator can outlive them.
        (wrappers := connection.execute_wrappers).insert(0, refuse_writes)
        try:
            yield from iterate(queryset, *arguments)
        finally:
            wrappers.remove(refuse_writes)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(QuerySet, "_iterator", watched)
        yield
