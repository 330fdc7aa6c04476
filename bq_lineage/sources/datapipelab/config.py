"""Parse a datapipelab configuration into nodes, in the order in which datapipelab runs them."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from bq_lineage.errors import InputFileError
from bq_lineage.json_utils import exceeds_depth, get_first_field_error
from bq_lineage.masking.credentials import is_secret_name
from bq_lineage.sources.files import StrPath, get_display_name, read_text

_MAX_CONFIG_CHARACTERS = 2**20
_MAX_JSON5_CHARACTERS = 2**18  # The JSON5 parser takes up to a minute per MiB.
_MAX_CONFIG_DEPTH = 32

NodeKind = Literal["spark_sql", "spark_api", "bigquery_api", "bigquery_spark", "table", "files", "effect", "custom"]

# datapipelab's code selects a node class by role, `source` or `sink` value, and `format`. `*` matches any format.
_NODE_KINDS: dict[tuple[str, str | None, str], NodeKind] = {
    ("source", "spark", "spark"): "spark_sql",
    ("source", "hive", "hive"): "spark_sql",
    ("source", "spark", "api"): "spark_api",
    ("source", "adls_path", "delta"): "files",
    ("source", "custom", "*"): "custom",
    ("processor", None, "query"): "spark_sql",
    ("processor", None, "bigquery_api"): "bigquery_api",
    ("processor", None, "bigquery_spark"): "bigquery_spark",
    ("processor", None, "shell"): "effect",
    ("processor", None, "gcp_bucket_api"): "effect",
    ("processor", None, "custom"): "custom",
    ("sink", "spark", "hive"): "table",
    ("sink", "spark", "spark"): "table",
    ("sink", "spark", "api"): "spark_api",
    ("sink", "adls_path", "delta"): "files",
    ("sink", "adls_path", "csv"): "files",
    ("sink", "local", "csv"): "files",
    ("sink", "teams", "channel_notification"): "effect",
    ("sink", "custom", "*"): "custom",
}
# datapipelab's README uses only the role and `format`, and has two additional formats.
_README_NODE_KINDS: dict[tuple[str, str], NodeKind] = {
    **{
        (role, "custom" if node_format == "*" else node_format): kind
        for (role, _, node_format), kind in _NODE_KINDS.items()
    },
    ("processor", "spark"): "spark_sql",
    ("sink", "teams_notification"): "effect",
}
_ROLE_ORDER = ("source", "processor", "sink")
_COLUMN_KEY_PATTERN = re.compile(r"(?:primary|partition|sort|join|merge|unique|cluster|date)_?key$", re.IGNORECASE)


class NodeOptions(BaseModel):
    """The options that affect lineage. All others are discarded, so that they cannot reach an event."""

    parents: list[str] = []
    query: str | None = None
    format: str | None = None
    database: str | None = None
    table: str | None = None
    path: str | None = None
    mode: str | None = None
    overwrite: Any = False
    project_name: str | None = None
    parent_project: str | None = None
    return_as_spark_df: Any = False


class _NodeConfig(BaseModel):
    name: str
    type: Literal["source", "processor", "sink", "spark"]
    format: str
    source: str | None = None
    sink: str | None = None
    options: dict[str, Any] = {}


@dataclass(frozen=True, slots=True)
class PipelineNode:
    """One source, processor or sink of a pipeline."""

    name: str
    role: str
    kind: NodeKind | None
    """None if datapipelab has no such node type."""
    is_runnable: bool
    """False if datapipelab's code skips the node, as it does for some nodes in its README's syntax."""
    options: NodeOptions


def read_config(path: StrPath, params: Mapping[str, str]) -> Any:
    """Parse the configuration file at `path`, first substituting `params` into its text, as datapipelab does.

    Parameters that are named like secrets are not substituted, so that nothing derived from the result contains them.
    """
    file_name = get_display_name(path)
    text = read_text(path, _MAX_CONFIG_CHARACTERS)
    for name, value in params.items():
        if not _is_secret_parameter(name):
            text = text.replace("{{{" + name + "}}}", str(value)).replace("{" + name + "}", str(value))
    try:
        config = _parse_json5(text, file_name)
        if exceeds_depth(_MAX_CONFIG_DEPTH, config):
            raise RecursionError
    except RecursionError:
        reason = f"nested deeper than the limit of {_MAX_CONFIG_DEPTH} levels. Check the path."
        raise InputFileError(file_name, reason) from None
    except ValueError as error:
        line_match = re.match(r"<string>:(\d+)", str(error))
        reason = "not valid JSON5. Fix the syntax or, if a {PLACEHOLDER} is outside quotes, set its value with --param."
        raise InputFileError(file_name, reason, int(line_match[1]) if line_match else None) from None
    return config


def _parse_json5(text: str, file_name: str) -> Any:
    # Most configurations are plain JSON, which the standard library parses hundreds of times faster.
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        if len(text) > _MAX_JSON5_CHARACTERS:
            limit = f"the limit of {_MAX_JSON5_CHARACTERS >> 10} KiB for JSON5"
            raise InputFileError(file_name, f"not plain JSON, and larger than {limit}. Save it as JSON.") from None
    try:
        import json5
    except ImportError:
        raise InputFileError(file_name, "not plain JSON. To read JSON5, run `pip install json5`.") from None
    return json5.loads(text)


def _is_secret_parameter(name: str) -> bool:
    return is_secret_name(name) and not _COLUMN_KEY_PATTERN.search(name)


def find_secret_values(config: Any, params: Mapping[str, str]) -> set[str]:
    """Return the values to mask in error messages: shell commands, and `params` and options named like secrets."""
    named_values = list(params.items())
    for node_config in config if isinstance(config, list) else ():
        if isinstance(node_config, dict) and isinstance(options := node_config.get("options"), dict):
            named_values += options.items()
            if node_config.get("format") == "shell":
                named_values.append(("secret", options.get("query", "")))
    return {value for name, value in named_values if isinstance(value, str) and _is_secret_parameter(str(name))}


def parse_nodes(config: Any, config_name: str) -> list[PipelineNode]:
    """Return the sources, then the processors, then the sinks of `config`. Errors name it as `config_name`.

    A node replaces an earlier one with the same role and name, and takes its position.
    """
    if not isinstance(config, list) or not config:
        raise InputFileError(config_name, "not a datapipelab pipeline, which is a list of nodes. Check the path.")
    nodes: dict[tuple[str, str], PipelineNode] = {}
    for node_number, node_config in enumerate(config, 1):
        try:
            node = _build_node(_NodeConfig.model_validate(node_config))
        except ValidationError as error:
            field_error = get_first_field_error(error)
            reason = f"`{field_error.path}`: {field_error.message}" if field_error.path else "not a JSON object"
            raise InputFileError(config_name, f"node {node_number}: {reason}. Fix the configuration.") from None
        nodes[node.role, node.name] = node
    node_names = {name for _, name in nodes}
    for node in nodes.values():
        for parent in node.options.parents if node.role != "source" else ():
            if parent not in node_names:
                reason = f"node {node.name}: no node is named {parent}. Fix `options.parents`."
                raise InputFileError(config_name, reason)
    return sorted(nodes.values(), key=lambda node: _ROLE_ORDER.index(node.role))


def _build_node(config: _NodeConfig) -> PipelineNode:
    # The sinks in datapipelab's README set `type` twice, and the last value is `spark`.
    role = "sink" if config.type == "spark" else config.type
    system = {"source": config.source, "sink": config.sink}.get(role)
    runnable_kind = _NODE_KINDS.get((role, system, config.format)) or _NODE_KINDS.get((role, system, "*"))
    readme_kind = _README_NODE_KINDS.get((role, config.format)) if system in (None, config.format) else None
    kind = runnable_kind or readme_kind
    # Nodes without lineage define their own options, which can have any type.
    option_names = {"parents"} if kind in ("custom", "effect", None) else NodeOptions.model_fields
    options = {name: value for name, value in config.options.items() if name in option_names}
    return PipelineNode(config.name, role, kind, runnable_kind is not None, NodeOptions.model_validate(options))
