"""Build a `DataformGraph` from a compiled graph, an execution graph or a project directory."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pydantic.alias_generators import to_camel

from bq_lineage import names
from bq_lineage.errors import LineageError
from bq_lineage.model import DataformGraph, Dataset
from bq_lineage.sources.dataform import proto
from bq_lineage.sources.dataform.actions import build_actions, find_unknown_types, get_table_type
from bq_lineage.sources.dataform.compiler import compile_project
from bq_lineage.sources.dataform.document import MAX_GRAPH_BYTES, DataformDocument, find_document, validate_document
from bq_lineage.sources.dataform.executed_sql import is_full_rebuild
from bq_lineage.sources.dataform.results import format_unknown_kind
from bq_lineage.sources.dataform.table_config import list_policy_tags
from bq_lineage.sources.files import StrPath, get_display_name, read_text
from bq_lineage.tally import Tally

_COMPILE_ADVICE = "Save the output of `dataform compile --json`, or pass the project directory."
_KNOWN_LISTS = {*map(to_camel, proto.GraphMessage.model_fields), "tests", "targetAliases"}
_MAX_FILE_NAMES_IN_ERROR = 3


class ParsedGraph(NamedTuple):
    """A graph, with the execution settings that its file contains."""

    graph: DataformGraph
    is_incremental_by_target: Mapping[Dataset, bool]
    """Whether an incremental table runs its incremental query, for the tables where that is known."""
    emits_lineage: bool
    """Whether Dataform is configured to send its own lineage events."""
    unreadable: Mapping[Dataset, str]
    """An error message for each action of an unknown kind. `graph` omits these actions."""
    is_version_3_5: bool
    """Whether core 3.5 or later compiled the graph, or CLI 3.5 or later built the execution graph."""

    @property
    def action_names(self) -> set[str]:
        """Each action's name as the CLI prints it."""
        targets = (*(action.target for action in self.graph.actions), *self.unreadable)
        return set(map(names.get_short_name, targets))


class TargetResolver:
    """Converts the targets of `message` to datasets. `project` is the default if `message` specifies none."""

    def __init__(self, message: proto.GraphMessage, project: str | None, source_name: str) -> None:
        config = message.project_config
        self.default_project = _append_suffix(config.default_database, config.database_suffix) or project
        self.default_dataset = _append_suffix(config.default_schema, config.schema_suffix)
        operations = (*message.operations, *(action for action in message.actions if action.type == "operation"))
        self._operation_names = {(operation.target.dataset, operation.target.name) for operation in operations}
        self._source_name = source_name

    def resolve_target(self, target: proto.TargetMessage) -> Dataset:
        project = target.database or self.default_project
        dataset = target.dataset or self.default_dataset or ""
        if not project:
            raise LineageError(
                f"{self._source_name}: the graph specifies no project for its tables. "
                "Set --project to the project that the jobs run in."
            )
        if (dataset, target.name) in self._operation_names:  # not a table name, so `$` and `@` start no decorator
            return Dataset(names.BIGQUERY_NAMESPACE, f"{project}.{dataset}.{target.name}")
        return names.make_table_dataset(project, dataset, target.name)


def build_graph(message: proto.GraphMessage, resolver: TargetResolver) -> DataformGraph:
    """Convert `message`, from the CLI or from hosted Dataform. Actions of an unknown type are omitted."""
    config = message.project_config
    declared_targets = (*(declaration.target for declaration in message.declarations), *message.declaration_targets)
    return DataformGraph(
        actions=tuple(build_actions(message, resolver.resolve_target)),
        declarations=tuple(dict.fromkeys(map(resolver.resolve_target, declared_targets))),
        declared_policy_tags=tuple(
            (resolver.resolve_target(declaration.target), policy_tags)
            for declaration in message.declarations
            if (policy_tags := list_policy_tags(declaration))
        ),
        default_project=resolver.default_project,
        default_dataset=resolver.default_dataset,
        location=config.default_location or None,
        core_version=message.dataform_core_version or None,
        variables=tuple(sorted((key, str(value)) for key, value in config.vars.items())),
    )


def get_workflow_name(graph: DataformGraph) -> str:
    """Return the job name of a CLI parent run, `project.dataset`. An action's job name has three parts."""
    project = graph.default_project or min(
        (names.split_table_name(action.target)[0] for action in graph.actions), default=None
    )
    return ".".join(filter(None, (project, graph.default_dataset))) or "dataform"


def read_graph(path: StrPath, *, project: str | None = None, tally: Tally | None = None) -> DataformGraph:
    """Return only the graph of `parse_graph_source`, and record each action of an unknown kind in `tally`."""
    parsed_graph = parse_graph_source(path, project=project)
    for message in parsed_graph.unreadable.values():
        (tally or Tally()).record_invalid(get_display_name(path), message)
    return parsed_graph.graph


def parse_graph_source(path: StrPath, *, project: str | None = None) -> ParsedGraph:
    """Read a graph file, or compile a project directory. `project` is the default if the graph specifies none."""
    text = compile_project(path) if os.path.isdir(path) else read_text(path, MAX_GRAPH_BYTES)
    return parse_graph(text, get_display_name(path), project=project)


def parse_graph(
    text: str, source_name: str, *, project: str | None, full_refresh: bool = False, override_protected: bool = False
) -> ParsedGraph:
    """Parse the JSON in `text`. `full_refresh` and `override_protected` are the run's options of the same names."""
    message, document = _parse_graph_message(text, source_name)
    resolver = TargetResolver(message, project, source_name)
    resolve_target = resolver.resolve_target
    graph = build_graph(message, resolver)
    for target, count in Counter(action.target for action in graph.actions).most_common(1):
        if count > 1:
            raise LineageError(f"{source_name}: {count} actions have the target {target.name}. {_COMPILE_ADVICE}")
    is_incremental_by_target = {}
    for action in message.actions:
        if action.table_type == "incremental" and action.tasks and not action.jit_code:
            target = resolve_target(action.target)
            is_incremental_by_target[target] = not is_full_rebuild(target, (task.statement for task in action.tasks))
    if full_refresh:
        is_incremental_by_target |= {
            resolve_target(table.target): False
            for table in message.tables
            if get_table_type(table) == "incremental" and (override_protected or not table.protected)
        }
    unreadable = {
        resolve_target(target): format_unknown_kind(resolve_target(target), kind)
        for target, kind in (*find_unknown_types(message), *_find_unknown_lists(document.data, source_name))
    }
    core_version = tuple(map(int, re.findall(r"\d{1,9}", message.dataform_core_version)))
    return ParsedGraph(
        graph=graph,
        is_incremental_by_target=is_incremental_by_target,
        emits_lineage=bool(message.project_config.lineage_enabled),
        unreadable=unreadable,
        is_version_3_5=core_version >= (3, 5) or "overrideProtected" in message.run_config,
    )


def _find_unknown_lists(data: dict[str, Any], source_name: str) -> Iterator[tuple[proto.TargetMessage, str]]:
    """Yield the target and list name of each action in a top-level list that this release does not know."""
    for key, items in data.items():
        if isinstance(items, list) and key not in _KNOWN_LISTS and to_camel(key) not in _KNOWN_LISTS:
            for item in items:
                if isinstance(item, dict) and isinstance(item.get("target"), dict):
                    target_document = DataformDocument("graph", item["target"])
                    yield validate_document(proto.TargetMessage, target_document, source_name), key


def _append_suffix(name: str, suffix: str) -> str | None:
    return f"{name}_{suffix}" if name and suffix else name or None


def _parse_graph_message(text: str, source_name: str) -> tuple[proto.GraphMessage, DataformDocument]:
    document = find_document(text, source_name)
    if document is None or document.kind != "graph":
        raise LineageError(f"{source_name}: {_describe_non_graph(text, document)}")
    if errors := validate_document(proto.CompilationMessage, document, source_name).graph_errors.compilation_errors:
        file_names = list(dict.fromkeys(error.file_name for error in errors if error.file_name))
        file_list = f" in {', '.join(file_names[:_MAX_FILE_NAMES_IN_ERROR])}" if file_names else ""
        if len(file_names) > _MAX_FILE_NAMES_IN_ERROR:
            file_list += " and more"
        raise LineageError(
            f"{source_name}: the project has compile errors{file_list}. Run `dataform compile` to see and fix them."
        )
    message = validate_document(proto.GraphMessage, document, source_name)
    if message.project_config.warehouse not in ("bigquery", ""):
        raise LineageError(f"{source_name}: the project's warehouse is not BigQuery, the only supported warehouse.")
    return message, document


def _describe_non_graph(text: str, document: DataformDocument | None) -> str:
    """Return an error message that states what `text` contains instead of a graph, and the fix."""
    if document or "Running..." in text:
        return (
            "contains the results of a run, not a graph. "
            "Pass the graph or the project directory as the source, and this file with --results."
        )
    if re.search(r"Compiled \d+ action", text):
        return f"is the summary that `dataform compile` prints without --json. {_COMPILE_ADVICE}"
    if "Dataform encountered an error" in text or "Compilation errors:" in text:
        return "contains an error from Dataform, not a graph. Run `dataform compile` to see and fix it."
    return f"{'not a Dataform graph' if text.strip() else 'the file is empty'}. {_COMPILE_ADVICE}"
