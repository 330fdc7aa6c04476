"""Read runs from files of exported BigQuery jobs. Stored OpenLineage events are passed through."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing

from bq_lineage.errors import InputFileError, LineageError
from bq_lineage.model import BigQueryJob, Event, Run
from bq_lineage.sources.bigquery.export_checks import ExportChecker
from bq_lineage.sources.bigquery.formats.detection import parse_stored_record
from bq_lineage.sources.bigquery.formats.job_fields import NO_DETAIL, ParsedRecord, SkippedRecord, UnfinishedJob
from bq_lineage.sources.bigquery.job_index import MAX_SCRIPT_DEPTH, JobIndex
from bq_lineage.sources.bigquery.runs import build_job_run
from bq_lineage.sources.files import StrPath, expand_paths, get_display_name, get_local_file_size
from bq_lineage.sources.json_records import InvalidRecord, read_record_batches
from bq_lineage.spec import get_event_shard_key
from bq_lineage.tally import Tally
from bq_lineage.temporary_tables.patterns import DEFAULT_MATCHER, TemporaryTableMatcher

MAX_CONSECUTIVE_INVALID_RECORDS = 1000
"""A file with more is assumed not to be a job export."""

_ParsedBatch = list[ParsedRecord | Event]
_SizeByFile = dict[str, int | None]

_NO_DETAIL_WARNING = (
    "Some jobs are stored without their SQL or configuration, so their lineage is missing or partial. "
    "Export them in full (projection=full, or the `query` column), with roles/bigquery.resourceViewer."
)
_MISSING_SCRIPT_WARNING = (
    "Some child jobs are stored without their script. They are reported under the script's id, and their lineage may "
    "be partial. Export scripts together with their child jobs."
)


def read_stored_runs(
    paths: Iterable[StrPath],
    *,
    project: str | None,
    location: str | None,
    is_in_shard: Callable[[str], bool] | None,
    tally: Tally,
    matcher: TemporaryTableMatcher = DEFAULT_MATCHER,
) -> Iterator[Run | Event]:
    """Yield one run for each top-level job in `paths`, and each stored event.

    Scripts are yielded last, because their children can be anywhere in the input. `project` and `location` are the
    defaults for records that lack them. `is_in_shard` filters by top-level job id, or by an event's shard key.

    The files and their sizes are determined at the call, so the caller's own output is never read back.
    """
    files = {file: get_local_file_size(file) for file in expand_paths(paths)}
    return _read_files(files, project, location, is_in_shard or (lambda _: True), tally, matcher)


def _read_files(
    files: _SizeByFile,
    project: str | None,
    location: str | None,
    is_in_shard: Callable[[str], bool],
    tally: Tally,
    matcher: TemporaryTableMatcher,
) -> Iterator[Run | Event]:
    try:
        with closing(JobIndex(matcher)) as job_index:
            # Running each stage on a whole batch keeps the stage's code in the CPU caches.
            for batch in _parse_files(files, project, location, tally):
                yield from list(_index_batch(batch, job_index, is_in_shard, tally))
            yield from (build_job_run(job) for job in job_index.iterate_deferred_jobs() if is_in_shard(job.id))
            tally.unfinished += sum(map(is_in_shard, job_index.iterate_unfinished_ids()))
            if job_index.placeholder_parent_count:
                tally.warn_once(_MISSING_SCRIPT_WARNING)
            if job_index.unjoined_child_count:
                reason = f"their parent ids form a cycle, or nest deeper than the limit of {MAX_SCRIPT_DEPTH}"
                tally.record_invalid(f"{job_index.unjoined_child_count} child jobs", reason)
    except sqlite3.OperationalError as error:
        raise LineageError(
            f"Cannot buffer scripts in a temporary file: {error}. Set TMPDIR to a directory with free space."
        ) from None


def _index_batch(
    batch: _ParsedBatch, job_index: JobIndex, is_in_shard: Callable[[str], bool], tally: Tally
) -> Iterator[Run | Event]:
    """Add the jobs in `batch` to `job_index`, and yield the runs and events that can be reported now."""
    for record in batch:
        if isinstance(record, BigQueryJob):
            if record.type == "QUERY" and record.sql is None:
                tally.warn_once(_NO_DETAIL_WARNING)
            if job_index.add_job(record) and is_in_shard(record.id):
                yield build_job_run(record)
        elif isinstance(record, UnfinishedJob):
            job_index.add_unfinished_job(record)
        elif isinstance(record, SkippedRecord):
            tally.record_skipped(record.reason)
            if record == NO_DETAIL:
                tally.warn_once(_NO_DETAIL_WARNING)
        elif is_in_shard(get_event_shard_key(record)):
            yield record


def _parse_files(files: _SizeByFile, project: str | None, location: str | None, tally: Tally) -> Iterator[_ParsedBatch]:
    """Yield the valid records of `files` in batches. An unreadable file raises only if there is no other input."""
    checker = ExportChecker(tally)
    for file, size_bytes in files.items():
        file_name = get_display_name(file)
        valid_records: _ParsedBatch = []
        has_valid_record = False
        consecutive_invalid_count = 0
        try:
            for batch in read_record_batches(file, size_bytes):
                for line_number, raw_record in batch:
                    if isinstance(raw_record, dict):
                        checker.check_record(raw_record, file_name, line_number)
                    for record in parse_stored_record(raw_record, project, location):
                        if not isinstance(record, InvalidRecord):
                            has_valid_record = True
                            consecutive_invalid_count = 0
                            valid_records.append(record)
                            continue
                        consecutive_invalid_count += 1
                        if consecutive_invalid_count > MAX_CONSECUTIVE_INVALID_RECORDS:
                            reason = (
                                f"{MAX_CONSECUTIVE_INVALID_RECORDS:,} consecutive invalid records, so the rest of the "
                                "file is skipped. Check that the file is a job export."
                            )
                            raise InputFileError(file_name, reason, line_number)
                        tally.record_invalid(f"{file_name}:{line_number}", record.reason)
                yield valid_records
                valid_records = []
            if len(files) == 1 and not (has_valid_record or consecutive_invalid_count):
                tally.warn_once(f"{file_name} contains no records. If jobs did run, check the export.")
        except LineageError as error:
            if len(files) == 1 and not has_valid_record:
                raise
            if isinstance(error, InputFileError):
                tally.record_invalid(error.position, error.reason)
            else:
                tally.record_invalid(file_name, str(error))
            yield valid_records
        checker.finish_file(file_name)
    checker.finish_input()
