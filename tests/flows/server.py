"""Query a Prefect server through its REST API."""

import os
import subprocess
import sys
import time
from pathlib import Path

import httpx

from tests.support.servers import wait_until

DEPLOY_DIRECTORY = Path(__file__).parents[2] / "deploy"
FINAL_STATE_TYPES = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")


def get_executable(name):
    return str(Path(sys.executable).with_name(name))


class PrefectServer:
    """A client of the server on `port`, whose home and output are in `directory`."""

    def __init__(self, directory, port):
        self.directory = directory
        self.port = port
        self.url = f"http://127.0.0.1:{port}/api"
        self.output_path = directory / "output.txt"
        self.environment = os.environ | {
            "PREFECT_API_URL": self.url,
            "PREFECT_HOME": str(directory / "home"),
            "PREFECT_RUNNER_POLL_FREQUENCY": "1",
            "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL": "0.3",
            "PREFECT_SERVER_SERVICES_SCHEDULER_RECENT_DEPLOYMENTS_LOOP_SECONDS": "1",
            "COLUMNS": "400",
        }

    def call_api(self, method, path, **body):
        def send_request():
            response = httpx.request(method, f"{self.url}/{path}", json=body or None, timeout=30)
            # 503 means that SQLite is busy. Prefect's own client retries too.
            return response.status_code != 503 and response

        response = wait_until(send_request, "the database")
        return response.raise_for_status().json() if response.content else None

    def run_command(self, name, *arguments, **options):
        """Run an executable with this server as its API."""
        options = {"env": self.environment, "capture_output": True, "text": True, **options}
        return subprocess.run([get_executable(name), *map(str, arguments)], **options)

    def read_deployment(self, name):
        return self.call_api("GET", f"deployments/name/{name}")

    def create_run(self, deployment_id, *states, **parameters):
        """Create a run of a deployment, and propose each of `states`."""
        run = self.call_api("POST", f"deployments/{deployment_id}/create_flow_run", parameters=parameters)
        for state in states:
            self.propose_state(run, state)
        return run

    def propose_state(self, run, state, **options):
        """Return the server's decision, such as ACCEPT or REJECT."""
        return self.call_api("POST", f"flow_runs/{run['id']}/set_state", state=state, **options)["status"]

    def find_last_run(self, dataset):
        runs = self.call_api("POST", "flow_runs/filter", sort="START_TIME_DESC")
        return next(
            run for run in runs if run["parameters"].get("dataset") == str(dataset) and run["start_time"]
        )

    def read_state(self, run):
        return self.call_api("GET", f"flow_runs/{run['id']}")["state"]

    def wait_for_state(self, run, state_type):
        def has_ended():
            time.sleep(0.2)
            return self.read_state(run)["type"] in (state_type, *FINAL_STATE_TYPES)

        wait_until(has_ended, state_type)
        state = self.read_state(run)
        assert state["type"] == state_type, state["message"]

    def read_log(self, run):
        """Wait for the run's last log record, and return all its messages."""

        def read_complete_log():
            logs = self.call_api("POST", "logs/filter", logs=_build_run_filter(run))
            is_complete = any(
                log["message"].startswith("Finished") and not log["task_run_id"] for log in logs
            )
            return is_complete and "\n".join(log["message"] for log in logs)

        return wait_until(read_complete_log, "the run's log")

    def list_completed_tasks(self, run):
        tasks = self.call_api(
            "POST", "task_runs/filter", task_runs=_build_run_filter(run), sort="EXPECTED_START_TIME_ASC"
        )
        return [task["name"] for task in tasks if task["state_type"] == "COMPLETED"]

    def read_artifacts(self, run):
        artifacts = self.call_api("POST", "artifacts/filter", artifacts=_build_run_filter(run))
        return {artifact["type"]: artifact["data"] for artifact in artifacts}

    def list_events(self, name, resource_id):
        """Return the events that are stored so far, oldest first."""
        event_filter = {"event": {"name": [name]}, "resource": {"id": [resource_id]}, "order": "ASC"}
        return self.call_api("POST", "events/filter", filter=event_filter)["events"]

    def wait_for_payloads(self, name, dataset):
        events = wait_until(lambda: self.list_events(name, f"shardmill.dataset.{dataset}"), name, 30)
        return [event["payload"] for event in events]

    def read_stored_bytes(self):
        """Return everything that the server has stored or printed."""
        paths = [self.output_path, *self.directory.glob("home/prefect.db*")]
        return b"".join(path.read_bytes() for path in paths)


def _build_run_filter(run):
    return {"flow_run_id": {"any_": [run["id"]]}}
