"""The real Dataform CLI, and the loopback BigQuery server that it runs against."""

import json
import os
import re
import shutil
import subprocess
import threading
from pathlib import Path

import pytest

from tests.fakes.bigquery import FakeBigQuery
from tests.fakes.http import FakeResponse

CURRENT_VERSION = "3.5.0"
PREVIOUS_VERSION = "3.0.69"
NODE_MODULES = {
    CURRENT_VERSION: os.environ.get("DATAFORM_NODE_MODULES"),
    PREVIOUS_VERSION: os.environ.get("DATAFORM_3_0_NODE_MODULES"),
}
BUNDLE_LOADER = Path(__file__).with_name("dataform_bundle.js")
needs_dataform = pytest.mark.skipif(not NODE_MODULES[CURRENT_VERSION], reason="DATAFORM_NODE_MODULES is not set")
CLI_VERSIONS = [
    pytest.param(version, marks=pytest.mark.skipif(not directory, reason=f"Dataform CLI {version} is not installed"))
    for version, directory in NODE_MODULES.items()
]

_CREATED_TABLE = re.compile(r"create or replace (?:materialized )?(table|view) `([^`]+)`")


class DataformWarehouse(FakeBigQuery):
    """BigQuery as the CLI needs it: it issues tokens, and the tables that a job creates exist afterwards.

    `errors` maps a piece of SQL to the message that fails every job containing it, and `transient_errors` to one that
    fails only the first. `violations` maps an assertion's name to its row count. The results of a job that contains
    `blocked_sql` are withheld until the server stops.
    """

    def __init__(self, version=CURRENT_VERSION, **options):
        super().__init__(**options)
        self.node_modules = NODE_MODULES[version]
        self.errors = {}
        self.transient_errors = {}
        self.violations = {}
        self.blocked_sql = None
        self.is_blocked = threading.Event()
        self._is_stopped = threading.Event()

    def __exit__(self, *error):
        self._is_stopped.set()
        super().__exit__(*error)

    def handle_request(self, request):
        if request.path == "/token":
            return FakeResponse(body={"access_token": "loopback", "token_type": "Bearer", "expires_in": 3600})
        results_path = re.fullmatch(r"/projects/([^/]+)/queries/([^/]+)", request.path)
        if results_path and self.blocked_sql and self.blocked_sql in get_job_sql(self.jobs[results_path.groups()]):
            self.is_blocked.set()
            self._is_stopped.wait()
        return super().handle_request(request)

    def finish_job(self, job):
        sql = get_job_sql(job)
        for piece, message in (self.errors | self.transient_errors).items():
            if piece in sql:
                self.transient_errors.pop(piece, None)
                job["status"]["errorResult"] = {"reason": "invalidQuery", "message": message}
                return job
        job["statistics"]["query"]["totalBytesBilled"] = str(10 * 2**20)
        for kind, name in () if job["configuration"].get("dryRun") else _CREATED_TABLE.findall(sql):
            if name not in self.tables:
                self.add_table(name, [], type=kind.upper())
        return job

    def get_result_rows(self, job):
        count_query = re.fullmatch(r"select sum\(1\) as row_count from `.*\.(\w+)`", get_job_sql(job))
        return [{"row_count": self.violations.get(count_query[1], 0)}] if count_query else []

    def add_table(self, name, fields, **properties):
        project, _, rest = name.partition(".")
        dataset, _, table = rest.rpartition(".")  # a Lakehouse dataset is `catalog.namespace`
        table_reference = {"projectId": project, "datasetId": dataset, "tableId": table}
        super().add_table(name, fields, lastModifiedTime="1767225600000", tableReference=table_reference, **properties)

    @property
    def env(self):
        """The variables that put `dataform` on the path and keep its calls on this machine."""
        path = f"{Path(self.node_modules, '.bin').absolute()}{os.pathsep}{os.environ['PATH']}"
        return {**super().env, "METADATA_SERVER_DETECTION": "none", "PATH": path}

    def write_credentials(self, file, project="acme-billing"):
        """Write a `.df-credentials.json` whose tokens come from this server."""
        token_file = file.with_suffix(".token")
        token_file.write_text("loopback")
        key = {
            "type": "external_account",
            "audience": "loopback",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": f"{self.url}/token",
            "credential_source": {"file": str(token_file)},
        }
        file.write_text(json.dumps({"projectId": project, "location": self.location, "credentials": json.dumps(key)}))

    def prepare_project(self, directory):
        """Add the core package and credentials to the project in `directory`, and return `directory`."""
        shutil.copytree(Path(self.node_modules, "@dataform/core"), directory / "node_modules/@dataform/core")
        self.write_credentials(directory / ".df-credentials.json")
        return directory

    def run_dataform(self, *args, colour=False, record_directory=None, stderr=subprocess.STDOUT):
        """Run the CLI. With `record_directory`, a run saves its execution graph and RunResult there."""
        loader = ["node", BUNDLE_LOADER, record_directory]
        env = {**os.environ, **self.env, "NO_COLOR": "0" if colour else "1", "DATAFORM_NODE_MODULES": self.node_modules}
        command = [*(loader if record_directory else ["dataform"]), *args]
        return subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=stderr, text=True)


def get_job_sql(job):
    return job["configuration"]["query"]["query"]
