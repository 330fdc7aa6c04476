"""Find and merge the user's OpenLineage config, following openlineage-python's precedence rules.

openlineage-python's own loader is not used. For an invalid file it only logs an error and falls back to the console
transport, and it modifies `os.environ`.
"""

import functools
import json
import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from bq_lineage.delivery.destinations.errors import ConfigError
from bq_lineage.environment import get_variable
from bq_lineage.errors import HIDDEN_VALUE, InvalidArgumentError
from bq_lineage.json_utils import exceeds_tree_limits

if TYPE_CHECKING:
    import yaml

MAX_FILE_BYTES = 128 * 2**10
MAX_DEPTH = 32
MAX_VALUE_COUNT = 20_000

_TYPESCRIPT_FILE_NAME = "openlineage.yaml"
_DEFAULT_PATHS = ("openlineage.yml", _TYPESCRIPT_FILE_NAME, "~/.openlineage/openlineage.yml")
_VARIABLE_PREFIX = "OPENLINEAGE__"
_SECTION_NAMES = ("transport", "tags", "filters", "facets", "dataset")
_SIZE_LIMIT_REASON = f"the config exceeds the limit of {MAX_DEPTH} levels or {MAX_VALUE_COUNT} values. Simplify it."


class OpenLineageConfig(NamedTuple):
    values: dict[str, Any]
    source: str
    """The files and variables that it was loaded from, for error messages."""
    is_typescript_file: bool
    """Whether its file is the TypeScript client's `openlineage.yaml`."""


def is_openlineage_disabled() -> bool:
    return get_variable("OPENLINEAGE_DISABLED").lower() == "true"


def load_config(overrides: Mapping[str, Any] | None) -> OpenLineageConfig | None:
    """Return the merged config, or None if there are no settings.

    From highest to lowest precedence: `overrides`, the first file found, OPENLINEAGE__* variables, OPENLINEAGE_URL.
    """
    if overrides is not None and not isinstance(overrides, Mapping):
        raise InvalidArgumentError("config", HIDDEN_VALUE, "must be a dict. To use a file, set OPENLINEAGE_CONFIG")
    path = _find_config_file()
    layers = {
        f"{_VARIABLE_PREFIX}*": _read_variables(),
        path: _read_yaml_file(path) if path else {},
        "the `config` argument": overrides or {},
    }
    values: dict[str, Any] = {}
    for source, layer in layers.items():
        _check_size(source, layer, _get_child_values)
        values = _merge_settings(values, layer)
    sources = [source for source, layer in reversed(layers.items()) if layer]
    transport = values.get("transport") or {}
    if not isinstance(transport, dict):
        raise ConfigError(" + ".join(sources), "`transport` must be a mapping with settings such as `type: http`.")
    if (final_transport := _apply_url_variables(transport)) != transport:
        values["transport"] = final_transport
        sources.append("OPENLINEAGE_URL")
    has_unknown_sections = any(key not in _SECTION_NAMES for key in layers[path])
    if not final_transport and (has_unknown_sections or "transport" in layers[path]):
        raise ConfigError(
            path, "the file defines no transport. Check the spelling of `transport:` and the indentation below it."
        )
    if not values:
        return None
    return OpenLineageConfig(values, " + ".join(sources), os.path.basename(path) == _TYPESCRIPT_FILE_NAME)


def _find_config_file() -> str:
    """Return the path of the config file, or an empty string if there is none."""
    existing_paths = (path for path in _DEFAULT_PATHS if os.path.lexists(os.path.expanduser(path)))
    return get_variable("OPENLINEAGE_CONFIG") or next(existing_paths, "")


def _check_size(source: str, root: Any, get_children: Callable[[Any], Iterable[Any]]) -> None:
    if exceeds_tree_limits(root, get_children, max_depth=MAX_DEPTH, max_values=MAX_VALUE_COUNT):
        raise ConfigError(source, _SIZE_LIMIT_REASON)


def _get_child_values(value: Any) -> Iterable[Any]:
    return value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else ()


def _merge_settings(defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(defaults)
    for key, value in overrides.items():
        if isinstance(value, Mapping):
            default = merged.get(key)
            value = _merge_settings(default if isinstance(default, dict) else {}, value)
        merged[key] = value
    return merged


def _read_variables() -> dict[str, Any]:
    """Return the OPENLINEAGE__* variables as nested settings."""
    values: dict[str, Any] = {}
    names = [name for name in os.environ if name.startswith(_VARIABLE_PREFIX) and get_variable(name)]
    # In reverse order, so that a variable for an entire section overrides the variables for the keys in it.
    for name in sorted(names, reverse=True):
        *section_names, key = name.removeprefix(_VARIABLE_PREFIX).lower().split("__")
        section = values
        for section_name in section_names:
            if not isinstance(section.get(section_name), dict):
                section[section_name] = {}
            section = section[section_name]
        section[key] = _parse_variable(name, get_variable(name))
    return values


def _parse_variable(name: str, text: str) -> Any:
    """Return `text` parsed as JSON, or unchanged if it is a plain string."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        if text.startswith(('{"', "{'", "[{", '["', "['")):
            raise ConfigError(name, "invalid JSON. Check the quotes and brackets.") from None
        return text
    # An API key such as 1234e56 parses as a number, but must remain a string.
    return text if isinstance(value, int | float) and json.dumps(value) != text else value


def _apply_url_variables(transport: dict[str, Any]) -> dict[str, Any]:
    """Return `transport` with OPENLINEAGE_URL, OPENLINEAGE_ENDPOINT and OPENLINEAGE_API_KEY applied.

    They define the transport if there is none, complete an HTTP transport that has no URL, and add a member to a
    composite transport whose members are named.
    """
    if not (url := get_variable("OPENLINEAGE_URL")):
        return transport
    http_transport: dict[str, Any] = {"type": "http", "url": url}
    if endpoint := get_variable("OPENLINEAGE_ENDPOINT"):
        http_transport["endpoint"] = endpoint
    if api_key := get_variable("OPENLINEAGE_API_KEY"):
        http_transport["auth"] = {"type": "api_key", "apiKey": api_key}
    transport_type = transport.get("type")
    members = transport.get("transports") or {}
    if transport_type == "composite" and isinstance(members, dict):
        return {**transport, "transports": {"default_http": http_transport, **members}}
    if transport_type in (None, "http", "async_http") and not transport.keys() & {"url", "config"}:
        return http_transport | transport
    return transport if transport_type else http_transport


def _read_yaml_file(path: str) -> dict[str, Any]:
    """Return the settings in the file at `path`. Errors never quote the file, because it can contain credentials."""
    import yaml  # imported only when there is a file, to reduce startup time

    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(
            path,
            f"the OpenLineage config cannot be read: {error.strerror}. "
            "Fix the error or set OPENLINEAGE_CONFIG to another path.",
        ) from None
    if len(content) > MAX_FILE_BYTES:
        raise ConfigError(path, f"the file exceeds the limit of {MAX_FILE_BYTES >> 10} KiB for an OpenLineage config.")
    try:
        loader = _create_yaml_loader_class()(content)
        root_node = loader.get_single_node()
        _check_size(path, root_node, _get_child_nodes)
        values = root_node and loader.construct_document(root_node)
    except RecursionError:
        raise ConfigError(path, _SIZE_LIMIT_REASON) from None
    except (yaml.YAMLError, KeyError, ValueError) as error:
        position = getattr(error, "problem_mark", None)
        if position is None:
            raise ConfigError(path, "the file is not YAML text. Save it as UTF-8.") from None
        raise ConfigError(
            f"{path}, line {position.line + 1}",
            "invalid YAML. Indent with spaces, and quote values that contain punctuation.",
        ) from None
    if not values or not isinstance(values, dict):
        raise ConfigError(path, "the file contains no OpenLineage settings. Add a `transport:` section or remove it.")
    return values


@functools.cache
def _create_yaml_loader_class() -> "type[yaml.SafeLoader]":
    """Return a loader that keeps an API key or tag such as 012345, 1.10 or 2027-01-02 as a string."""
    import yaml

    class ConfigYamlLoader(yaml.SafeLoader):
        pass

    for tag_name in ("int", "float", "timestamp"):
        ConfigYamlLoader.add_constructor(f"tag:yaml.org,2002:{tag_name}", _construct_number_or_string)
    return ConfigYamlLoader


def _construct_number_or_string(loader: "yaml.SafeLoader", node: "yaml.ScalarNode") -> Any:
    """Return the value of `node` as a number if that converts back to the same text, and otherwise as a string."""
    for number_type in (int, float):
        try:
            if str(number_type(node.value)) == node.value:
                return number_type(node.value)
        except ValueError:
            continue
    return node.value


def _get_child_nodes(node: "yaml.Node | None") -> "list[yaml.Node]":
    import yaml

    if isinstance(node, yaml.MappingNode):
        return [child for key_and_value in node.value for child in key_and_value]
    return list(node.value) if isinstance(node, yaml.SequenceNode) else []
