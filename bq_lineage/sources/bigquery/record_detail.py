"""Compare two records of one job, which differ if they have different formats."""

from bq_lineage.model import BigQueryJob
from bq_lineage.temporary_tables.usage import may_be_skipped


def is_complete_record(job: BigQueryJob) -> bool:
    """Return whether `job` has all of its SQL, or all of its files and tables."""
    if job.type == "QUERY":
        return bool(job.sql) and not job.sql_truncated
    return bool(job.output_datasets) and not job.lists_truncated


def may_have_better_record(job: BigQueryJob) -> bool:
    """Return whether another format may have facts that change the lineage of `job`."""
    return not is_complete_record(job) or job.type == "COPY" or may_be_skipped(job)


def get_detail_score(job: BigQueryJob) -> int:
    """Return a number that is higher for the record of `job` that gives better lineage."""
    optional_facts = (
        job.skipped,
        job.transaction_id,
        job.session_id,
        job.default_dataset,
        job.external_tables,
        job.lifecycle_change,
        job.input_datasets,
        job.statement_type,
        job.statement_type not in (None, "COPY"),
        job.schema,
        job.output_statistics,
        job.location,
    )
    required_facts = 4 * bool(job.parent_id) + 2 * is_complete_record(job) + bool(job.child_count)
    return required_facts * (len(optional_facts) + 1) + sum(map(bool, optional_facts))
