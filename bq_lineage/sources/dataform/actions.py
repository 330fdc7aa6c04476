"""Convert each type of action in a compiled graph or an execution graph to an `Action`."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from bq_lineage import names
from bq_lineage.model import Action, ActionQuery, Dataset, DatasetKind, IncrementalConfig
from bq_lineage.sources.dataform import proto, table_config
from bq_lineage.sources.dataform.executed_sql import replace_action_sql

ResolveTarget = Callable[[proto.TargetMessage], Dataset]

_TABLE_TYPE_BY_ENUM_NUMBER = {"1": "table", "2": "incremental", "3": "view", "4": "inline"}
_MAX_YAML_LENGTH = 2**18
_GRAPH_ELEMENT_TABLE = re.compile(r"^  `([^`\n]++)` AS ", re.MULTILINE)
_BUILT_TABLE_TYPES = ("table", "incremental", "view")
_EXECUTION_ACTION_TYPES = ("table", "operation", "assertion", "propertyGraph")


def build_actions(graph: proto.GraphMessage, resolve_target: ResolveTarget) -> Iterator[Action]:
    # An inline table of core 2.x is inlined into the queries that use it, and is never built.
    yield from (
        _convert_table(table, resolve_target) for table in graph.tables if get_table_type(table) in _BUILT_TABLE_TYPES
    )
    yield from (_convert_operation(operation, resolve_target) for operation in graph.operations)
    yield from (_convert_assertion(assertion, resolve_target) for assertion in graph.assertions)
    yield from (_build_action(notebook, resolve_target, type="notebook") for notebook in graph.notebooks)
    yield from (_convert_data_preparation(preparation, resolve_target) for preparation in graph.data_preparations)
    yield from (_convert_property_graph(definition, resolve_target) for definition in graph.property_graphs)
    yield from (
        _convert_execution_action(action, resolve_target) for action in graph.actions if not _find_unknown_type(action)
    )


def find_unknown_types(graph: proto.GraphMessage) -> Iterator[tuple[proto.TargetMessage, str]]:
    """Yield the target and type of each action that `build_actions` omits because its type is unknown."""
    for table in graph.tables:
        if get_table_type(table) not in (*_BUILT_TABLE_TYPES, "inline"):
            yield table.target, get_table_type(table)
    for action in graph.actions:
        if unknown_type := _find_unknown_type(action):
            yield action.target, unknown_type


def _find_unknown_type(action: proto.ExecutionActionMessage) -> str | None:
    if action.type not in _EXECUTION_ACTION_TYPES:
        return action.type or "unspecified"
    return action.table_type if action.table_type not in ("", *_BUILT_TABLE_TYPES) else None


def get_table_type(table: proto.TableMessage) -> str:
    """Return a type such as `table`, `view` or `incremental`. A graph has `type`, the newer `enumType`, or both."""
    return (table.type or _TABLE_TYPE_BY_ENUM_NUMBER.get(table.enum_type, table.enum_type)).lower() or "table"


def _resolve_unique_targets(
    targets: Iterable[proto.TargetMessage | None], resolve_target: ResolveTarget
) -> tuple[Dataset, ...]:
    return tuple(dict.fromkeys(resolve_target(target) for target in targets if target))


def _build_action(definition: proto.ActionMessage, resolve_target: ResolveTarget, **specific_fields: Any) -> Action:
    """Return an Action with the common fields of `definition`, overridden by `specific_fields`."""
    fields: dict[str, Any] = {
        "target": resolve_target(definition.target),
        "dependencies": _resolve_unique_targets(definition.dependency_targets, resolve_target),
        # A project compiled on Windows must have the same file paths.
        "file": definition.file_name.replace("\\", "/") or None,
        "tags": definition.tags,
        "disabled": definition.disabled,
    }
    if descriptor := definition.action_descriptor:
        fields["description"] = descriptor.description or None
        fields["column_descriptions"] = tuple(
            (".".join(column.path), column.description) for column in descriptor.columns if column.description
        )
        fields["policy_tags"] = table_config.list_policy_tags(definition)
    fields |= specific_fields
    # The compiler accepts a target with no dataset. It names an action, but cannot name a table.
    fields["outputs"] = tuple(output for output in fields.get("outputs", ()) if names.split_table_name(output)[1])
    return Action(**fields)


def _build_query(
    query: str, pre_operations: tuple[str, ...] = (), post_operations: tuple[str, ...] = ()
) -> ActionQuery | None:
    if not query.strip():
        return None
    return ActionQuery(query=query, pre_operations=pre_operations, post_operations=post_operations)


def _get_dataset_kind(table_type: str, materialized: bool) -> DatasetKind:
    if table_type != "view":
        return "table"
    return "materialized view" if materialized else "view"


def _convert_table(table: proto.TableMessage, resolve_target: ResolveTarget) -> Action:
    incremental_query = None
    is_incremental = get_table_type(table) == "incremental"
    if is_incremental:
        query = table.incremental_query or table.query
        if query and table.where:
            query = f"select * from ({query}\n) as subquery\nwhere {table.where}"
        incremental_query = _build_query(query, table.incremental_pre_ops, table.incremental_post_ops)
    return _build_action(
        table,
        resolve_target,
        type="table",
        kind=_get_dataset_kind(get_table_type(table), table.materialized),
        full_query=_build_query(table.query, table.pre_ops, table.post_ops),
        incremental_query=incremental_query,
        incremental=table_config.parse_incremental_config(table) if is_incremental else None,
        key_columns=tuple(table_config.list_key_columns(table, is_incremental=is_incremental)),
        outputs=(resolve_target(table.target),),
    )


def _convert_operation(operation: proto.OperationMessage, resolve_target: ResolveTarget) -> Action:
    outputs = (resolve_target(operation.target),) if operation.has_output else ()
    return _build_action(operation, resolve_target, type="operation", statements=operation.queries, outputs=outputs)


def _convert_assertion(assertion: proto.AssertionMessage, resolve_target: ResolveTarget) -> Action:
    asserted_table = resolve_target(assertion.parent_action) if assertion.parent_action else None
    return _build_action(
        assertion,
        resolve_target,
        type="assertion",
        full_query=_build_query(assertion.query),
        asserted_table=asserted_table,
    )


def _convert_data_preparation(preparation: proto.DataPreparationMessage, resolve_target: ResolveTarget) -> Action:
    return _build_action(
        preparation,
        resolve_target,
        type="dataPreparation",
        kind="table",
        full_query=_build_query(preparation.query),
        incremental_query=_build_query(preparation.query) if preparation.load.keys() - {"replace"} else None,
        outputs=_resolve_unique_targets(
            (*(preparation.targets or (preparation.target,)), preparation.error_table), resolve_target
        ),
        sources=_parse_preparation_sources(preparation.data_preparation_yaml, resolve_target(preparation.target)),
    )


def _parse_preparation_sources(yaml_text: str, target: Dataset) -> tuple[Dataset, ...]:
    """Return the source tables of the nodes in `yaml_text`. Their project and dataset default to those of `target`.

    The format is not published, so unexpected YAML returns no tables, and the action's dependencies are used instead.
    """
    if not 0 < len(yaml_text) <= _MAX_YAML_LENGTH:
        return ()
    import yaml

    project, dataset, _ = names.split_table_name(target)
    try:
        # BaseLoader reads every scalar as a string, so a table can be named 2027 or `on`.
        nodes = yaml.load(yaml_text, yaml.BaseLoader)["nodes"]
        tables = [node["source"]["table"] for node in nodes if "table" in node["source"]]
        table_refs = [
            (table.get("project") or project, table.get("dataset") or dataset, table["table"]) for table in tables
        ]
    except (yaml.YAMLError, RecursionError, ValueError, KeyError, TypeError, AttributeError):
        return ()
    valid_refs = (table_ref for table_ref in table_refs if all(isinstance(part, str) for part in table_ref))
    return tuple(dict.fromkeys(names.make_table_dataset(*table_ref) for table_ref in valid_refs))


def _convert_property_graph(definition: proto.PropertyGraphMessage, resolve_target: ResolveTarget) -> Action:
    target = resolve_target(definition.target)
    statement = f"CREATE OR REPLACE PROPERTY GRAPH `{target.name}` {definition.graph_body}"
    elements = (*definition.entities, *definition.relationships, *definition.nodes, *definition.edges)
    return _build_action(
        definition,
        resolve_target,
        type="propertyGraph",
        statements=(statement,) if definition.graph_body else (),
        outputs=(target,),
        sources=_resolve_unique_targets((element.data_source for element in elements), resolve_target),
        description=definition.description or None,
    )


def _convert_execution_action(action: proto.ExecutionActionMessage, resolve_target: ResolveTarget) -> Action:
    """Convert `action`. An execution graph has only complete statements, so other fields are derived from their SQL."""
    target = resolve_target(action.target)
    # The tasks of an action that is compiled at run time are placeholders with an empty query.
    statements = () if action.jit_code else tuple(task.statement for task in action.tasks if task.statement)
    fields: dict[str, Any] = {"outputs": (target,)}
    if action.type == "table":
        prefix = f"create or replace materialized view `{target.name}`"
        fields["kind"] = _get_dataset_kind(action.table_type, any(prefix in task.statement for task in action.tasks))
        fields["incremental"] = IncrementalConfig(None, False) if action.table_type == "incremental" else None
    elif action.type == "assertion" or (action.type == "operation" and not _has_output(action, target)):
        fields = {}
    elif action.type == "propertyGraph":
        tables = _GRAPH_ELEMENT_TABLE.findall("".join(statements))
        fields["sources"] = tuple(dict.fromkeys(Dataset(names.BIGQUERY_NAMESPACE, table) for table in tables))
    disabled = not (action.tasks or action.jit_code)
    converted = _build_action(action, resolve_target, type=action.type, disabled=disabled, **fields)
    return replace_action_sql(converted, statements) if statements else converted


def _has_output(operation: proto.ExecutionActionMessage, target: Dataset) -> bool:
    """Before CLI 3.5 an execution graph omits `hasOutput`, but the SQL can only use `self()` if it was set."""
    if operation.has_output is not None:
        return operation.has_output
    return any(f"`{target.name}`" in task.statement for task in operation.tasks)
