"""Declares lineage and reads it back, through the API."""

from datetime import UTC, datetime


def assets(role, names):
    return [{"asset_type": "TABLE", "role": role, "fully_qualified_name": name} for name in names]


def touching(reads=(), writes=()):
    return {"inputs": assets("INPUT", reads), "outputs": assets("OUTPUT", writes)}


def declare(api, integration, job, reads=(), writes=(), **fields):
    api.push_job(integration, job, **touching(reads, writes), **fields)


def table_edges(destination, *sources):
    def ref(name):
        return {"type": "TABLE", **dict(zip(("database", "schema", "name"), name.split("."), strict=True))}

    return {"destination": ref(destination), "sources": [ref(source) for source in sources]}


def push_queries(api, warehouse, *texts, **fields):
    now = datetime.now(UTC).isoformat()
    events = [{"start_time": now, "end_time": now, "query_text": text, **fields} for text in texts]
    api.push(warehouse, "/ingest/v1/querylogs", {"events": events})


def job_id(api, name):
    (job,) = api.list(f"jobs/?name={name}")
    return job["id"]


def impact(api, job):
    found = api.get(f"jobs/{job_id(api, job)}/impact/")
    return found["tables"], found["jobs"]


def edges(api, query=""):
    return sorted({(edge["source"]["name"], edge["target"]["name"]) for edge in api.list(f"edges/?{query}")})


def outcomes(api):
    counts = {}
    for tally in api.list("query-tallies/"):
        counts[tally["outcome"]] = counts.get(tally["outcome"], 0) + tally["count"]
    return counts
