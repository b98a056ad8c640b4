import csv

import pytest

from tests.support.driver import run_event


@pytest.mark.parametrize("name", ["alerts", "failures"])
@pytest.mark.parametrize("first_query", [1, 2, 9])
def test_an_export_that_takes_several_queries_has_each_row_once(
    api, admin_client, monkeypatch, name, first_query
):
    integration = api.integration()
    api.monitor(integration)
    # The failures of one request arrive at the same moment.
    api.push_runs(integration, *(run_event(f"early-{n}") for n in range(4)))
    api.push_runs(integration, *(run_event(f"late-{n}") for n in range(5)))

    def exported_ids():
        lines = b"".join(admin_client.get(f"/{name}/export.csv").streaming_content).decode().splitlines()
        return [row["id"] for row in csv.DictReader(lines)]

    from_one_query = exported_ids()
    monkeypatch.setattr("ui.pagination.FIRST_STREAMED", first_query)
    assert exported_ids() == from_one_query
    assert len(set(from_one_query)) == 9
