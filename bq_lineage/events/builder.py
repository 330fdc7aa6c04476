"""Assemble a run's ids, facets and datasets into OpenLineage events."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple, get_args

from bq_lineage import names
from bq_lineage.errors import InvalidArgumentError
from bq_lineage.events import dataset_facets, ids, job_facets, run_facets
from bq_lineage.events.datasets import NO_DATASETS, EventDatasets, build_event_datasets
from bq_lineage.events.input_schemas import InputSchemaBuilder
from bq_lineage.events.processing_engine import build_processing_engine_facet
from bq_lineage.events.stored import StoredRunIdConverter, add_tags, upgrade_event
from bq_lineage.events.uuid7 import convert_to_uuid7, get_invocation_start_time
from bq_lineage.masking.credentials import is_secret_name, mask_values
from bq_lineage.masking.events import mask_event
from bq_lineage.masking.known_names import iter_run_names
from bq_lineage.masking.modes import MaskingMode, mask_error, mask_sql, mask_tags
from bq_lineage.model import Dataset, Event, Flow, Invocation, Parent, Run, RunIdVersion, RunStatus, Tags, Task
from bq_lineage.spec import EVENT_SCHEMA_URL, Facet, parse_tags
from bq_lineage.version import PRODUCER

_MAX_CACHED_FLOWS = 2048
_USER_FACET_HEADER = {"_producer": PRODUCER, "_schemaURL": EVENT_SCHEMA_URL.replace("RunEvent", "RunFacet")}


class _EventFacets(NamedTuple):
    run: dict[str, Facet]
    """The run facets of both events."""
    final_run: dict[str, Facet]
    """The run facets that only the final event has."""
    job: dict[str, Facet]


class LineagePayloadBuilder:
    """Builds events from runs. It does no I/O and reads no clock, so its output is deterministic.

    Events share facet objects, so copy a facet before you modify it.

    Args:
        sql: The masking mode. The default is `secrets` for Dataform SQL and `literals` for all other SQL.
        origin: The source type in the `gcp_lineage` facet. Google bills any type other than `CUSTOM` at a higher rate.
        parent: The parent of all runs, such as an orchestrator's task.
        tags: `(key, value)` pairs to add to every run and job.
        run_id_version: The UUID version of run ids, 5 or 7. The id of `parent` is never changed.
    """

    def __init__(
        self,
        sql: MaskingMode | None = None,
        origin: str = "CUSTOM",
        parent: Parent | None = None,
        tags: Tags = (),
        run_id_version: RunIdVersion = 5,
    ) -> None:
        if run_id_version not in get_args(RunIdVersion):
            raise InvalidArgumentError("run_id_version", run_id_version, "must be 5 or 7")
        self._run_id_version = run_id_version
        self._stored_id_converter = StoredRunIdConverter()
        self._input_schema_builder = InputSchemaBuilder()
        self._masking_mode = sql
        self._origin = origin
        self._parent = parent
        self._tags = mask_tags(tags, sql)
        self._datasets_by_flow_id: dict[int, tuple[Flow, EventDatasets]] = {}

    def build(self, run: Run | Event) -> list[Event]:
        """Return the START and final events of `run`, followed by the same pair for each of its child runs.

        If `run` is a stored event, it is only masked, tagged and given run ids of the requested version.
        """
        if isinstance(run, dict):
            event = add_tags(upgrade_event(mask_event(run, self._masking_mode)), self._tags)
            return [self._stored_id_converter.convert_event(event) if self._run_id_version == 7 else event]
        primary_flow, child_flows = _split_flows(run)
        uuid5_identity = ids.identify_run(run)
        identity = self._apply_id_version(uuid5_identity, run, None if run.action else run.invocation)
        parent = self._resolve_parent(run)
        shared_facets = self._build_shared_facets(run)
        primary_facets = self._build_primary_facets(run, identity, shared_facets)
        if omitted_outputs := _find_omitted_outputs(run, child_flows):
            child_identities = (ids.identify_child_run(uuid5_identity, output) for output in omitted_outputs)
            references = [
                run_facets.build_run_reference(self._apply_id_version(child, run)) for child in child_identities
            ]
            facet = primary_facets.final_run.get("bq_lineage") or shared_facets.run["bq_lineage"]
            primary_facets.final_run["bq_lineage"] = {**facet, "omittedRuns": references}
        events = self._build_event_pair(run, identity, parent, primary_flow, run.status, primary_facets)
        if not child_flows:
            return events
        child_parent = _inherit_root(identity, parent)
        # Marquez stores a job as PARENT.JOB, and creates a second parent for a facet that has the job's own name.
        # Other catalogs require the job's own name, so the child runs name the grandparent instead.
        if parent and not identity.name.startswith(f"{parent.name}."):
            child_parent = parent
            facet = {**shared_facets.run["bq_lineage"], "partOf": run_facets.build_run_reference(identity)}
            shared_facets = shared_facets._replace(run={**shared_facets.run, "bq_lineage": facet})
        for flow in child_flows:
            assert flow.output is not None
            child_identity = self._apply_id_version(ids.identify_child_run(uuid5_identity, flow.output), run)
            gcp_lineage = self._build_gcp_lineage_facet(names.format_dataset(flow.output), shared_facets)
            child_facets = shared_facets._replace(job={**shared_facets.job, "gcp_lineage": gcp_lineage})
            # Writes that child jobs committed are complete, even if the parent job failed later.
            status = "COMPLETE" if flow.evidence == "job" else run.status
            events += self._build_event_pair(run, child_identity, child_parent, flow, status, child_facets)
        return events

    def mask_statements(self, run: Run, statements: Sequence[str]) -> str | None:
        """Return `statements` as the `sql` facet of `run` would contain them, or None if SQL is omitted."""
        mode = self._masking_mode or ("secrets" if run.action else "literals")
        return mask_sql(self._mask_secret_variables(run, ";\n".join(statements)), mode)

    def build_start_event(self, run: Run) -> Event:
        """Return only the START event, for a `run` that is still in progress."""
        return self.build(run)[0]

    def _apply_id_version(self, identity: Parent, run: Run, invocation: Invocation | None = None) -> Parent:
        """Return `identity` with a run id of the requested version, for the start of `invocation` or else of `run`."""
        if self._run_id_version == 5:
            return identity
        return convert_to_uuid7(identity, (invocation and get_invocation_start_time(invocation)) or run.start_time)

    def _resolve_parent(self, run: Run) -> Parent | None:
        parent = self._parent
        if isinstance(run.parent, Task):
            parent = _inherit_root(self._apply_id_version(ids.identify_task(run.parent), run), parent)
        elif run.parent is not None:
            parent = run.parent
        if run.action and run.invocation and run.invocation.id:
            identity = self._apply_id_version(ids.identify_invocation(run.invocation), run, run.invocation)
            parent = _inherit_root(identity, parent)
        return parent

    def _build_shared_facets(self, run: Run) -> _EventFacets:
        """Return the facets that `run` shares with its child runs."""
        facets = _EventFacets({"bq_lineage": run_facets.build_bq_lineage_facet(run)}, {}, {})
        tags = self._tags
        if run.task:
            facets.job["jobType"] = job_facets.build_job_type_facet(run.task.integration, run.task.type)
        elif run.invocation:
            facets.run["gcp_bq_pipelines_run"] = run_facets.build_pipelines_run_facet(run.invocation.run_type)
            file_path = run.action.file if run.action else None
            if location_facet := job_facets.build_source_code_location_facet(run.invocation, file_path):
                facets.job["sourceCodeLocation"] = location_facet
            job_type = "ACTION" if run.action else "WORKFLOW"
            facets.job["jobType"] = job_facets.build_job_type_facet("BIGQUERY_PIPELINES", job_type)
            tags += parse_tags(run.action.tags) if run.action else ()
        else:
            facets.job["jobType"] = job_facets.build_job_type_facet("BIGQUERY", ids.get_job_type(run))
        facets.run["processing_engine"] = build_processing_engine_facet(
            facets.job["jobType"]["integration"], run.invocation.graph.core_version if run.invocation else None
        )
        if tags:
            tags = tuple(dict(tags).items())  # an action's tag overrides the builder's tag with the same key
            facets.run["tags"] = run_facets.build_tags_facet("Run", tags)
            facets.job["tags"] = run_facets.build_tags_facet("Job", tags)
        if external_query_facet := run_facets.build_external_query_facet(run):
            facets.final_run["externalQuery"] = external_query_facet
        if run.status == "FAIL":
            message = mask_error(
                self._mask_secret_variables(run, run.error or "No error text was recorded."),
                self._masking_mode or "literals",
                "\n".join(run.statements),
                # The message of a Python exception is already filtered, with the words of the code that raised it.
                None if run.task and not run.statements else iter_run_names(run),
            )
            language = "python" if run.task and not run.statements else "sql"
            facets.final_run["errorMessage"] = run_facets.build_error_message_facet(message, language)
        return facets

    def _build_primary_facets(self, run: Run, identity: Parent, shared_facets: _EventFacets) -> _EventFacets:
        """Return `shared_facets` together with the facets that `run` has and its child runs do not."""
        facets = _EventFacets(shared_facets.run, dict(shared_facets.final_run), dict(shared_facets.job))
        if run.statements and (query := self.mask_statements(run, run.statements)):
            dialect = run.task.dialect if run.task else names.BIGQUERY_NAMESPACE
            facets.job["sql"] = job_facets.build_sql_facet(query, dialect)
        display_name = identity.name
        if run.action and run.invocation:
            display_name = f"BigQuery Pipelines action {run.action.target.name}"
            core_version = run.invocation.graph.core_version
            facets.job["gcp_bq_pipelines_job"] = job_facets.build_pipelines_job_facet(run.action, core_version)
            if run.action.description:
                facets.job["documentation"] = job_facets.build_documentation_facet(run.action.description)
        facets.job["gcp_lineage"] = self._build_gcp_lineage_facet(display_name, shared_facets)
        if run.unresolved:
            error_facet = run_facets.build_extraction_error_facet(run.unresolved, run.statement_count)
            facets.final_run["extractionError"] = error_facet
        if run.task:
            facets.final_run.update({name: {**_USER_FACET_HEADER, **facet} for name, facet in run.task.facets.items()})
        if definition_members := run_facets.build_definition_members(run):
            facets.final_run["bq_lineage"] = {**shared_facets.run["bq_lineage"], **definition_members}
        return facets

    def _build_gcp_lineage_facet(self, display_name: str, shared_facets: _EventFacets) -> Facet:
        return job_facets.build_gcp_lineage_facet(display_name, self._origin, shared_facets.run["bq_lineage"])

    def _mask_secret_variables(self, run: Run, text: str) -> str:
        """Mask the values of secret Dataform variables in `text`. Compilation inlines them without their names."""
        if run.invocation is None or self._masking_mode == "verbatim":
            return text
        return mask_values(text, [value for name, value in run.invocation.graph.variables if is_secret_name(name)])

    def _build_event_pair(
        self,
        run: Run,
        identity: Parent,
        parent: Parent | None,
        flow: Flow | None,
        status: RunStatus,
        facets: _EventFacets,
    ) -> list[Event]:
        """Return the START event and the final event, of type `status`, for one `flow` of `run`."""
        start_time = _format_timestamp(run.start_time)
        end_time = _format_timestamp(run.end_time)
        datasets = self._get_datasets(run, flow, status) if flow else NO_DATASETS
        start_facets = {**facets.run, "nominalTime": run_facets.build_nominal_time_facet(start_time, None)}
        if parent:
            start_facets["parent"] = run_facets.build_parent_facet(parent)
        final_facets = {
            **start_facets,
            **facets.final_run,
            "nominalTime": run_facets.build_nominal_time_facet(start_time, end_time),
        }
        final_facets["bq_lineage"] = {**final_facets["bq_lineage"], **datasets.evidence_members}
        if status != "FAIL":
            final_facets.pop("errorMessage", None)
        final_inputs = datasets.inputs
        final_outputs = datasets.outputs_with_facets
        if flow and run.action and run.action.type == "assertion":
            final_inputs = _add_assertion_result(run, final_inputs)
        if flow and run.input_schemas:
            final_inputs = self._input_schema_builder.add_schemas(run, flow, final_inputs)
        for dataset, statistics in run.output_statistics:
            if flow and dataset == flow.output:
                statistics_facet = dataset_facets.build_output_statistics_facet(statistics)
                final_outputs = [{**final_outputs[0], "outputFacets": {"outputStatistics": statistics_facet}}]
        return [
            _build_event("START", start_time, identity, start_facets, facets.job, datasets.inputs, datasets.outputs),
            _build_event(status, end_time, identity, final_facets, facets.job, final_inputs, final_outputs),
        ]

    def _get_datasets(self, run: Run, flow: Flow, status: RunStatus) -> EventDatasets:
        if run.action or run.task:
            action = run.action if run.action and run.action.target == flow.output else None
            return build_event_datasets(flow, action, is_write_complete=status == "COMPLETE")
        # Jobs with the same SQL fingerprint share one Flow object. The cache references it, so its id is not reused.
        cache_entry = self._datasets_by_flow_id.get(id(flow))
        if cache_entry is None:
            if len(self._datasets_by_flow_id) >= _MAX_CACHED_FLOWS:
                self._datasets_by_flow_id.clear()
            cache_entry = flow, build_event_datasets(flow, None, is_write_complete=True)
            self._datasets_by_flow_id[id(flow)] = cache_entry
        return cache_entry[1]


def _split_flows(run: Run) -> tuple[Flow | None, tuple[Flow, ...]]:
    """Return the flow for the events of `run` itself, and the flows for its child runs.

    Consumers link every input of an event to every output, so an event has at most one flow.
    """
    if len(run.flows) == 1:
        return run.flows[0], ()
    target = run.action.target if run.action else None
    primary_flow = next((flow for flow in run.flows if flow.output == target), None)
    return primary_flow, tuple(flow for flow in run.flows if flow is not primary_flow and flow.output)


def _find_omitted_outputs(run: Run, child_flows: tuple[Flow, ...]) -> list[Dataset]:
    """Return the outputs that would have a child run according to the SQL of `run`, but certainly have none."""
    if len(run.planned_flows) < 2 or run.status != "COMPLETE" or any(item.level != "column" for item in run.unresolved):
        return []
    child_outputs = {flow.output for flow in child_flows}
    _, planned_child_flows = _split_flows(run.replace(flows=run.planned_flows))
    return [flow.output for flow in planned_child_flows if flow.output and flow.output not in child_outputs]


def _inherit_root(identity: Parent, parent: Parent | None) -> Parent:
    """Return `identity` with the root run of `parent` as its root."""
    return identity._replace(root=parent.root or parent) if parent else identity


def _add_assertion_result(run: Run, inputs: list[Facet]) -> list[Facet]:
    """Return `inputs` with the assertion's result on the asserted table, or on all inputs if there is none."""
    assert run.action is not None
    facet = dataset_facets.build_assertions_facet(run, names.get_short_name(run.action.target))
    if facet is None:
        return inputs
    asserted_table = run.action.asserted_table
    asserted_inputs = [dataset_facets.build_dataset_reference(asserted_table)] if asserted_table else inputs
    return [
        {**dataset, "inputFacets": {"dataQualityAssertions": facet}} if dataset in asserted_inputs else dataset
        for dataset in inputs
    ]


def _format_timestamp(timestamp: datetime) -> str:
    return timestamp.astimezone(UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


def _build_event(
    event_type: str,
    event_time: str,
    identity: Parent,
    run_facets_by_name: dict[str, Facet],
    job_facets_by_name: dict[str, Facet],
    inputs: list[Facet],
    outputs: list[Facet],
) -> Event:
    return {
        "eventType": event_type,
        "eventTime": event_time,
        "run": {"runId": identity.run_id, "facets": run_facets_by_name},
        "job": {"namespace": identity.namespace, "name": identity.name, "facets": dict(job_facets_by_name)},
        "inputs": list(inputs),
        "outputs": list(outputs),
        "producer": PRODUCER,
        "schemaURL": EVENT_SCHEMA_URL,
    }
