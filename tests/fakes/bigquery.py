"""A loopback BigQuery REST server with jobs, tables and fault injection. It runs no SQL.

with FakeBigQuery() as server:
    server.add_jobs(*job_resources)  # Use `add_table` for schemas.
    server.create_client().query("...").result()
"""

import copy
import itertools
import re
import time
from dataclasses import dataclass

from tests.fakes.http import FakeResponse, LoopbackServer

CALLER = "caller@acme-billing.iam.gserviceaccount.com"
_STATUS_NAMES_AND_REASONS = {
    400: ("INVALID_ARGUMENT", "invalid"),
    401: ("UNAUTHENTICATED", "authError"),
    403: ("PERMISSION_DENIED", "accessDenied"),
    404: ("NOT_FOUND", "notFound"),
    409: ("ALREADY_EXISTS", "duplicate"),
    429: ("RESOURCE_EXHAUSTED", "rateLimitExceeded"),
    500: ("INTERNAL", "internalError"),
    503: ("UNAVAILABLE", "backendError"),
}
_JOB_TYPES = ("query", "load", "copy", "extract")


def build_error_response(status, message="The call failed.", reason=None):
    """Return an error response in BigQuery's format."""
    name, default_reason = _STATUS_NAMES_AND_REASONS[status]
    errors = [{"message": message, "domain": "global", "reason": reason or default_reason}]
    return FakeResponse(status, {"error": {"code": status, "message": message, "errors": errors, "status": name}})


def build_api_disabled_response(project):
    response = build_error_response(
        403, f"BigQuery API has not been used in project {project} or it is disabled.", "accessNotConfigured"
    )
    info = {"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": "SERVICE_DISABLED"}
    response.body["error"]["details"] = [info]
    return response


def build_table_reference(name):
    """Return the table reference for `project.dataset.table`."""
    return dict(zip(("projectId", "datasetId", "tableId"), name.rsplit(".", 2), strict=True))


@dataclass
class _InjectedFault:
    response: FakeResponse | None
    remaining_count: float
    path_pattern: str


class FakeBigQuery(LoopbackServer):
    """Override `finish_job` to set the outcome of submitted jobs, and `get_result_rows` to set query results.

    `jobs` maps (project, id) to Job resources, and `submitted_jobs` lists those that clients created. If `list_all` is
    false, the caller lacks bigquery.jobs.listAll. A page has at most `page_size` items.
    """

    def __init__(self, *, location="US", page_size=50, list_all=True):
        super().__init__()
        self.location = location
        self.page_size = page_size
        self.list_all = list_all
        self.jobs = {}
        self.tables = {}
        self.routines = {}
        self.submitted_jobs = []
        self._faults = []
        self._job_numbers = itertools.count(1)

    def finish_job(self, job):
        """Return the final resource of `job`, which is DONE and has its timestamps and empty statistics.

        Set `job["status"]["errorResult"]` to fail it, and call `add_jobs` for a script's children.
        """
        return job

    def get_result_rows(self, job):
        """Return the result rows of `job`, as dicts of strings and integers."""
        return []

    @property
    def env(self):
        return {"BIGQUERY_EMULATOR_HOST": self.url}

    def create_client(self, project="acme-billing", **options):
        """Return a real BigQuery client that connects to this server."""
        from google.auth.credentials import AnonymousCredentials
        from google.cloud import bigquery

        return bigquery.Client(project, AnonymousCredentials(), client_options={"api_endpoint": self.url}, **options)

    def add_jobs(self, *jobs):
        with self.lock:
            for job in jobs:
                self.jobs[job["jobReference"]["projectId"], job["jobReference"]["jobId"]] = job

    def add_table(self, name, fields, **properties):
        """Add the table `name`. `fields` is a Table resource's field list, or a dict of column names and types."""
        if isinstance(fields, dict):
            fields = [{"name": column, "type": column_type} for column, column_type in fields.items()]
        table = {"kind": "bigquery#table", "tableReference": build_table_reference(name), "type": "TABLE"}
        self.tables[name] = {**table, "location": self.location, "schema": {"fields": fields}, **properties}

    def add_routine(self, name, routine_type, body, **properties):
        """Add the routine `name`. `properties` are other members of a Routine resource."""
        reference = dict(zip(("projectId", "datasetId", "routineId"), name.rsplit(".", 2), strict=True))
        routine = {"routineReference": reference, "routineType": routine_type, "definitionBody": body}
        self.routines[name] = {**routine, "language": "SQL", "lastModifiedTime": "1700000000000", **properties}

    def inject_fault(self, response, times=1, path=""):
        """Return `response` for the next `times` calls whose path matches the pattern `path`.

        `response` is an HTTP status, a FakeResponse, or None to drop the connection.
        """
        self._faults.append(
            _InjectedFault(build_error_response(response) if isinstance(response, int) else response, times, path)
        )

    def handle_request(self, request):
        path = request.path.removeprefix("/bigquery/v2")
        with self.lock:
            for fault in self._faults:
                if fault.remaining_count > 0 and re.search(fault.path_pattern, path):
                    fault.remaining_count -= 1
                    return fault.response
            for method, pattern, handler in (
                ("GET", "jobs", self._list_jobs),
                ("POST", "jobs", self._insert_job),
                ("GET", "jobs/([^/]+)", self._get_job),
                ("POST", "queries", self._run_query),
                ("GET", "queries/([^/]+)", self._get_results),
                ("GET", "datasets", self._list_datasets),
                ("GET", "datasets/([^/]+)/tables", self._list_tables),
                ("GET", "datasets/([^/]+)/tables/([^/]+)", self._get_table),
                ("GET", "datasets/([^/]+)/routines/([^/]+)", self._get_routine),
                ("PATCH", "datasets/([^/]+)/tables/([^/]+)", self._patch_table),
            ):
                if request.method == method and (match := re.fullmatch(f"/projects/([^/]+)/{pattern}/?", path)):
                    return handler(request, *match.groups())
        return build_error_response(404, f"Not found: {request.method} {path}")

    def _build_page(self, request, key, items, kind):
        start = int(request.query.get("pageToken", 0))
        end = start + min(self.page_size, int(request.query.get("maxResults", self.page_size)))
        page = {"kind": f"bigquery#{kind}"}
        if items[start:end]:
            page[key] = items[start:end]
        if end < len(items):
            page["nextPageToken"] = str(end)
        return FakeResponse(body=page)

    def _submit_job(self, project, body):
        requested_reference = {key: value for key, value in body.get("jobReference", {}).items() if value}
        job_reference = {
            "projectId": project,
            "jobId": f"job_{next(self._job_numbers)}",
            "location": self.location,
            **requested_reference,
        }
        configuration = copy.deepcopy(body["configuration"])
        kind = next(kind for kind in _JOB_TYPES if kind in configuration)
        configuration["jobType"] = kind.upper()
        now = str(int(time.time() * 1000))
        job = self.finish_job(
            {
                "kind": "bigquery#job",
                "id": "{projectId}:{location}.{jobId}".format(**job_reference),
                "jobReference": job_reference,
                "user_email": CALLER,
                "configuration": configuration,
                "status": {"state": "DONE"},
                "statistics": {"creationTime": now, "startTime": now, "endTime": now, kind: {}},
            }
        )
        self.submitted_jobs.append(job)
        if not configuration.get("dryRun"):
            self.add_jobs(job)
        return job

    def _insert_job(self, request, project):
        body = request.parse_json()
        if (project, body.get("jobReference", {}).get("jobId")) in self.jobs:
            return build_error_response(409, "Already Exists: Job")
        return FakeResponse(body=self._submit_job(project, body))

    def _find_job(self, request, project, job_id):
        """Return the job, or None. Outside US and EU, `request` must specify the job's location."""
        job = self.jobs.get((project, job_id))
        locations = [request.query["location"].upper()] if request.query.get("location") else ["US", "EU"]
        return job if job and job["jobReference"].get("location", "US").upper() in locations else None

    def _get_job(self, request, project, job_id):
        job = self._find_job(request, project, job_id)
        if job is None:
            return build_error_response(404, f"Not found: Job {project}:{job_id}")
        if not self.list_all and job.get("user_email", CALLER) != CALLER:
            return build_error_response(
                403, f"Access Denied: Permission bigquery.jobs.get denied on job {project}:{job_id}"
            )
        return FakeResponse(body=job)

    def _list_jobs(self, request, project):
        parameters = request.query
        min_creation_time = int(parameters.get("minCreationTime", 0))
        max_creation_time = int(parameters.get("maxCreationTime", 2**62))
        entries = []
        for (job_project, _), job in self.jobs.items():
            state = job["status"]["state"]
            is_own_job = job.get("user_email", CALLER) == CALLER
            if (
                job_project == project
                and job["statistics"].get("parentJobId") == parameters.get("parentJobId")
                and min_creation_time <= int(job["statistics"]["creationTime"]) <= max_creation_time
                and parameters.get("stateFilter", state).upper() == state
                and (is_own_job or parameters.get("allUsers", "").lower() == "true")
            ):
                entry = {**job, "state": state}
                if "errorResult" in job["status"]:
                    entry["errorResult"] = job["status"]["errorResult"]
                if not (is_own_job or self.list_all):
                    times = {key: value for key, value in job["statistics"].items() if key.endswith("Time")}
                    entry = {key: entry[key] for key in ("jobReference", "state", "status")} | {"statistics": times}
                if parameters.get("projection", "").lower() != "full":
                    entry.pop("configuration", None)
                entries.append(entry)
        entries.sort(key=lambda job: int(job["statistics"]["creationTime"]), reverse=True)
        return self._build_page(request, "jobs", entries, "jobList")

    def _build_query_response(self, job):
        if failure := job["status"].get("errorResult"):
            return build_error_response(400, failure.get("message", ""), failure.get("reason"))
        body = {"jobReference": job["jobReference"], "jobComplete": job["status"]["state"] == "DONE"}
        if body["jobComplete"]:
            rows = self.get_result_rows(job)
            first_row_items = rows[0].items() if rows else ()
            fields = [
                {"name": name, "type": "INTEGER" if isinstance(cell, int) else "STRING"}
                for name, cell in first_row_items
            ]
            cells = [{"f": [{"v": str(cell)} for cell in row.values()]} for row in rows]
            body |= {"schema": {"fields": fields}, "totalRows": str(len(rows)), "rows": cells}
        return FakeResponse(body=body)

    def _run_query(self, request, project):
        body = request.parse_json()
        settings = ("query", "useLegacySql", "defaultDataset", "queryParameters", "parameterMode")
        configuration = {key: body[key] for key in ("labels", "dryRun") if key in body}
        configuration["query"] = {key: body[key] for key in settings if key in body}
        job_reference = {"location": body.get("location")}
        return self._build_query_response(
            self._submit_job(project, {"jobReference": job_reference, "configuration": configuration})
        )

    def _get_results(self, request, project, job_id):
        job = self._find_job(request, project, job_id)
        return (
            self._build_query_response(job) if job else build_error_response(404, f"Not found: Job {project}:{job_id}")
        )

    def _list_datasets(self, request, project):
        references = [table["tableReference"] for table in self.tables.values()]
        names = sorted({reference["datasetId"] for reference in references if reference["projectId"] == project})
        items = [{"datasetReference": {"projectId": project, "datasetId": name}} for name in names]
        return self._build_page(request, "datasets", items, "datasetList")

    def _list_tables(self, request, project, dataset):
        tables = [table for name, table in sorted(self.tables.items()) if name.startswith(f"{project}.{dataset}.")]
        items = [{key: value for key, value in table.items() if key != "schema"} for table in tables]
        return self._build_page(request, "tables", items, "tableList")

    def _get_table(self, request, project, dataset, name):
        table = self.tables.get(f"{project}.{dataset}.{name}")
        if table is None:
            return build_error_response(404, f"Not found: Table {project}:{dataset}.{name}")
        return FakeResponse(body=table)

    def _get_routine(self, request, project, dataset, name):
        routine = self.routines.get(f"{project}.{dataset}.{name}")
        if routine is None:
            return build_error_response(404, f"Not found: Routine {project}:{dataset}.{name}")
        return FakeResponse(body=routine)

    def _patch_table(self, request, project, dataset, name):
        self.tables.get(f"{project}.{dataset}.{name}", {}).update(request.parse_json())
        return self._get_table(request, project, dataset, name)
