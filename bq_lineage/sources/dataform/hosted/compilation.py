"""Convert a hosted compilation result to a `DataformGraph`, through the JSON format of `dataform compile`."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from bq_lineage.model import DataformGraph, Dataset
from bq_lineage.sources.dataform import proto
from bq_lineage.sources.dataform.graph import TargetResolver, build_graph

_CLI_LIST_BY_ACTION_TYPE = {
    "relation": "tables",
    "operations": "operations",
    "assertion": "assertions",
    "notebook": "notebooks",
    "dataPreparation": "dataPreparations",
    "propertyGraph": "propertyGraphs",
    "declaration": "declarations",
}
_UNSPECIFIED_RELATION_TYPE = "RELATION_TYPE_UNSPECIFIED"
_CLI_TYPE_BY_RELATION_TYPE = {
    _UNSPECIFIED_RELATION_TYPE: "table",
    "TABLE": "table",
    "VIEW": "view",
    "MATERIALIZED_VIEW": "view",
    "INCREMENTAL_TABLE": "incremental",
}
_COMMON_ACTION_FIELDS = {"target", "canonicalTarget", "filePath", "internalMetadata"}
_CLI_FIELD_BY_API_FIELD = {
    "filePath": "fileName",
    "relationDescriptor": "actionDescriptor",
    "selectQuery": "query",
    "preOperations": "preOps",
    "postOperations": "postOps",
    "incrementalSelectQuery": "incrementalQuery",
    "incrementalPreOperations": "incrementalPreOps",
    "incrementalPostOperations": "incrementalPostOps",
    "refreshDisabled": "protected",
    "uniqueKeyParts": "uniqueKey",
    "contentsYaml": "dataPreparationYaml",
    "nodes": "entities",
    "edges": "relationships",
}


class CompilationResult(NamedTuple):
    graph: DataformGraph
    resolver: TargetResolver
    unknown_kinds: Mapping[Dataset, str]
    """The kind of each action that `graph` omits because this release does not know that kind."""
    commit: str | None = None
    protected_tables: frozenset[Dataset] = frozenset()
    """The incremental tables that a full refresh does not rebuild."""


def resolve_action_target(action: Mapping[str, Any], resolver: TargetResolver) -> Dataset:
    """Return the dataset of `action`, a CompilationResultAction or a WorkflowInvocationAction."""
    return resolver.resolve_target(proto.TargetMessage.model_validate({"name": "", **action.get("target", {})}))


def parse_compilation_result(
    result: Mapping[str, Any], actions: list[dict[str, Any]], job_project: str
) -> CompilationResult:
    """Parse a CompilationResult and its CompilationResultActions. Unit tests are omitted."""
    action_lists = defaultdict(list)
    unknown_actions = []
    for action in actions:
        if kind := _find_unknown_kind(action):
            unknown_actions.append((action, kind))
            continue
        for action_type in action.keys() & _CLI_LIST_BY_ACTION_TYPE.keys():
            action_lists[_CLI_LIST_BY_ACTION_TYPE[action_type]].append(
                _convert_to_cli_format({**action, **action[action_type]})
            )
    message = proto.GraphMessage.model_validate(
        {
            **action_lists,
            "projectConfig": result.get("codeCompilationConfig"),
            "dataformCoreVersion": result.get("dataformCoreVersion"),
        }
    )
    resolver = TargetResolver(message, job_project, result.get("name", ""))
    return CompilationResult(
        graph=build_graph(message, resolver),
        resolver=resolver,
        unknown_kinds={resolve_action_target(action, resolver): kind for action, kind in unknown_actions},
        commit=result.get("resolvedGitCommitSha"),
        protected_tables=frozenset(
            resolver.resolve_target(table.target) for table in message.tables if table.protected
        ),
    )


def _find_unknown_kind(action: Mapping[str, Any]) -> str | None:
    """Return the `oneof` member or the relation type of `action` if this release does not know it."""
    if action.keys() & {*_CLI_LIST_BY_ACTION_TYPE, "bigqueryUnitTest"}:
        relation_type = str(action.get("relation", {}).get("relationType", _UNSPECIFIED_RELATION_TYPE))
        return None if relation_type in _CLI_TYPE_BY_RELATION_TYPE else relation_type
    return ", ".join(sorted(action.keys() - _COMMON_ACTION_FIELDS)) or "unspecified"


def _convert_to_cli_format(action: dict[str, Any]) -> dict[str, Any]:
    fields = action | action.get("incrementalTableConfig", {}) | action.get("contentsSql", {})
    return {_CLI_FIELD_BY_API_FIELD.get(key, key): value for key, value in fields.items()} | {
        "type": _CLI_TYPE_BY_RELATION_TYPE[fields.get("relationType", _UNSPECIFIED_RELATION_TYPE)],
        "materialized": fields.get("relationType") == "MATERIALIZED_VIEW",
        "bigquery": {"partitionBy": fields.get("partitionExpression"), "clusterBy": fields.get("clusterExpressions")},
        "onSchemaChange": "",  # The API does not report it.
        "errorTable": fields.get("errorTable", {}).get("target"),
    }
