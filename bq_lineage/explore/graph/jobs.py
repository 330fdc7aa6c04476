"""Summarize a job from its current run: its code, its dependencies and the result of its last run."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import quote

from bq_lineage.explore.graph.facets import (
    JsonObject,
    get_list,
    get_object,
    get_string,
    get_strings,
    parse_unresolved_items,
)
from bq_lineage.explore.graph.runs import MergedRun
from bq_lineage.json_utils import get_nested
from bq_lineage.model import IncrementalConfig, UnresolvedItem
from bq_lineage.names import BIGQUERY_NAMESPACE


class LastRun(NamedTuple):
    """The result of a job's most recent executed run."""

    status: str
    time: str | None
    error_message: str | None
    job_id: str | None
    console_url: str | None
    """The URL of the BigQuery job in the Google Cloud console."""
    has_assertion_result: bool
    """Whether the run reports a pass or fail. An assertion's BigQuery jobs can succeed even if it finds bad rows."""


@dataclass(eq=False, slots=True, kw_only=True)
class JobSummary:
    """The properties of an OpenLineage job that the explore commands use."""

    namespace: str
    name: str
    type: str | None = None
    is_from_bq_lineage: bool = False
    """Whether this package produced the events, in which case any missing lineage is listed in `unresolved`."""
    has_succeeded: bool = True
    is_defined_in_code: bool = False
    """Whether the job represents a definition, such as an action or a SQL file, and not only a past execution."""
    is_declared: bool = False
    """Whether the current run is derived from code alone."""
    project: str | None = None
    evidence: str | None = None
    file: str | None = None
    sql: str | None = None
    has_analyzed_sql: bool = False
    """Whether `sql` is GoogleSQL that this package analyzed."""
    incremental_sql: str | None = None
    """The incremental query of a Dataform table whose `sql` is its full query."""
    incremental: IncrementalConfig | None = None
    key_columns: tuple[tuple[str, str], ...] = ()
    """The setting and the column name, for each column that a Dataform table's config names."""
    description: str | None = None
    target: str | None = None
    """The target of the Dataform action that the job is, or is a part of."""
    dependencies: tuple[str, ...] = ()
    asserted_table: str | None = None
    unresolved: tuple[UnresolvedItem, ...] = ()
    last_run: LastRun | None = None

    @property
    def source_location(self) -> str:
        """The job's file, or else its name. One JavaScript file can define many actions, so the action is appended."""
        action_name = (self.target or "").rpartition(".")[2]
        if self.file and action_name and PurePosixPath(self.file).stem != action_name:
            return f"{self.file} ({action_name})"
        return self.file or self.name


def _build_console_url(job_id: str) -> str | None:
    # `job_id` has the form `project.location.id`. Only a domain-scoped project contains more dots.
    if len(parts := job_id.rsplit(".", 2)) < 3:
        return None
    project, location, name = (quote(part, safe="", errors="replace") for part in parts)
    location = location.upper() if location in ("us", "eu") else location
    return f"https://console.cloud.google.com/bigquery?project={project}&j=bq:{location}:{name}&page=queryresults"


def _summarize_last_run(run: MergedRun) -> LastRun:
    query_facet = get_object(run.facets, "externalQuery")
    job_id = get_string(query_facet, "externalQueryId")
    assertion_results = [
        get_nested(assertion, "success")
        for input_facets in run.inputs.values()
        for assertion in get_list(input_facets, "dataQualityAssertions", "assertions")
    ]
    status = run.status
    if status == "COMPLETE" and False in assertion_results and not run.outputs:
        status = "FAIL"  # dbt reports a test run as COMPLETE even if its tests fail.
    return LastRun(
        status=status,
        time=run.iso_time,
        error_message=get_string(run.facets, "errorMessage", "message"),
        job_id=job_id,
        console_url=_build_console_url(job_id) if job_id and query_facet.get("source") == "bigquery" else None,
        has_assertion_result=bool(assertion_results),
    )


def _get_job_type(run: MergedRun) -> str | None:
    if not run.outputs and any("dataQualityAssertions" in input_facets for input_facets in run.inputs.values()):
        return "assertion"
    action_type = (get_string(run.job_facets, "gcp_bq_pipelines_job", "actionType") or "").replace("_", "")
    if action_type == "OPERATIONS":
        return "operation"
    job_type = action_type or get_string(run.job_facets, "jobType", "jobType")
    return job_type and job_type.lower()


def _parse_incremental_config(config: JsonObject) -> IncrementalConfig | None:
    return IncrementalConfig(get_string(config, "onSchemaChange"), config.get("protected") is True) if config else None


def summarize_job(run: MergedRun, last_run: MergedRun | None) -> JobSummary:
    """Summarize the job of `run`. A part of a run that has no SQL of its own inherits that of its enclosing run."""
    enclosing_run = run.enclosing_run
    sql_run = enclosing_run if enclosing_run and not get_string(run.job_facets, "sql", "query") else run
    own_facet = get_object(run.facets, "bq_lineage")
    enclosing_facet = get_object(enclosing_run.facets, "bq_lineage") if enclosing_run else {}
    action_facet = enclosing_facet if "target" in enclosing_facet else own_facet
    unresolved = parse_unresolved_items(run.facets)
    if enclosing_run and not unresolved and (sql_run is enclosing_run or action_facet is enclosing_facet):
        unresolved = parse_unresolved_items(enclosing_run.facets)
    return JobSummary(
        namespace=run.job.namespace,
        name=run.job.name,
        type=_get_job_type(run),
        is_from_bq_lineage="bq_lineage" in run.facets,
        has_succeeded=run.status == "COMPLETE",
        is_defined_in_code=run.is_declared or "declared" in enclosing_facet or "target" in action_facet,
        is_declared=run.is_declared or "declared" in enclosing_facet,
        project=get_string(own_facet, "project"),
        evidence=get_string(own_facet, "evidence"),
        file=get_string(own_facet, "file")
        or get_string(enclosing_facet, "file")
        or get_string(run.job_facets, "sourceCodeLocation", "path"),
        sql=get_string(sql_run.job_facets, "sql", "query"),
        has_analyzed_sql="bq_lineage" in run.facets
        and get_string(sql_run.job_facets, "sql", "dialect") == BIGQUERY_NAMESPACE,
        incremental_sql=get_string(sql_run.job_facets, "sql", "incrementalQuery"),
        incremental=_parse_incremental_config(get_object(action_facet, "incremental")),
        key_columns=tuple(
            (setting, column)
            for entry in get_list(own_facet, "keyColumns")
            if (setting := get_string(entry, "setting")) and (column := get_string(entry, "field"))
        ),
        description=get_string(run.job_facets, "documentation", "description"),
        target=get_string(action_facet, "target"),
        dependencies=get_strings(action_facet, "dependencies"),
        asserted_table=get_string(own_facet, "checks"),
        unresolved=unresolved,
        last_run=_summarize_last_run(last_run) if last_run else None,
    )
