"""Fetch jobs, schemas and routines from the BigQuery API. No call runs a query, so none is billed."""

import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeVar

from bq_lineage import names
from bq_lineage.credentials import DEFAULT_UNIVERSE_DOMAIN, get_universe_domain, load_credentials
from bq_lineage.errors import InvalidArgumentError, LineageError
from bq_lineage.model import BigQueryJob, Dataset, RoutineDefinition, Schema
from bq_lineage.sources.bigquery.formats.job_fields import ParsedRecord
from bq_lineage.sources.bigquery.formats.job_resource import parse_finished_job, parse_job_resource
from bq_lineage.sources.bigquery.formats.routines import parse_routine_resource
from bq_lineage.sources.bigquery.formats.schemas import parse_schema
from bq_lineage.sources.bigquery.private_api import get_resource
from bq_lineage.sources.bigquery.runs import get_job_sort_key
from bq_lineage.sources.google_errors import (
    GoogleService,
    InaccessibleResourceError,
    InvalidRequestError,
    ResourceNotFoundError,
    translate_google_error,
)

if TYPE_CHECKING:
    from google.cloud import bigquery

JobRef = tuple[str, str | None, str]
"""A job's project, location and id."""

BIGQUERY_SERVICE = GoogleService("BigQuery", "bigquery.googleapis.com", "roles/bigquery.resourceViewer")

_THREAD_COUNT = 8  # The client's HTTP session pools ten connections.
_PAGE_SIZE = 1000
_MAX_CACHED_JOBS = 10_000
_MAX_REQUEST_TIMEOUT_SECONDS = 60
# The client inserts names into URLs without escaping them, and no valid name matches this.
_UNSAFE_NAME_PATTERN = re.compile(r"[/?#%\\]|\.\.|^\.|\.$")

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class BigQueryClient:
    """Fetches jobs and schemas concurrently, and caches them. Credentials are not loaded before the first call.

    Args:
        project: The project whose jobs are listed. Defaults to the project of `client` or of the credentials.
        location: The location of jobs whose reference has none.
        credentials: A google-auth credentials object, or a key as a dict. Defaults to the application default
            credentials. No credentials are used if BIGQUERY_EMULATOR_HOST is set.
        client: An existing client to use instead of creating one.
        retry_timeout: The number of seconds for which a failing call is retried.
    """

    def __init__(
        self,
        project: str | None,
        location: str | None,
        credentials: Any = None,
        client: "bigquery.Client | None" = None,
        *,
        retry_timeout: float = 120,
    ) -> None:
        self.location = location or (client.location if client else None)
        self.unreachable_locations: set[str] = set()
        """The locations that BigQuery skipped in a job listing."""
        self._project = project or (client.project if client else None)
        self._credentials = credentials
        self._client = client
        self._retry_timeout = retry_timeout
        self._job_cache: dict[JobRef, BigQueryJob] = {}
        self._schema_cache: dict[Dataset, Schema | None] = {}
        self._routine_cache: dict[str, RoutineDefinition | None] = {}

    @property
    def project(self) -> str:
        """The `project` argument, or else the project of the credentials."""
        if not self._project:
            self._get_client()
        if not self._project:
            raise LineageError(
                "Cannot read jobs: no project is set, and the credentials have none. "
                "Set --project, or `project` in Python."
            )
        return self._project

    def fetch_jobs(self, refs: Iterable[JobRef]) -> dict[str, BigQueryJob]:
        """Return the jobs in `refs` by id, with their children. Missing and unfinished jobs are omitted."""
        refs = list(dict.fromkeys(refs))
        if len(self._job_cache) > _MAX_CACHED_JOBS:  # A replay requests each job once, and may request millions.
            self._job_cache.clear()
        uncached_refs = [ref for ref in refs if ref not in self._job_cache]
        for ref, record in zip(uncached_refs, self.map_concurrently(self.fetch_job, uncached_refs), strict=True):
            if isinstance(record, BigQueryJob):
                self._job_cache[ref] = record
        return {ref[2]: self._job_cache[ref] for ref in refs if ref in self._job_cache}

    def fetch_schemas(self, tables: Iterable[Dataset]) -> dict[Dataset, Schema]:
        """Return the current schemas of `tables`. Tables that are missing or forbidden are omitted."""
        tables = list(dict.fromkeys(tables))
        uncached_tables = [table for table in tables if table not in self._schema_cache and is_fetchable_table(table)]
        schemas = self.map_concurrently(self._fetch_schema, uncached_tables)
        self._schema_cache.update(zip(uncached_tables, schemas, strict=True))
        return {table: schema for table in tables if (schema := self._schema_cache.get(table))}

    def fetch_routines(self, routine_names: Iterable[str]) -> dict[str, RoutineDefinition]:
        """Return the current definitions of `routine_names`. Routines that are missing or forbidden are omitted."""
        valid_names = [name for name in routine_names if is_fetchable_table(Dataset(names.BIGQUERY_NAMESPACE, name))]
        uncached_names = [name for name in valid_names if name not in self._routine_cache]
        routines = self.map_concurrently(self._fetch_routine, uncached_names)
        self._routine_cache.update(zip(uncached_names, routines, strict=True))
        return {name: routine for name in valid_names if (routine := self._routine_cache[name])}

    def fetch_job(self, ref: JobRef) -> ParsedRecord | None:
        """Return the job `ref` in any state, with its children, or None if it does not exist."""
        project, location, job_id = ref
        if _UNSAFE_NAME_PATTERN.search(project) or _UNSAFE_NAME_PATTERN.search(job_id):
            return None
        with suppress(ResourceNotFoundError), self._translate_errors(f"job {project}:{job_id}", project):
            job = self._get_client().get_job(job_id, project, location or self.location, **self._call_options)
            record = parse_job_resource(get_resource(job))
            return self.attach_children(record) if isinstance(record, BigQueryJob) else record
        return None

    def attach_children(self, job: BigQueryJob) -> BigQueryJob:
        """Return `job` with all of its descendants that the caller has permission to read."""
        if not job.child_count and job.statement_type != "SCRIPT":
            return job
        pages = self.list_job_pages(job.project, parent_id=job.id, location=job.location)
        listed_jobs = [parse_finished_job(resource) for page in pages for resource in page]
        children = [self.attach_children(child) for child in listed_jobs if child]
        return job._replace(children=tuple(sorted(children, key=get_job_sort_key)))

    def list_job_pages(
        self,
        project: str,
        *,
        parent_id: str | None = None,
        min_creation_time: datetime | None = None,
        max_creation_time: datetime | None = None,
        projection: str = "full",
        location: str | None = None,
    ) -> Iterator[list[dict[str, Any]]]:
        """Yield pages of all users' Job resources in `project`, newest first. The arguments are those of jobs.list.

        If `location` is set, the caller needs only its jobs, so other locations may be unreachable.
        """
        if not _UNSAFE_NAME_PATTERN.search(project):
            with suppress(ResourceNotFoundError), self._translate_errors(f"the jobs of project {project}", project):
                listing = self._get_client().list_jobs(
                    project,
                    parent_job=parent_id,
                    all_users=True,
                    min_creation_time=min_creation_time,
                    max_creation_time=max_creation_time,
                    page_size=_PAGE_SIZE,
                    **self._call_options,
                )
                # The client has no argument for the projection, and its job objects do not expose all statistics.
                listing.extra_params["projection"] = projection  # type: ignore[attr-defined]
                for page in listing.pages:
                    for skipped_location in page.raw_page.get("unreachable", ()):
                        if location is None or skipped_location.lower() == location.lower():
                            self.unreachable_locations.add(skipped_location)
                    yield page.raw_page.get("jobs", [])
                return
        if parent_id is None:
            raise InvalidArgumentError("project", project, "must be a project id, and BigQuery found no such project")

    def map_concurrently(self, function: Callable[[_Item], _Result], items: list[_Item]) -> list[_Result]:
        """Call `function` on each of `items` in a thread pool. The first exception cancels the queued calls."""
        if not items:
            return []
        self._get_client()  # Create the client before the threads share it.
        with ThreadPoolExecutor(_THREAD_COUNT) as pool:
            return list(pool.map(function, items))

    def _fetch_schema(self, table: Dataset) -> Schema | None:
        from google.cloud.bigquery import DatasetReference

        project, dataset_id, table_id = names.split_table_name(table)
        dataset = DatasetReference(project, dataset_id)
        with (
            suppress(InaccessibleResourceError, InvalidRequestError),
            self._translate_errors(f"table {table.name}", project),
        ):
            if table_id.endswith("*"):
                listing = self._get_client().list_tables(dataset, page_size=_PAGE_SIZE, **self._call_options)
                shards = (shard for shard in listing if shard.table_id.startswith(table_id[:-1]))
                # In BigQuery, a wildcard table has the schema of the newest table that it matches.
                newest_shard = max(shards, key=lambda shard: (str(shard.created), shard.table_id), default=None)
                if newest_shard is None:
                    return None
                table_id = newest_shard.table_id
            resource = self._get_client().get_table(dataset.table(table_id), **self._call_options).to_api_repr()
            return parse_schema(resource.get("schema") or {})
        return None

    def _fetch_routine(self, name: str) -> RoutineDefinition | None:
        from google.cloud.bigquery import DatasetReference

        project, dataset_id, routine_id = names.split_table_name(Dataset(names.BIGQUERY_NAMESPACE, name))
        reference = DatasetReference(project, dataset_id).routine(routine_id)
        with (
            suppress(InaccessibleResourceError, InvalidRequestError),
            self._translate_errors(f"routine {name}", project),
        ):
            return parse_routine_resource(get_resource(self._get_client().get_routine(reference, **self._call_options)))
        return None

    def _get_client(self) -> "bigquery.Client":
        if self._client is None:
            self._client = self._create_client()
        return self._client

    def _create_client(self) -> "bigquery.Client":
        from google.auth.credentials import AnonymousCredentials
        from google.cloud import bigquery

        uses_emulator = os.environ.get("BIGQUERY_EMULATOR_HOST")
        identity = load_credentials(AnonymousCredentials() if uses_emulator else self._credentials)
        self._project = self._project or identity.project
        domain = get_universe_domain(self._credentials)
        # The client raises an error, and sends nothing, if the credentials belong to another universe.
        options = None if uses_emulator or domain == DEFAULT_UNIVERSE_DOMAIN else {"universe_domain": domain}
        # Every call passes its own project. Without one here, the client would search for credentials again.
        return bigquery.Client(self._project or "unset", identity.credentials, client_options=options)

    @functools.cached_property
    def _call_options(self) -> dict[str, Any]:
        from google.cloud.bigquery import DEFAULT_RETRY

        retry = DEFAULT_RETRY.with_delay(initial=0.2, maximum=16).with_timeout(self._retry_timeout)
        return {"retry": retry, "timeout": min(_MAX_REQUEST_TIMEOUT_SECONDS, self._retry_timeout)}

    @contextmanager
    def _translate_errors(self, resource: str, project: str) -> Iterator[None]:
        """Raise a `LineageError` that names `resource` if a call fails."""
        from google.api_core.exceptions import GoogleAPICallError, RetryError
        from google.auth.exceptions import GoogleAuthError

        try:
            yield
        except (GoogleAPICallError, RetryError, GoogleAuthError, OSError) as error:
            raise translate_google_error(
                error, BIGQUERY_SERVICE, resource, project, quota_project=self._project
            ) from None


def is_fetchable_table(table: Dataset) -> bool:
    """Return whether `table` is a persistent table whose name can be passed to tables.get."""
    if table.namespace != names.BIGQUERY_NAMESPACE or names.is_temporary_table(table):
        return False
    if _UNSAFE_NAME_PATTERN.search(table.name):
        return False
    return all(names.split_table_name(table)) and "INFORMATION_SCHEMA" not in table.name.upper()
