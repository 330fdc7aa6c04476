"""A fake BigQuery server for programs that run jobs: uploads, jobless queries, failures, slow jobs and scripts."""

import copy
import json
import re

from tests.fakes.bigquery import FakeBigQuery, build_table_reference
from tests.fakes.http import FakeResponse
from tests.history import ANONYMOUS_TABLE


class FakeWarehouse(FakeBigQuery):
    """SQL that contains `missing` fails, and SQL that contains `slow` runs until `finish_running_jobs` is called."""

    def __init__(self, **options):
        super().__init__(**options)
        self.failure_reasons = []
        """The error reasons of the next jobs. Each job takes one from the end."""

    def finish_job(self, job):
        sql = job["configuration"].get("query", {}).get("query", "")
        if "slow" in sql:
            job["status"]["state"] = "RUNNING"
        elif self.failure_reasons:
            job["status"]["errorResult"] = {"reason": self.failure_reasons.pop(), "message": "Please try again."}
        elif ";" in sql:
            self._run_script(job, [statement.strip() for statement in sql.split(";")])
        elif "missing" in sql:
            job["status"]["errorResult"] = {"reason": "notFound", "message": "Not found: Table acme-data:raw.missing"}
        elif sql:
            statistics = job["statistics"]["query"]
            statistics["statementType"] = sql.split()[0].upper()
            tables = [build_table_reference(name) for name in re.findall(r"`(.+?)`", sql)]
            statistics["referencedTables"] = tables
            if statistics["statementType"] == "INSERT" and tables:
                job["configuration"]["query"]["destinationTable"] = tables[0]
                statistics["referencedTables"] = tables[1:]
            elif statistics["statementType"] == "SELECT":
                job["configuration"]["query"].setdefault("destinationTable", build_table_reference(ANONYMOUS_TABLE))
        return job

    def _run_script(self, job, statements):
        parent_id = job["jobReference"]["jobId"]
        child_template = copy.deepcopy(job)
        for number, statement in enumerate(statements, 1):
            child = copy.deepcopy(child_template)
            child["jobReference"]["jobId"] = f"script_{parent_id}_{number}"
            child["configuration"]["query"]["query"] = statement
            child["statistics"]["parentJobId"] = parent_id
            self.add_jobs(self.finish_job(child))
            job["statistics"] |= {"numChildJobs": str(number), "query": {"statementType": "SCRIPT"}}
            if "errorResult" in child["status"]:
                job["status"] = child["status"]
                return

    def finish_running_jobs(self):
        for job in self.submitted_jobs:
            job["status"]["state"] = "DONE"

    def handle_request(self, request):
        if request.path.startswith("/upload/"):
            resource = json.JSONDecoder().raw_decode(request.body[request.body.index(b"{") :].decode())[0]
            with self.lock:
                return FakeResponse(body=self._submit_job(resource["jobReference"]["projectId"], resource))
        if request.path.endswith("/queries") and request.parse_json().get("jobCreationMode") == "JOB_CREATION_OPTIONAL":
            return FakeResponse(
                body={"jobComplete": True, "queryId": "query_1", "location": self.location, "totalRows": "0"}
            )
        return super().handle_request(request)
