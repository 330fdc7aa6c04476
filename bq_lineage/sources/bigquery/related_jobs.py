"""Find a job's related jobs: those that wrote a temporary table that it reads, or rolled back its transaction."""

import math
import pickle
import sqlite3
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from datetime import timedelta

from bq_lineage import names
from bq_lineage.model import BigQueryJob, Dataset
from bq_lineage.sources.bigquery.record_detail import get_detail_score
from bq_lineage.temporary_tables.patterns import TemporaryTableMatcher
from bq_lineage.temporary_tables.usage import find_table_usage

MAX_RELATED_JOBS = 1000
"""The limit for one job. Without it, a long session would take quadratic time."""
MAX_WRITER_AGE = timedelta(days=1)
"""How long a temporary table is assumed to exist. Anonymous tables and idle sessions expire after one day."""

_CREATE_INDEXES = (
    "CREATE INDEX related_keys_by_key ON related_keys (lookup_key, is_cache_hit, end_time DESC, start_time DESC)",
    "CREATE INDEX related_jobs_by_id ON related_jobs (project, id)",
)
# A cache hit lists no tables, so the query that computed its result table is preferred.
_SELECT_LATEST_JOBS = """
    SELECT project, id FROM related_keys WHERE lookup_key = ? AND is_cache_hit IN (0, 1) AND end_time <= ?
    ORDER BY is_cache_hit, end_time DESC, start_time DESC
"""
_SELECT_RECORDS = "SELECT job FROM related_jobs WHERE project = ? AND id = ?"


def open_temporary_database() -> sqlite3.Connection:
    """Open a private temporary SQLite database.

    It stays in memory until it exceeds its cache size. It then spills to a file that only its owner can open and that
    is unlinked on creation, so no SQL remains on disk even if the process is killed.
    """
    database = sqlite3.connect("", isolation_level=None, check_same_thread=False)
    database.executescript("PRAGMA temp_store = FILE; PRAGMA journal_mode = OFF; PRAGMA page_size = 16384;")
    return database


def needs_related_jobs(job: BigQueryJob, matcher: TemporaryTableMatcher) -> bool:
    """Return whether other jobs may affect the lineage of `job`, so that it must wait until all are indexed."""
    return job.transaction_id is not None or bool(find_table_usage(job, matcher).reads)


class RelatedJobIndex:
    """Indexes top-level jobs by the temporary tables that they write or the transaction that they roll back.

    Call `add_job` for every job, in any order, before calling `attach_related_jobs`.
    """

    def __init__(self, database: sqlite3.Connection, matcher: TemporaryTableMatcher) -> None:
        self._matcher = matcher
        self._execute = database.execute
        self._execute("CREATE TABLE related_jobs (project, id, job)")
        self._execute("CREATE TABLE related_keys (lookup_key, is_cache_hit, start_time, end_time, project, id)")
        self._has_sql_indexes = False

    def add_job(self, job: BigQueryJob) -> None:
        """Add the top-level `job`, which has its children attached."""
        written_tables = find_table_usage(job, self._matcher).writes
        lookup_keys = [table.name for table in written_tables]
        if job.children or job.statement_type == "ROLLBACK_TRANSACTION":
            lookup_keys += _iterate_rolled_back_transactions(job)
        if not lookup_keys:
            return
        is_cache_hit = (
            job.statement_type == "SELECT"
            and not (job.input_datasets or job.external_tables)
            and all(map(names.is_temporary_table, written_tables))
        )
        self._execute("INSERT INTO related_jobs VALUES (?, ?, ?)", (job.project, job.id, pickle.dumps(job)))
        row = is_cache_hit, job.start_time.timestamp(), job.end_time.timestamp(), job.project, job.id
        for lookup_key in lookup_keys:
            self._execute("INSERT INTO related_keys VALUES (?, ?, ?, ?, ?, ?)", (lookup_key, *row))

    def attach_related_jobs(self, job: BigQueryJob) -> BigQueryJob:
        """Return `job` with its `related_jobs` set."""
        if not needs_related_jobs(job, self._matcher):
            return job
        related_jobs = self._find_writers(job)[0]
        if rollback := self._find_rollback(job):
            related_jobs.append(rollback._replace(statement_type="ROLLBACK_TRANSACTION", sql=None, children=()))
        return job._replace(related_jobs=tuple(related_jobs))

    def contains_job(self, job: BigQueryJob) -> bool:
        self._create_sql_indexes()
        return self._execute(_SELECT_RECORDS, (job.project, job.id)).fetchone() is not None

    def find_incomplete_tables(self, job: BigQueryJob) -> set[Dataset]:
        """Return the temporary tables upstream of `job` that no indexed job created, so earlier jobs may add rows."""
        return self._find_writers(job)[1]

    def _find_writers(self, job: BigQueryJob) -> tuple[list[BigQueryJob], set[Dataset]]:
        """Return the jobs that wrote the temporary inputs of `job`, oldest first, and the incomplete tables."""
        writers: dict[tuple[str, str], BigQueryJob] = {}
        incomplete_tables = set()
        visited_writes = set()
        reads = [(job, table) for table in find_table_usage(job, self._matcher).reads]
        for reader, table in reads:
            last_write_time = None
            for writer in self._iterate_earlier_jobs(table.name, reader):
                writer_key = writer.project, writer.id
                if (writer_key, table) in visited_writes or len(writers) == MAX_RELATED_JOBS:
                    break
                usage = find_table_usage(writer, self._matcher)
                mode = usage.writes.get(table)
                # With timestamps in whole seconds, a DROP that ended in the reader's second followed the reader.
                is_later_drop = mode == "drop" and writer.end_time >= reader.start_time
                if mode is None or is_later_drop or writer.id == job.id or self._find_rollback(writer, reader):
                    continue
                # Deleting a table through the API creates no job, so old appends belong to an earlier table.
                last_write_time = last_write_time or writer.end_time
                if mode == "append" and writer.end_time < last_write_time - MAX_WRITER_AGE:
                    break
                visited_writes.add((writer_key, table))
                if writers.setdefault(writer_key, writer) is writer and mode != "drop":
                    reads += [(writer, input_table) for input_table in usage.reads]
                if mode in ("replace", "drop"):
                    break
            else:
                incomplete_tables.add(table)
        # A writer is found after its reader, which orders jobs that have equal timestamps.
        sorted_writers = list(reversed(writers.values()))
        sorted_writers.sort(key=lambda writer: (writer.start_time, writer.end_time))
        return sorted_writers, incomplete_tables

    def _create_sql_indexes(self) -> None:
        """Create the indexes on first use, because most replays never look up a job."""
        if not self._has_sql_indexes:
            self._has_sql_indexes = True
            for statement in _CREATE_INDEXES:
                self._execute(statement)

    def _find_rollback(self, job: BigQueryJob, reader: BigQueryJob | None = None) -> BigQueryJob | None:
        """Return the job that rolled back the transaction of `job`, if it did so before `reader` started."""
        return next(self._iterate_earlier_jobs(job.transaction_id, reader), None) if job.transaction_id else None

    def _iterate_earlier_jobs(self, lookup_key: str, reader: BigQueryJob | None) -> Iterator[BigQueryJob]:
        """Yield the best record of each job with `lookup_key` that ended before `reader` started, latest first."""
        self._create_sql_indexes()
        max_end_time = math.inf
        visited_keys = set()
        if reader:
            # Some formats truncate timestamps to whole seconds.
            max_end_time = reader.start_time.timestamp() + (0 if reader.start_time.microsecond else 0.9999)
            visited_keys.add((reader.project, reader.id))
        for job_key in self._execute(_SELECT_LATEST_JOBS, (lookup_key, max_end_time)):
            if job_key not in visited_keys:
                visited_keys.add(job_key)
                records = [pickle.loads(pickled) for (pickled,) in self._execute(_SELECT_RECORDS, job_key)]
                yield max(records, key=get_detail_score) if len(records) > 1 else records[0]


class RecentJobs:
    """The latest jobs of a running program. No database is kept open, because the program may fork."""

    def __init__(self, matcher: TemporaryTableMatcher) -> None:
        self._matcher = matcher
        self._jobs: deque[BigQueryJob] = deque(maxlen=MAX_RELATED_JOBS)

    def attach_related_jobs(self, jobs: list[BigQueryJob]) -> list[BigQueryJob]:
        """Record the newly finished `jobs`, and return each with its related jobs among those recorded so far."""
        candidates = [*self._jobs, *jobs]
        self._jobs.extend(job for job in jobs if find_table_usage(job, self._matcher).writes)
        if not any(needs_related_jobs(job, self._matcher) for job in jobs):
            return jobs
        with closing(open_temporary_database()) as database:
            related_index = RelatedJobIndex(database, self._matcher)
            for job in candidates:
                related_index.add_job(job)
            return list(map(related_index.attach_related_jobs, jobs))


def _iterate_rolled_back_transactions(job: BigQueryJob) -> Iterator[str]:
    if job.statement_type == "ROLLBACK_TRANSACTION" and job.transaction_id and job.status == "COMPLETE":
        yield job.transaction_id
    for child in job.children:
        yield from _iterate_rolled_back_transactions(child)
