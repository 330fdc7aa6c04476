"""Fetch runs from BigQuery's job history, by job id or by end time."""

import re
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timedelta

from bq_lineage.errors import LineageError
from bq_lineage.model import BigQueryJob, Run
from bq_lineage.sources.bigquery.client import BIGQUERY_SERVICE, BigQueryClient, JobRef
from bq_lineage.sources.bigquery.earlier_jobs import attach_related_jobs, may_be_related_job
from bq_lineage.sources.bigquery.formats.job_fields import (
    NO_DETAIL,
    ParsedRecord,
    SkippedRecord,
    UnfinishedJob,
)
from bq_lineage.sources.bigquery.formats.job_resource import (
    extract_resource_fields,
    parse_finished_job,
    parse_job_resource,
)
from bq_lineage.sources.bigquery.job_index import MAX_SCRIPT_DEPTH
from bq_lineage.sources.bigquery.runs import build_job_run
from bq_lineage.sources.google_errors import PermissionDeniedError
from bq_lineage.tally import Tally
from bq_lineage.temporary_tables.patterns import DEFAULT_MATCHER, TemporaryTableMatcher

MAX_JOB_DURATION = timedelta(days=4)
"""BigQuery filters by creation time only. A job can be queued for a day, and training a model can take three."""

# Matches the audit log's resource path, `bq`'s PROJECT:LOCATION.ID and our events' PROJECT.LOCATION.ID.
# The project and the location are optional.
_JOB_REF_PATTERN = re.compile(
    r"projects/(?P<path_project>[\w.:-]+)/jobs/(?P<path_id>[\w-]+)"
    r"|(?:(?P<colon_project>(?:[\w.-]+:)?[\w-]+):|(?P<dot_project>(?:[\w.-]+:)?[\w-]+)\.(?=[\w-]+\.))??"
    r"(?:(?P<location>[\w-]+)\.)?(?P<id>[\w-]+)"
)
_MAX_JOB_REF_CHARACTERS = 2048
_BATCH_SIZE = 200


def fetch_live_runs(
    client: BigQueryClient,
    ids: Sequence[str],
    *,
    since: datetime | None,
    is_in_shard: Callable[[str], bool] | None,
    tally: Tally,
    matcher: TemporaryTableMatcher = DEFAULT_MATCHER,
) -> Iterator[Run]:
    """Yield one run for each finished top-level job that is in `ids` or ended after `since`.

    The id of a child job selects its script. `is_in_shard` filters by top-level job id.
    """
    records = _fetch_requested_jobs(client, ids, since, is_in_shard or (lambda _: True), tally, matcher)
    for record in attach_related_jobs(records, client, matcher):
        if isinstance(record, BigQueryJob):
            yield build_job_run(record)
        elif isinstance(record, UnfinishedJob):
            tally.unfinished += 1
        else:
            tally.record_skipped(record.reason)
    for location in sorted(client.unreachable_locations):
        tally.record_unreachable(location)


def _fetch_requested_jobs(
    client: BigQueryClient,
    ids: Sequence[str],
    since: datetime | None,
    is_in_shard: Callable[[str], bool],
    tally: Tally,
    matcher: TemporaryTableMatcher,
) -> Iterator[tuple[ParsedRecord, bool]]:
    """Yield each job and whether to report it. Other shards' jobs are included if they may be related jobs."""
    fetched_keys: set[tuple[str, str]] = set()
    for job in _fetch_jobs_by_id(client, ids, tally):
        if (job.project, job.id) not in fetched_keys:
            fetched_keys.add((job.project, job.id))
            yield job, is_in_shard(job.id)
    if since is not None:
        project = client.project

        def should_report(job_id: str) -> bool:
            return (project, job_id) not in fetched_keys and is_in_shard(job_id)

        yield from _fetch_jobs_ended_since(client, since, should_report, tally, matcher)


def _parse_job_ref(client: BigQueryClient, text: str) -> JobRef:
    if len(text) > _MAX_JOB_REF_CHARACTERS or not (match := _JOB_REF_PATTERN.fullmatch(text.strip())):
        raise LineageError(f"{text[:80]!r} is not a job id. Write it as PROJECT:LOCATION.JOB_ID.")
    project = match["path_project"] or match["colon_project"] or match["dot_project"] or client.project
    return project, match["location"] or client.location, match["path_id"] or match["id"]


def _fetch_jobs_by_id(
    client: BigQueryClient, ids: Sequence[str], tally: Tally
) -> Iterator[BigQueryJob | UnfinishedJob]:
    def fetch_top_level_job(ref: JobRef) -> ParsedRecord | PermissionDeniedError | None:
        project, location, job_id = ref
        try:
            for _ in range(MAX_SCRIPT_DEPTH):
                record = client.fetch_job((project, location, job_id))
                if not isinstance(record, BigQueryJob | UnfinishedJob) or record.parent_id is None:
                    return record
                job_id = record.parent_id
        except PermissionDeniedError as error:
            return error
        return None

    refs = list(dict.fromkeys(_parse_job_ref(client, text) for text in ids))
    for start in range(0, len(refs), _BATCH_SIZE):
        batch = refs[start : start + _BATCH_SIZE]
        results = client.map_concurrently(fetch_top_level_job, batch)
        for (project, location, job_id), result in zip(batch, results, strict=True):
            if result is None:
                hint = "BigQuery keeps jobs for six months" if location else "it is required outside US and EU"
                tally.record_invalid(f"{project}:{job_id}", f"no such job. Check the id and its location: {hint}.")
            elif isinstance(result, PermissionDeniedError):
                if len(refs) == 1:
                    raise result
                reason = f"permission denied. Grant {BIGQUERY_SERVICE.reader_role} on project {project}."
                tally.record_invalid(f"{project}:{job_id}", reason)
            elif isinstance(result, SkippedRecord):
                tally.record_skipped(result.reason)
            else:
                yield result


def _may_be_related_resource(resource: dict[str, object], matcher: TemporaryTableMatcher) -> bool:
    """Return whether other jobs may depend on the listed `resource`. A minimal one does not show its tables."""
    job = parse_finished_job(resource)
    return "configuration" not in resource or (job is not None and may_be_related_job(job, matcher))


def _fetch_jobs_ended_since(
    client: BigQueryClient,
    since: datetime,
    should_report: Callable[[str], bool],
    tally: Tally,
    matcher: TemporaryTableMatcher,
) -> Iterator[tuple[ParsedRecord, bool]]:
    project = client.project
    redacted_count = 0

    def fetch_full_job(resource: dict[str, object]) -> ParsedRecord | None:
        """Return the listed `resource` with its configuration and children, or None if it is redacted."""
        record: ParsedRecord | None = parse_job_resource(resource)
        if not isinstance(record, UnfinishedJob) and "configuration" not in resource:
            fields = extract_resource_fields(resource)
            try:
                record = client.fetch_job((project, fields.get("location"), fields.get("id") or ""))
            except PermissionDeniedError:
                return None
        elif isinstance(record, BigQueryJob):
            record = client.attach_children(record)
        lacks_sql = isinstance(record, BigQueryJob) and record.type == "QUERY" and not record.sql
        return None if record == NO_DETAIL or lacks_sql else record

    # Few jobs that were created before `since` end after it, so they are listed minimally and fetched individually.
    earlier_pages = client.list_job_pages(
        project,
        min_creation_time=since - MAX_JOB_DURATION,
        max_creation_time=since - timedelta(milliseconds=1),
        projection="minimal",
    )
    for pages in (earlier_pages, client.list_job_pages(project, min_creation_time=since)):
        for page in pages:
            selected = []
            for resource in reversed(page):
                fields = extract_resource_fields(resource)
                if (fields.get("end_time") or since) >= since:
                    is_reported = should_report(fields.get("id") or "")
                    if is_reported or _may_be_related_resource(resource, matcher):
                        selected.append((resource, is_reported))
            records = client.map_concurrently(fetch_full_job, [resource for resource, _ in selected])
            for record, (_, is_reported) in zip(records, selected, strict=True):
                if record is not None:
                    yield record, is_reported
                elif is_reported:
                    redacted_count += 1
    if redacted_count:
        tally.record_invalid(
            f"project {project}",
            f"BigQuery redacted {redacted_count:,} of other users' jobs, so their lineage is missing. "
            f"Grant {BIGQUERY_SERVICE.reader_role}, which includes bigquery.jobs.listAll.",
        )
