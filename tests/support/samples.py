import gzip
import json
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SAMPLES = ROOT / "tests" / "samples"
PUBLIC = ROOT.parent / "shared" / "samples" / "public"


def read_json(path):
    data = path.read_bytes()
    return json.loads(gzip.decompress(data) if path.suffix == ".gz" else data)


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines() if line.strip()]


def dbt_artifacts(run):
    """A recorded run's artifacts, keyed as the upload names them. Takes a run's name or a folder."""
    folder = SAMPLES / "dbt" / "runs" / run
    names = {"manifest": "manifest.json.gz", "run_results": "run_results.json", "sources": "sources.json"}
    return {key: read_json(folder / name) for key, name in names.items() if (folder / name).exists()}
