"""Add `schema` facets to a final event's inputs. Marquez drops a column edge whose input column is in no schema."""

from bq_lineage.events.dataset_facets import build_schema_facet
from bq_lineage.model import Action, DataformGraph, Dataset, Flow, Run, Schema
from bq_lineage.spec import Facet

_MAX_CACHED_FACETS = 2048


class InputSchemaBuilder:
    """Builds the facet of each input once, because many runs read the same tables."""

    def __init__(self) -> None:
        self._graph: DataformGraph | None = None
        self._actions_by_target: dict[Dataset, Action] = {}
        self._cache: dict[Dataset, tuple[Schema, Action | None, Facet]] = {}

    def add_schemas(self, run: Run, flow: Flow, inputs: list[Facet]) -> list[Facet]:
        """Return `inputs`, which correspond to `flow.inputs`, with each complete schema in `run.input_schemas`."""
        graph = run.invocation.graph if run.invocation else None
        if graph and graph is not self._graph:
            self._graph = graph
            self._actions_by_target = {action.target: action for action in graph.actions}
        actions_by_target = self._actions_by_target if graph else {}
        return [
            {**entry, "facets": self._get_facets(dataset, schema, actions_by_target.get(dataset))}
            if (schema := run.input_schemas.get(dataset)) and schema.is_complete and schema.fields
            else entry
            for dataset, entry in zip(flow.inputs, inputs, strict=True)
        ]

    def _get_facets(self, dataset: Dataset, schema: Schema, writer: Action | None) -> Facet:
        cache_entry = self._cache.get(dataset)
        if cache_entry is None or cache_entry[0] is not schema or cache_entry[1] is not writer:
            if len(self._cache) >= _MAX_CACHED_FACETS:
                self._cache.clear()
            # DataHub overwrites a stored schema, so this one must have the column descriptions of `writer` too.
            cache_entry = self._cache[dataset] = schema, writer, {"schema": build_schema_facet(schema, writer)}
        return cache_entry[2]
