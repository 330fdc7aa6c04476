"""Convert a flow to the inputs and outputs of a run's START and final events."""

from typing import NamedTuple

from bq_lineage.events import dataset_facets, run_facets
from bq_lineage.model import Action, Flow
from bq_lineage.spec import Facet, parse_tags


class EventDatasets(NamedTuple):
    """The datasets of one flow. `inputs` and `outputs` have no facets, as in the START event."""

    inputs: list[Facet]
    outputs: list[Facet]
    outputs_with_facets: list[Facet]
    evidence_members: Facet
    """The members that the flow adds to the `bq_lineage` run facet."""


NO_DATASETS = EventDatasets([], [], [], {})


def build_event_datasets(flow: Flow, action: Action | None, is_write_complete: bool) -> EventDatasets:
    """Return the datasets of `flow`.

    Args:
        flow: The flow to convert.
        action: The Dataform action whose target is the output of `flow`, if there is one.
        is_write_complete: False if the write may not have happened.
    """
    inputs = [dataset_facets.build_dataset_reference(dataset) for dataset in flow.inputs]
    evidence_members = run_facets.build_evidence_members(flow)
    if flow.output is None:
        return EventDatasets(inputs, [], [], evidence_members)
    facets = {}
    if flow.schema and flow.schema.fields:
        schema_facet = dataset_facets.build_schema_facet(flow.schema, action)
        if flow.schema.is_complete:
            facets["schema"] = schema_facet
        else:  # DataHub would overwrite the table's stored schema with the incomplete one.
            evidence_members["partialSchema"] = {"fields": schema_facet["fields"]}
    if column_lineage_facet := dataset_facets.build_column_lineage_facet(flow):
        facets["columnLineage"] = column_lineage_facet
    if flow.kind:
        facets["datasetType"] = dataset_facets.build_dataset_type_facet(flow.kind)
    if flow.lifecycle_change and is_write_complete and flow.evidence != "possible":
        facets["lifecycleStateChange"] = dataset_facets.build_lifecycle_facet(flow)
    if description := (action and action.description) or flow.description:
        facets["documentation"] = dataset_facets.build_documentation_facet(description)
    if action and (action.tags or action.policy_tags):
        facets["tags"] = run_facets.build_tags_facet("Dataset", parse_tags(action.tags))
        facets["tags"]["tags"] += run_facets.list_policy_tag_entries(action.policy_tags)
    output = dataset_facets.build_dataset_reference(flow.output)
    return EventDatasets(inputs, [output], [{**output, "facets": facets} if facets else output], evidence_members)
