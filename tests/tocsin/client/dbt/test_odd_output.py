import json

from tests.support.samples import SAMPLES, read_lines
from tocsin.client.dbt.invocation import Invocation
from tocsin.client.dbt.log import LiveLog
from tocsin.client.dbt.settings import Settings


def test_results_are_sent_though_the_manifest_has_an_unknown_shape(tmp_path):
    invocation = Invocation(Settings(("build", "--project-dir", str(tmp_path))))
    invocation.manifest = {"metadata": {}, "nodes": {}, "groups": "finance"}
    for event in read_lines(SAMPLES / "dbt" / "runs" / "11_mixed" / "log.jsonl"):
        invocation.read_entry(event)

    assert "fail" in [result["status"] for result in invocation.take_results()["results"]]


def test_results_are_sent_though_the_log_has_other_values_than_text(tmp_path):
    settings = Settings(("build", "--project-dir", str(tmp_path)))
    events = read_lines(SAMPLES / "dbt" / "runs" / "11_mixed" / "log.jsonl")
    error = events[0]["info"] | {"level": "error"}
    events += [{"info": error | odd} for odd in ({"ts": 5}, {"msg": 7}, {"msg": {"code": 1}})]
    (log := tmp_path / "log.jsonl").write_text("".join(f"{json.dumps(event)}\n" for event in events))
    invocation = Invocation(settings)
    for entry in LiveLog(log, settings).new_entries():
        invocation.read_entry(entry)

    assert invocation.take_results()["logged_errors"][-2:] == ["7", "{'code': 1}"]
