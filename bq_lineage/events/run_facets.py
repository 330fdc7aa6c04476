"""Build the facets of a run."""

from collections.abc import Sequence

from bq_lineage import names
from bq_lineage.model import Dataset, Flow, Parent, PassThrough, Run, Tags, UnresolvedItem
from bq_lineage.spec import (
    POLICY_TAG_KEY,
    Facet,
    build_custom_facet_header,
    build_standard_facet_header,
    drop_none_values,
)

_PARENT_HEADER = build_standard_facet_header("ParentRunFacet", "1-2-0")
_NOMINAL_TIME_HEADER = build_standard_facet_header("NominalTimeRunFacet", "1-0-1")
_EXTERNAL_QUERY_HEADER = build_standard_facet_header("ExternalQueryRunFacet", "1-0-2")
_ERROR_MESSAGE_HEADER = build_standard_facet_header("ErrorMessageRunFacet", "1-0-1")
_EXTRACTION_ERROR_HEADER = build_standard_facet_header("ExtractionErrorRunFacet", "1-1-2")
_PIPELINES_RUN_HEADER = build_custom_facet_header("GcpBqPipelinesRunFacet")
_BQ_LINEAGE_HEADER = build_custom_facet_header("BqLineageRunFacet")
_TAGS_HEADERS = {
    owner: build_standard_facet_header(f"Tags{owner}Facet", "1-0-0") for owner in ("Run", "Job", "Dataset")
}

MAX_EXTRACTION_ERRORS = 100


def build_parent_facet(parent: Parent) -> Facet:
    return {**_PARENT_HEADER, **build_run_reference(parent), "root": build_run_reference(parent.root or parent)}


def build_run_reference(identity: Parent) -> Facet:
    return {"run": {"runId": identity.run_id}, "job": {"namespace": identity.namespace, "name": identity.name}}


def build_nominal_time_facet(start_time: str, end_time: str | None) -> Facet:
    if end_time is None:
        return {**_NOMINAL_TIME_HEADER, "nominalStartTime": start_time}
    return {**_NOMINAL_TIME_HEADER, "nominalStartTime": start_time, "nominalEndTime": end_time}


def build_external_query_facet(run: Run) -> Facet | None:
    """Return the id of the main job of `run`, or None if its project or location is unknown.

    The id contains the project that ran the job. The target's project would produce a broken link to the job.
    """
    if run.job_ids and run.project and run.location:
        query_id = f"{run.project}.{run.location.lower()}.{_get_main_job_id(run)}"
        return {**_EXTERNAL_QUERY_HEADER, "externalQueryId": query_id, "source": names.BIGQUERY_NAMESPACE}
    return None


def _get_main_job_id(run: Run) -> str:
    """Return the id of the last job of `run`, or of an assertion's first job, since its second only counts rows."""
    return run.job_ids[0 if run.action and run.action.type == "assertion" else -1]


def build_error_message_facet(message: str, language: str) -> Facet:
    return {**_ERROR_MESSAGE_HEADER, "message": message, "programmingLanguage": language}


def build_extraction_error_facet(unresolved: Sequence[UnresolvedItem], statement_count: int) -> Facet:
    failed_count = len({item.statement_index for item in unresolved})
    sorted_items = sorted(
        unresolved, key=lambda item: (item.level == "column", not item.is_invalid, item.is_pass_through)
    )
    errors = [
        drop_none_values(
            errorMessage=item.message,
            taskNumber=item.statement_index,
            line=item.line,
            level=item.level,
            column=item.column,
            passThrough=item.is_pass_through or None,
            invalid=item.is_invalid or None,
            unreferenced=item.is_unreferenced or None,
        )
        for item in sorted_items[:MAX_EXTRACTION_ERRORS]
    ]
    return {
        **_EXTRACTION_ERROR_HEADER,
        "totalTasks": max(statement_count, failed_count),
        "failedTasks": failed_count,
        "errors": errors,
    }


def build_pipelines_run_facet(run_type: str) -> Facet:
    return {**_PIPELINES_RUN_HEADER, "runType": run_type}


def build_tags_facet(owner: str, tags: Tags) -> Facet:
    """Return the tags facet of `owner`, which is `Run`, `Job` or `Dataset`. The three facets have the same members."""
    return {**_TAGS_HEADERS[owner], "tags": [{"key": key, "value": value, "source": "USER"} for key, value in tags]}


def list_policy_tag_entries(policy_tags: Tags) -> list[Facet]:
    """Return an entry of a dataset's tags facet for each pair of a column and a tag in `policy_tags`."""
    return [{"key": POLICY_TAG_KEY, "value": tag, "source": "USER", "field": column} for column, tag in policy_tags]


def build_bq_lineage_facet(run: Run) -> Facet:
    """Return the `bq_lineage` facet of a START event, with the project and location for Google's Data Lineage API.

    They are part of the event so that a stored event keeps its route.
    """
    project = run.project
    if run.action:
        project = names.split_table_name(run.action.target)[0]
    elif run.invocation:
        project = run.invocation.graph.default_project or project
    facet = dict(_BQ_LINEAGE_HEADER)
    if project:
        facet["project"] = project
    if run.location:
        facet["location"] = run.location.lower()
    if run.job_ids and not (run.project and run.location):
        facet["unqualifiedJobId"] = _get_main_job_id(run)
    return facet


def build_definition_members(run: Run) -> Facet:
    """Return the members of the final `bq_lineage` facet that describe the definition of `run`.

    The `explain` and `check` commands read them.
    """
    members: Facet = {"declared": True} if run.declared else {}
    if reads := run.other_reads:
        inputs = [dataset._asdict() for dataset in reads.inputs]
        members["otherReads"] = {"inputs": inputs, "fields": _list_read_fields(reads)}
    if action := run.action:
        members |= drop_none_values(
            target=action.target.name, file=action.file, checks=action.asserted_table and action.asserted_table.name
        )
        members["dependencies"] = _get_table_names(action.dependencies)
        if action.key_columns:
            members["keyColumns"] = [{"setting": setting, "field": column} for setting, column in action.key_columns]
        if config := action.incremental:
            members["incremental"] = drop_none_values(
                onSchemaChange=config.on_schema_change, protected=config.is_protected
            )
    elif run.invocation:
        graph = run.invocation.graph
        members["declarations"] = _get_table_names(graph.declarations)
        if graph.declared_policy_tags:
            members["declaredTags"] = {
                table.name: list_policy_tag_entries(policy_tags) for table, policy_tags in graph.declared_policy_tags
            }
        members["disabled"] = {
            action.target.name: _get_table_names(action.dependencies) for action in graph.actions if action.disabled
        }
    elif run.task:
        members |= drop_none_values(file=run.task.file)
    return members


def _get_table_names(tables: Sequence[Dataset]) -> list[str]:
    return [table.name for table in tables]


def build_evidence_members(flow: Flow) -> Facet:
    """Return the members that `flow` adds to the final `bq_lineage` facet."""
    members: Facet = {"evidence": flow.evidence}
    if flow.output is None:
        members["reads"] = _list_read_fields(flow)
        return members
    if flow.schema:
        members["schemaComplete"] = flow.schema.is_complete
    if flow.pass_throughs:
        members["passThrough"] = [_build_pass_through(pass_through) for pass_through in flow.pass_throughs]
        members["passThroughComplete"] = "*" not in flow.unresolved_columns
    return members


def _list_read_fields(flow: Flow) -> list[Facet]:
    sources = (*flow.row_sources, *(source for column in flow.columns for source in column.sources))
    fields = sorted({(*source.dataset, source.field) for source in sources})
    return [{"namespace": namespace, "name": name, "field": field} for namespace, name, field in fields]


def _build_pass_through(pass_through: PassThrough) -> Facet:
    source = pass_through.source
    return {
        **source.dataset._asdict(),
        "field": source.field,
        "outputField": pass_through.output_path,
        "except": list(pass_through.excluded_names),
        "subtype": source.subtype,
        "ambiguous": pass_through.is_ambiguous,
    }
