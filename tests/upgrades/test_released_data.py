"""Each zip here is `tocsin backup` of that release's demo. Add one at every release, and never change one."""

import json
import os
import shutil
import sqlite3
import subprocess
import zipfile
from contextlib import closing
from pathlib import Path
from uuid import UUID

import pytest

from tests.support.databases import create_database, drop_database
from tests.support.server import TOCSIN

pytestmark = pytest.mark.system

READ_EVERYTHING = """
import json
from django.apps import apps
from django.contrib.auth.models import Group
from django.test import Client
from access.models import User
from alerts.models import Alert
from lineage.models import Edge, Table
from monitors.models import Monitor
from monitors.config import current_monitor_config

models = apps.get_models(include_auto_created=True)
counts = {m._meta.db_table: len(list(m._base_manager.all())) for m in models}
assert len(current_monitor_config().policies) == Monitor.with_deleted.count()
assert all(alert.state.monitors for alert in Alert.objects.all())
for e in Edge.objects.all():
    assert e.pk == e.id_for(e.declaration, e.origin, e.source_id, e.target_id, e.task)
for name, roles in {"write_sql_monitor": {"admin", "editor"}, "sample_rows_monitor": {"admin"}}.items():
    assert {role.name for role in Group.objects.filter(permissions__codename=name)} == roles
client = Client(SERVER_NAME="localhost")
client.force_login(User.objects.get(username="admin"))
for row in [*Alert.objects.all(), *Monitor.objects.all(), *Table.objects.filter(is_reported=True)[:3]]:
    assert client.get(row.get_absolute_url()).status_code == 200, row
print(json.dumps(counts))
"""

# The demo has no connection and no queued task. These are the rows that both releases would have stored.
ADD_STORED_TASKS = """
UPDATE jobs_sourcestate SET every_minutes = 60
    WHERE integration_id = (SELECT id FROM jobs_integration WHERE type = 'databricks');
INSERT INTO django_q_schedule (name, func, args, schedule_type, minutes, repeats, next_run)
    SELECT 'collect {id}', 'pipeline.collection.collector.collect', quote('{id}'), 'I', 60, -1, '2020-01-01';
INSERT INTO django_q_ormq (key, payload, lock) VALUES ('tocsin', 'a task with an old path', '2020-01-01');
UPDATE lineage_warehouse SET busy_until = '2100-01-01';
"""
CHECK_OPEN_ALERTS = """
from tests.upgrades.alerts_after_upgrade import check_job_timing, check_open_alerts

check_open_alerts()
check_job_timing()
"""
CHECK_LEARNED_STATE = """
from tests.upgrades.alerts_after_upgrade import check_learned_state, check_open_alerts

check_learned_state()
check_open_alerts(holds_a_table=True)
"""
RUN_THE_SCHEDULE = """
from django_q.models import OrmQ
from django_q.scheduler import scheduler
from jobs.models import Integration
from lineage.models import Warehouse
from pipeline.collection.fetch_requests import queue_due_fetch_requests
from tests.support.driver import run_queued_tasks

assert not OrmQ.objects.exists() and not Warehouse.objects.exclude(busy_until=None).exists()
Integration.objects.filter(type="databricks").update(settings=dict(url="{url}", token="a token"))
scheduler()
run_queued_tasks("collection")
queue_due_fetch_requests()
run_queued_tasks("collection")
"""


def with_stored_tasks(backup, folder):
    """A copy of the backup, with a collection schedule that is due and a queued task."""
    with zipfile.ZipFile(backup) as archive:
        archive.extractall(folder)
    with closing(sqlite3.connect(folder / "tocsin.sqlite3")) as database:
        [(pk,)] = database.execute("SELECT id FROM jobs_integration WHERE type = 'databricks'")
        database.executescript(ADD_STORED_TASKS.format(id=UUID(pk)))
    return shutil.make_archive(str(folder), "zip", folder)


@pytest.fixture
def tocsin(tmp_path):
    database = create_database()
    settings = {**os.environ, "TOCSIN_HOME": str(tmp_path / "home"), "DATABASE_URL": database or ""}

    def run(*arguments, **extra):
        done = subprocess.run([*TOCSIN, *arguments], env=settings | extra, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    yield run
    if database:
        drop_database(database)


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_a_release_without_table_monitors_opens_whole(tocsin, tmp_path, receiver, release):
    backup = Path(__file__).with_name(f"{release}.zip")
    tocsin("restore", with_stored_tasks(backup, tmp_path / "backup"))
    receiver.reply = lambda request: (200, {})
    script = READ_EVERYTHING + RUN_THE_SCHEDULE.format(url=receiver.url) + CHECK_OPEN_ALERTS
    counts = json.loads(tocsin("manage", "shell", "-v0", "-c", script, Q_CLUSTER_NAME="collection"))
    assert any("/jobs/list" in request.path for request in receiver.requests)
    assert_no_row_is_lost(backup, counts, tmp_path)


@pytest.mark.parametrize("release", ["0.3.0"])
def test_a_release_with_table_monitors_opens_whole(tocsin, tmp_path, release):
    backup = Path(__file__).with_name(f"{release}.zip")
    tocsin("restore", backup)
    counts = json.loads(tocsin("manage", "shell", "-v0", "-c", READ_EVERYTHING + CHECK_LEARNED_STATE))
    assert_no_row_is_lost(backup, counts, tmp_path)


def assert_no_row_is_lost(backup, counts, tmp_path):
    with (
        zipfile.ZipFile(backup) as archive,
        closing(sqlite3.connect(archive.extract("tocsin.sqlite3", tmp_path))) as old,
    ):
        tables = counts.keys() & {name for (name,) in old.execute("SELECT name FROM sqlite_master")}
        released = {table: old.execute(f"SELECT count(*) FROM {table}").fetchone()[0] for table in tables}
    assert released["alerts_alert"] and released["audiences_recipient"]
    assert {table for table, count in released.items() if counts[table] < count} == set()
