"""Attach related jobs to live jobs, and search the job history for writers that precede the requested jobs."""

import pickle
import re
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress

from bq_lineage import names
from bq_lineage.model import BigQueryJob, Dataset
from bq_lineage.sources.bigquery.client import BigQueryClient
from bq_lineage.sources.bigquery.formats.job_fields import ParsedRecord
from bq_lineage.sources.bigquery.formats.job_resource import parse_finished_job
from bq_lineage.sources.bigquery.related_jobs import (
    MAX_WRITER_AGE,
    RelatedJobIndex,
    needs_related_jobs,
    open_temporary_database,
)
from bq_lineage.sources.google_errors import PermissionDeniedError
from bq_lineage.temporary_tables.patterns import TemporaryTableMatcher
from bq_lineage.temporary_tables.usage import find_table_usage

_CALL_PATTERN = re.compile(r"\bcall\s", re.IGNORECASE)


def may_be_related_job(job: BigQueryJob, matcher: TemporaryTableMatcher) -> bool:
    """Return whether other jobs may depend on `job`, whose children have not been fetched."""
    return bool(job.session_id or find_table_usage(job, matcher).writes)


def attach_related_jobs(
    records: Iterable[tuple[ParsedRecord, bool]], client: BigQueryClient, matcher: TemporaryTableMatcher
) -> Iterator[ParsedRecord]:
    """Yield the `records` that are paired with True. Those that need related jobs are yielded last."""
    with closing(open_temporary_database()) as database:
        related_index = RelatedJobIndex(database, matcher)
        database.execute("CREATE TABLE deferred (job)")
        for record, is_reported in records:
            if isinstance(record, BigQueryJob):
                related_index.add_job(record)
            if is_reported and isinstance(record, BigQueryJob) and needs_related_jobs(record, matcher):
                database.execute("INSERT INTO deferred VALUES (?)", (pickle.dumps(record),))
            elif is_reported:
                yield record
        readers_by_project: dict[str, list[BigQueryJob]] = {}
        for (pickled,) in database.execute("SELECT job FROM deferred"):
            job = pickle.loads(pickled)
            if related_index.find_incomplete_tables(job):
                readers_by_project.setdefault(job.project, []).append(job)
            else:
                yield related_index.attach_related_jobs(job)
        for readers in readers_by_project.values():
            with suppress(PermissionDeniedError):  # The readers are then reported as unresolved.
                _index_earlier_writers(readers, related_index, client, matcher)
            yield from map(related_index.attach_related_jobs, readers)


def _index_earlier_writers(
    readers: list[BigQueryJob], related_index: RelatedJobIndex, client: BigQueryClient, matcher: TemporaryTableMatcher
) -> None:
    """List the jobs before `readers`, which have one project, until their temporary tables are complete."""
    pages = client.list_job_pages(
        readers[0].project,
        min_creation_time=min(reader.start_time for reader in readers) - MAX_WRITER_AGE,
        max_creation_time=max(reader.start_time for reader in readers),
    )
    missing_tables = set().union(*map(related_index.find_incomplete_tables, readers))
    for page in pages:
        jobs = [job for job in map(parse_finished_job, page) if job and not related_index.contains_job(job)]
        candidates = [job for job in jobs if may_be_related_job(job, matcher) or _may_write(job, missing_tables)]
        for job in client.map_concurrently(client.attach_children, candidates):
            related_index.add_job(job)
        if candidates:
            missing_tables = set().union(*map(related_index.find_incomplete_tables, readers))
        if not missing_tables:
            return


def _may_write(job: BigQueryJob, tables: set[Dataset]) -> bool:
    """Return whether `job` is a script that may write one of `tables` in a procedure or with dynamic SQL."""
    if job.statement_type != "SCRIPT" or not job.sql:
        return False
    return bool(_CALL_PATTERN.search(job.sql)) or any(names.split_table_name(table)[2] in job.sql for table in tables)
