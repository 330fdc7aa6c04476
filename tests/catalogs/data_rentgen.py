"""Run the real Data.Rentgen on loopback ports: PostgreSQL, a Kafka mock cluster, its consumer and its two HTTP APIs."""

import json
import os
import secrets
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import requests

FIRST_PARTITION_TIME = "2026-01-01T00:00:00Z"
_TIMEOUT_SECONDS = 180
_UNPRIVILEGED_ID = 65534
# librdkafka serves the Kafka protocol on a loopback port for as long as this client exists.
_KAFKA_PROGRAM = """
import signal
from confluent_kafka import Producer
producer = Producer({"test.mock.num.brokers": 1})
[broker] = producer.list_topics("input.runs", timeout=30).brokers.values()
print(f"{broker.host}:{broker.port}", flush=True)
signal.pause()
"""


def _find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class DataRentgen:
    """The running services. Events go to `ingest_url` with `personal_token`."""

    def __init__(self, installation_directory, work_directory, exit_stack):
        self._installation_directory = installation_directory
        self._python = installation_directory / "python/bin/python"
        self._work_directory = work_directory
        self._exit_stack = exit_stack
        self._processes = {}
        self._session = exit_stack.enter_context(requests.Session())
        self._session.trust_env = False
        self._environment = {
            "TZ": "UTC",
            "DATA_RENTGEN__AUTH__ACCESS_TOKEN__SECRET_KEY": secrets.token_hex(32),
            "DATA_RENTGEN__AUTH__PERSONAL_TOKENS__SECRET_KEY": secrets.token_hex(32),
            "DATA_RENTGEN__AUTH__PERSONAL_TOKENS__ENABLED": "true",
            "DATA_RENTGEN__SERVER__STATIC_FILES__ENABLED": "false",
            "DATA_RENTGEN__CONSUMER__AUTO_OFFSET_RESET": "earliest",
        }
        self._start_postgresql()
        self._start_kafka()
        self._run_command(self._python, "-m", "data_rentgen.db.migrations", "upgrade", "head")
        self._run_command(self._python, "-m", "data_rentgen.db.scripts.create_partitions", "--start=2026-01")
        urls = [self._start_service(name) for name in ("server", "http2kafka", "consumer")]
        self._api_url, self.ingest_url, _ = urls
        self.wait_until(lambda: all(map(self._is_responding, urls)))
        access_token = self._call_api("POST", "auth/token", data={"username": "ci", "password": "ci"})["access_token"]
        self._session.headers["Authorization"] = f"Bearer {access_token}"
        self.personal_token = self._call_api("POST", "personal-tokens", json={"name": "ci"})["content"]

    def _run_command(self, *arguments, **options):
        result = subprocess.run(
            arguments, cwd=self._work_directory, env=self._environment, capture_output=True, text=True, **options
        )
        assert result.returncode == 0, result.stdout + result.stderr

    def _start_process(self, name, *arguments, stop_signal=signal.SIGKILL, **options):
        log_file = self._exit_stack.enter_context((self._work_directory / f"{name}.log").open("wb"))
        options = {"stdout": log_file, "stderr": log_file, **options}
        process = subprocess.Popen(arguments, cwd=self._work_directory, env=self._environment, **options)
        self._processes[name] = self._exit_stack.enter_context(process)
        self._exit_stack.callback(process.send_signal, stop_signal)
        return process

    def _start_postgresql(self):
        prefix = (self._installation_directory / "postgresql").resolve()
        account = {}
        if os.geteuid() == 0:  # PostgreSQL does not run as root.
            os.chown(self._work_directory, _UNPRIVILEGED_ID, _UNPRIVILEGED_ID)
            account = {"user": _UNPRIVILEGED_ID, "group": _UNPRIVILEGED_ID, "extra_groups": []}
        port = _find_free_port()
        initdb_options = ("--pgdata=data", "--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-sync")
        self._run_command(prefix / "bin/initdb", *initdb_options, **account)
        settings = (f"--port={port}", "--listen_addresses=127.0.0.1", "--unix_socket_directories=", "--fsync=off")
        self._start_process(
            "postgresql", prefix / "bin/postgres", "-D", "data", *settings, stop_signal=signal.SIGQUIT, **account
        )
        ready_command = (prefix / "bin/pg_isready", "--quiet", "--host=127.0.0.1", f"--port={port}")
        self.wait_until(lambda: subprocess.run(ready_command).returncode == 0)
        self._environment["DATA_RENTGEN__DATABASE__URL"] = (
            f"postgresql+asyncpg://postgres:unused@127.0.0.1:{port}/postgres"
        )

    def _start_kafka(self):
        process = self._start_process("kafka", self._python, "-c", _KAFKA_PROGRAM, stdout=subprocess.PIPE)
        address = process.stdout.readline().decode().strip()
        assert address.startswith("127.0.0.1:"), self._read_logs()
        self._environment["DATA_RENTGEN__KAFKA__BOOTSTRAP_SERVERS"] = json.dumps([address])

    def _start_service(self, name):
        port = str(_find_free_port())
        self._start_process(name, self._python, "-m", f"data_rentgen.{name}", "--host", "127.0.0.1", "--port", port)
        return f"http://127.0.0.1:{port}"

    def _is_responding(self, url):
        with suppress(requests.ConnectionError):
            return self._session.get(f"{url}/monitoring/ping", timeout=_TIMEOUT_SECONDS).ok
        return False

    def _read_logs(self):
        return "\n".join(f"{log.name}:\n{log.read_text()[-3000:]}" for log in self._work_directory.glob("*.log"))

    def _call_api(self, method, path, **options):
        response = self._session.request(method, f"{self._api_url}/v1/{path}", timeout=_TIMEOUT_SECONDS, **options)
        assert response.ok, response.text
        return response.json()

    def wait_until(self, condition):
        """Poll `condition`. Fail with the services' logs if one of them exits or the timeout passes."""
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while not condition():
            is_running = all(process.poll() is None for process in self._processes.values())
            assert is_running and time.monotonic() < deadline, self._read_logs()
            time.sleep(0.2)

    def list_items(self, path, **parameters):
        """Return the `data` of every item at `path`, from all pages."""
        items = []
        page_number = 1
        while page_number:
            page = self._call_api("GET", path, params={**parameters, "page": page_number, "page_size": 50})
            items += [item["data"] for item in page["items"]]
            page_number = page["meta"]["next_page"]
        return items

    def fetch_run_lineage(self, run_id):
        parameters = {"start_node_id": run_id, "since": FIRST_PARTITION_TIME, "include_column_lineage": True}
        return self._call_api("GET", "runs/lineage", params=parameters)


@contextmanager
def run_data_rentgen(installation_directory):
    """Start the services that `.ci/data-rentgen` installed in `installation_directory`, and stop them on exit."""
    with tempfile.TemporaryDirectory(prefix="data-rentgen-") as work_directory, ExitStack() as exit_stack:
        yield DataRentgen(Path(installation_directory), Path(work_directory), exit_stack)
