"""The services of deploy/compose.yaml as plain processes: the same commands, on free loopback ports."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import yaml

from tests.flows.server import DEPLOY_DIRECTORY, PrefectServer
from tests.support.servers import find_free_port, wait_until

SERVICES = yaml.safe_load((DEPLOY_DIRECTORY / "compose.yaml").read_text())["services"]


class Topology:
    """The services' processes. The key of each is a service name and a replica index."""

    def __init__(self, directory):
        self.ports = {port: str(find_free_port()) for port in ("4200", "8080", "8786")}
        self.server = PrefectServer(directory, self.ports["4200"])
        self.working_directory = shutil.copytree(
            DEPLOY_DIRECTORY, directory / "pipelines", ignore=shutil.ignore_patterns("datasets")
        )
        self.processes = {}
        self.commands = {}
        search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        for name, service in SERVICES.items():
            environment = self.server.environment | {"PATH": search_path}
            for variable, value in service["environment"].items():
                if value is not None:
                    environment[variable] = self.to_loopback(value)
            command = [self.to_loopback(argument) for argument in service["command"]]
            if name == "worker":
                command += ["--host", "127.0.0.1"]
            for replica in range(service.get("deploy", {}).get("replicas", 1)):
                self.commands[name, replica] = command, environment

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        for key in self.processes:
            self.kill_service(key)

    def to_loopback(self, text):
        """Replace Compose's host names and ports in `text` with those of these processes."""
        text = re.sub(rf"(?<=//)({'|'.join(SERVICES)})(?=:)|0\.0\.0\.0", "127.0.0.1", text)
        return re.sub("|".join(self.ports), lambda match: self.ports[match[0]], text)

    def start_all(self):
        for name, replica in [key for key in self.commands if key not in self.processes]:
            for dependency in SERVICES[name].get("depends_on", ()):
                wait_until(partial(self.is_healthy, dependency), dependency, 180)
            self.start_service((name, replica))
        wait_until(partial(self.is_healthy, "serve"), "serve", 180)

    def is_healthy(self, name):
        _, _, *arguments = map(self.to_loopback, SERVICES[name]["healthcheck"]["test"])
        return subprocess.run([sys.executable, *arguments], capture_output=True).returncode == 0

    def start_service(self, key):
        command, environment = self.commands[key]
        with self.server.output_path.open("a") as output:
            self.processes[key] = subprocess.Popen(
                command, cwd=self.working_directory, env=environment, stdout=output, stderr=output
            )

    def kill_service(self, key):
        """SIGKILL a service and its children, as when its container is lost. Return whether that ended it."""
        process = self.processes[key]
        if process.poll() is not None:
            return False
        process.send_signal(signal.SIGSTOP)  # Otherwise it could replace the children that are killed first.
        for target in (*psutil.Process(process.pid).children(recursive=True), process):
            with suppress(psutil.NoSuchProcess):
                target.kill()
        return process.wait() == -signal.SIGKILL

    def restart_exited(self):
        """Emulate `restart: unless-stopped`."""
        for key, process in self.processes.items():
            if process.poll() is not None:
                self.start_service(key)
