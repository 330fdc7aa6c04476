"""Convert a top-level job to a Run, and order jobs by execution."""

from datetime import datetime

from bq_lineage.model import BigQueryJob, Run


def build_job_run(job: BigQueryJob) -> Run:
    """Return the run that consists of `job` and its children."""
    return Run(
        status=job.status,
        start_time=job.start_time,
        end_time=job.end_time,
        error=job.error,
        project=job.project,
        location=job.location,
        statements=(job.sql,) if job.sql else (),
        job_ids=(job.id,),
        jobs=(job,),
    )


def get_job_sort_key(job: BigQueryJob) -> tuple[datetime, datetime, int, str]:
    """Sort oldest first. Some formats have only whole seconds, so the id's numeric suffix breaks ties."""
    return job.start_time, job.end_time, len(job.id), job.id
