"""Determine which of a job's statements took effect, and how much they wrote."""

from collections.abc import Iterator

from bq_lineage.model import BigQueryJob, Dataset, OutputStatistics

_UNKNOWN_STATISTICS = OutputStatistics()
_METADATA_STATEMENT_TYPES = ("CREATE_TABLE", "ALTER_TABLE", "DROP_TABLE")


def is_script(job: BigQueryJob) -> bool:
    return job.statement_type == "SCRIPT" or bool(job.children)


def iterate_statement_jobs(job: BigQueryJob) -> Iterator[BigQueryJob]:
    """Yield the single-statement jobs among `job` and its descendants, in execution order."""
    if not is_script(job):
        yield job
    for child in job.children:
        yield from iterate_statement_jobs(child)


def has_taken_effect(job: BigQueryJob) -> bool:
    """Return whether `job` succeeded, was not skipped, and was not rolled back later in its session."""
    if job.related_jobs and any(related.statement_type == "ROLLBACK_TRANSACTION" for related in job.related_jobs):
        return False
    return job.status == "COMPLETE" and not job.skipped


def all_statements_succeeded(job: BigQueryJob) -> bool:
    """Return whether no statement of `job` was skipped, was rolled back or failed, even with an exception handler."""
    return (
        has_taken_effect(job)
        and job.statement_type != "ROLLBACK_TRANSACTION"
        and all(map(all_statements_succeeded, job.children))
    )


def has_missing_children(job: BigQueryJob) -> bool:
    return len(job.children) < (job.child_count or 0) or any(map(has_missing_children, job.children))


def get_committed_statements(job: BigQueryJob) -> list[BigQueryJob]:
    """Return the single-statement jobs of `job` that succeeded and were not rolled back."""
    committed: list[BigQueryJob] = []
    transaction_start_index = None
    for statement in iterate_statement_jobs(job):
        statement_type = statement.statement_type
        succeeded = statement.status == "COMPLETE"
        if statement_type in ("COMMIT_TRANSACTION", "ROLLBACK_TRANSACTION"):
            if statement_type == "ROLLBACK_TRANSACTION" or not succeeded:
                committed = committed[:transaction_start_index]
            transaction_start_index = None
        elif succeeded and statement_type == "BEGIN_TRANSACTION":
            transaction_start_index = len(committed)
        elif succeeded:
            committed.append(statement)
    # BigQuery rolls back a transaction that is open when the script fails.
    return committed if job.status == "COMPLETE" else committed[:transaction_start_index]


def sum_output_statistics(jobs: tuple[BigQueryJob, ...]) -> tuple[tuple[Dataset, OutputStatistics], ...]:
    """Return how much `jobs` wrote to each dataset.

    A total is included only if every statement that wrote to the dataset is available and has statistics.
    """
    totals: dict[Dataset, OutputStatistics] = {}
    for job in jobs:
        if is_script(job) and has_missing_children(job):
            return ()
        for statement in get_committed_statements(job) if job.children else (job,):
            if len(statement.output_datasets) != 1 or not has_taken_effect(statement):
                continue
            if statement.output_statistics or statement.statement_type not in _METADATA_STATEMENT_TYPES:
                [output] = statement.output_datasets
                statistics = statement.output_statistics or _UNKNOWN_STATISTICS
                previous = None if statement.lifecycle_change == "OVERWRITE" else totals.get(output)
                totals[output] = OutputStatistics(*map(_add_counts, previous, statistics)) if previous else statistics
    return tuple([(output, total) for output, total in totals.items() if total != _UNKNOWN_STATISTICS])


def _add_counts(left: int | None, right: int | None) -> int | None:
    return None if left is None or right is None else left + right
