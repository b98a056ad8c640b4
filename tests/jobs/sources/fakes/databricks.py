import json
from base64 import b64encode
from dataclasses import replace
from datetime import UTC, datetime

from tests.jobs.sources.fakes.base import ERROR, SECRET, TASK, Fake, route


def basic(user, password):
    return "Basic " + b64encode(f"{user}:{password}".encode()).decode()


def progress(run):
    times = {
        "start_time": int(run.start.timestamp() * 1000),
        "end_time": int(run.end.timestamp() * 1000) if run.end else 0,
    }
    if not run.end:
        return {**times, "status": {"state": "RUNNING"}, "state": {"life_cycle_state": "RUNNING"}}
    return {
        **times,
        "status": {
            "state": "TERMINATED",
            "termination_details": {"code": run.word("", "SUCCESS", "RUN_EXECUTION_ERROR")},
        },
        "state": {"life_cycle_state": "TERMINATED", "result_state": run.status.upper()},
    }


class Databricks(Fake):
    type = "databricks"
    privileges = {"CAN VIEW": "/runs/(list|get)$", "output of runs": "/get-output"}
    denial = 403, {"error_code": "PERMISSION_DENIED", "message": "The user may not view the job."}

    def __init__(self):
        super().__init__()
        self.attempts, self.submitted = {}, {}

    def submit(self, name, status, creator="airflow", notebook="/etl/load", run_type="SUBMIT_RUN"):
        """A one-time run. It has a `job_id` of its own, which the listing of jobs does not show."""
        run = self.run("orders", status)
        details = {"run_type": run_type, "run_name": name, "creator_user_name": creator, "job_id": run.id + 5}
        self.submitted[run.id] = details, {"notebook_task": {"notebook_path": notebook}} if notebook else {}
        return run

    def connection(self):
        return {"url": self.url, "client_id": "client", "client_secret": SECRET}

    def repair(self, run, status):
        attempts = self.attempts.setdefault(run.id, [replace(run)])
        started = datetime.now(UTC)
        run.finish(status)
        attempts.append(replace(run, start=started))

    def shown(self, run, history=False):
        attempts = list(enumerate(self.attempts.get(run.id, [run])))
        tasks = [
            {"task_key": TASK, "run_id": run.id + 1 + n, "attempt_number": n, **progress(a)}
            for n, a in attempts
        ]
        repairs = [
            {"type": "REPAIR" if n else "ORIGINAL", "task_run_ids": [run.id + 1 + n], **progress(a)}
            | ({"id": 900 + n} if n else {})
            for n, a in attempts
        ]
        ids = {"job_id": self.job_ids[run.job], "run_id": run.id, "run_page_url": f"{self.url}/runs/{run.id}"}
        details, program = self.submitted.get(run.id, ({"run_type": "JOB_RUN"}, {}))
        ids, tasks = ids | details, [task | program for task in tasks]
        return {**ids, **progress(run), "tasks": tasks, **({"repair_history": repairs} if history else {})}

    def listing(self, query, name, items, shape):
        page, token = self.page(items, query.get("page_token"))
        return {
            key: value
            for key, value in {name: list(map(shape, page)), "next_page_token": token}.items()
            if value
        }

    @route("POST", "/oidc/v1/token", signed=False)
    def sign_in(self, query):
        return self.issue_token(query.headers["Authorization"] == basic("client", SECRET))

    @route("GET", "/api/2.2/jobs/list")
    def list_jobs(self, query):
        def job(name):
            return {
                "job_id": self.job_ids[name],
                "settings": {"name": name, "tags": dict([self.jobs[name].split(":")])},
            }

        return self.listing(query, "jobs", self.jobs, job)

    @route("GET", "/api/2.2/jobs/runs/list")
    def list_runs(self, query):
        assert int(query["limit"]) <= 25
        since, active = int(query.get("start_time_from", 0)) / 1000, query.get("active_only") == "true"

        def is_listed(run):
            return (
                run.start.timestamp() >= since
                and not (active if run.end else query.get("completed_only") == "true")
                and query.get("run_type") in (None, self.shown(run)["run_type"])
            )

        runs = self.select(query, is_listed)
        return self.listing(query, "runs", runs[::-1], self.shown)

    @route("GET", "/api/2.2/jobs/runs/get")
    def one_run(self, query):
        return self.shown(self.runs[int(query["run_id"])], query.get("include_history") == "true")

    @route("POST", "/api/2.2/jobs/runs/repair")
    def start_repair(self, query):
        run = self.runs[query.json["run_id"]]
        attempts = self.attempts.setdefault(run.id, [replace(run)])
        latest = 899 + len(attempts) if len(attempts) > 1 else None
        if not (run.end and query.json.get("latest_repair_id") == latest):
            return 400, {"error_code": "INVALID_PARAMETER_VALUE", "message": "The run cannot be repaired."}
        attempts[-1] = replace(attempts[-1])
        if query.json.get("rerun_all_failed_tasks"):
            run.status, run.end = "running", None
            attempts.append(run)
        return {"repair_id": 899 + len(attempts)}

    @route("GET", "/api/2.2/jobs/runs/get-output")
    def output(self, query):
        return {"error": f"OSError: {ERROR}"}

    def webhook(self, run, integration):
        body = {"event_type": "jobs.on_failure", "run": {"run_id": run.id}, "job": {"name": run.job}}
        return (
            integration["webhook_url"],
            json.dumps(body).encode(),
            {"Authorization": basic("any", integration["webhook_token"])},
        )
