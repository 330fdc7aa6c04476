"""Environment variables: `BQ_LINEAGE_*` options, Cloud Run's task metadata and the OpenLineage parent run.

The CLI and the integrations share the `parse_*` functions, so a value means the same to both. Each raises a ValueError
whose message is the requirement that the text does not meet.
"""

import json
import logging
import os
import re
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from bq_lineage.errors import HIDDEN_VALUE, InvalidArgumentError, LineageError
from bq_lineage.model import Parent, RunIdVersion

log = logging.getLogger("bq_lineage")

_Value = TypeVar("_Value")

_TRUE_VALUES = ("1", "true", "t", "yes", "y", "on")
_FALSE_VALUES = ("0", "false", "f", "no", "n", "off")
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_DURATION_PATTERN = re.compile(r"(\d{1,6}(?:\.\d+)?) ?([smhdw]?)", re.IGNORECASE)


def get_variable(name: str) -> str:
    """Return the environment variable `name` without surrounding whitespace, or an empty string if it is unset."""
    return os.environ.get(name, "").strip()


def get_option_variable_name(option: str) -> str:
    """Return the name of the variable that sets the CLI option `option`.

    >>> get_option_variable_name("--dry-run")
    'BQ_LINEAGE_DRY_RUN'
    """
    return "BQ_LINEAGE_" + option.removeprefix("--").upper().replace("-", "_")


def read_option(option: str, parse: Callable[[str], _Value]) -> _Value | None:
    """Return the variable of the CLI option `option`, converted by `parse`, or None if it is unset or blank."""
    name = get_option_variable_name(option)
    text = get_variable(name)
    try:
        return parse(text) if text else None
    except ValueError as error:
        raise InvalidArgumentError(name, text, str(error)) from None


def read_repeated_option(option: str, parse: Callable[[str], _Value]) -> tuple[_Value, ...]:
    """Return the whitespace-separated values in the variable of the CLI option `option`, each converted by `parse`."""
    name = get_option_variable_name(option)
    try:
        return tuple(map(parse, get_variable(name).split()))
    except ValueError as error:  # tags and URLs can contain credentials
        raise InvalidArgumentError(name, HIDDEN_VALUE, str(error)) from None


def parse_table_glob(text: str) -> str:
    """Return `text`, which is a glob for the last one, two or three parts of a table name."""
    parts = text.rpartition(":")[2].split(".")
    if not re.fullmatch(r"[\w*?\[\]!:. -]+", text) or len(parts) > 3 or not all(parts):
        raise ValueError("must be a glob for TABLE, DATASET.TABLE or PROJECT.DATASET.TABLE, such as 'scratch.tmp_*'")
    if not text.strip("*?."):
        raise ValueError("matches every table, so no lineage would be reported")
    return text


def parse_boolean(text: str) -> bool:
    """Parse a flag such as `true`, `y` or `0`, in any case."""
    normalized = text.strip().lower()
    if normalized not in _TRUE_VALUES + _FALSE_VALUES:
        raise ValueError(f"must be a boolean: {', '.join(_TRUE_VALUES)} or {', '.join(_FALSE_VALUES)}")
    return normalized in _TRUE_VALUES


def parse_number(text: str) -> float:
    """Parse an integer or a decimal number."""
    try:
        return float(text)
    except ValueError:
        raise ValueError("must be a number") from None


def parse_positive_integer(text: str) -> int:
    """Parse a decimal integer that is at least 1."""
    with suppress(ValueError):
        if (value := int(text)) >= 1:
            return value
    raise ValueError("must be an integer of at least 1")


def parse_duration(text: str, *, require_unit: bool = False) -> float:
    """Parse a duration such as `30m` into seconds. Unless `require_unit` is set, the default unit is seconds."""
    match = _DURATION_PATTERN.fullmatch(text.strip())
    if not match or (require_unit and not match[2]):
        raise ValueError("must be a duration such as 90s, 30m, 24h or 7d")
    return float(match[1]) * _SECONDS_PER_UNIT[match[2].lower() or "s"]


def parse_choice(text: str, choices: Sequence[str]) -> str:
    """Return `text`, which must be one of `choices`."""
    if text not in choices:
        raise ValueError(f"must be one of {', '.join(choices)}")
    return text


def parse_run_id_version(text: str) -> RunIdVersion:
    """Parse the UUID version of run ids."""
    return 7 if parse_choice(text.strip(), ("5", "7")) == "7" else 5


def parse_pair(text: str, separator: str = ":") -> tuple[str, str]:
    """Split `text` into a key and a value at the first `separator`."""
    key, found_separator, value = text.partition(separator)
    if not (key and found_separator):
        raise ValueError(f"must have the form KEY{separator}VALUE")
    return key, value


def parse_project(text: str) -> str | None:
    """Parse a Google Cloud project id. Return None if `text` is blank."""
    return _parse_name(text, r"(?:[\w.-]+:)?[\w-]+", "must be a project id such as acme-billing")


def parse_location(text: str) -> str | None:
    """Parse a BigQuery location. Return None if `text` is blank."""
    return _parse_name(text, r"[\w-]+", "must be a location such as US or europe-west1")


def _parse_name(text: str, pattern: str, requirement: str) -> str | None:
    """Validate a value that becomes part of table and job names, where a typo would not be noticed."""
    name = text.strip()
    if name and not re.fullmatch(pattern, name):
        raise ValueError(requirement)
    return name or None


def get_cloud_run_name() -> str | None:
    """Return the name of the Cloud Run job, service or worker pool of this process."""
    return get_variable("CLOUD_RUN_JOB") or get_variable("K_SERVICE") or get_variable("CLOUD_RUN_WORKER_POOL") or None


def is_cloud_run() -> bool:
    """Return whether this process runs on Cloud Run, where local files are lost when it exits."""
    return get_cloud_run_name() is not None


def get_task_shard() -> tuple[int, int]:
    """Return the zero-based task index and the task count of a Cloud Run job, or `(0, 1)` outside one."""
    index = get_variable("CLOUD_RUN_TASK_INDEX") or "0"
    count = get_variable("CLOUD_RUN_TASK_COUNT") or "1"
    if index.isdecimal() and count.isdecimal() and int(index) < int(count):
        return int(index), int(count)
    raise LineageError(
        f"CLOUD_RUN_TASK_INDEX={index} and CLOUD_RUN_TASK_COUNT={count}: the index must be an integer "
        "from 0 to the count minus 1. Correct or unset the variables."
    )


def get_cloud_run_attempt_id() -> str | None:
    """Return an id that is unique to this execution, task and attempt of a Cloud Run job, or None outside one."""
    if not get_variable("CLOUD_RUN_EXECUTION"):
        return None
    return "/".join(get_variable(f"CLOUD_RUN_{name}") for name in ("EXECUTION", "TASK_INDEX", "TASK_ATTEMPT"))


def read_parent_from_environment() -> Parent | None:
    """Return the run that started this process, by the convention of OpenLineage's dbt and Airflow integrations.

    OPENLINEAGE_CONTEXT takes precedence over OPENLINEAGE_PARENT_ID. An invalid value is logged and ignored, so that
    a misconfigured scheduler loses only the link to the parent.
    """
    if (parent := _read_parent_context()) is not None:
        return parent
    if (parent := _read_parent_id("OPENLINEAGE_PARENT_ID")) is not None:
        return parent._replace(root=_read_parent_id("OPENLINEAGE_ROOT_PARENT_ID"))
    return None


def _build_parent(run_id: Any, namespace: Any, name: Any) -> Parent:
    if not all(isinstance(part, str) and part for part in (run_id, namespace, name)):
        raise ValueError
    return Parent(str(uuid.UUID(run_id)), namespace, name)


def _parse_parent_facet(facet: Any) -> Parent:
    return _build_parent(facet["run"]["runId"], facet["job"]["namespace"], facet["job"]["name"])


def _read_parent_context() -> Parent | None:
    try:
        facet = json.loads(get_variable("OPENLINEAGE_CONTEXT") or "{}").get("parent")
        if facet is None:
            return None
        parent = _parse_parent_facet(facet)
        return parent._replace(root=_parse_parent_facet(facet["root"]) if facet.get("root") else None)
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        log.warning(
            'OPENLINEAGE_CONTEXT is ignored: it must be JSON like {"parent": {"run": {"runId": UUID}, '
            '"job": {"namespace": ..., "name": ...}}}.'
        )
        return None


def _read_parent_id(variable_name: str) -> Parent | None:
    if not (text := get_variable(variable_name)):
        return None
    # The slashes in a namespace such as `airflow://prod` are not separators.
    scheme, scheme_separator, remainder = text.rpartition("://")
    try:
        namespace, name, run_id = remainder.split("/")
        return _build_parent(run_id, scheme + scheme_separator + namespace, name)
    except ValueError:
        log.warning(
            "%s is ignored: it must be NAMESPACE/JOB/RUN_UUID. If a name contains a slash, use OPENLINEAGE_CONTEXT.",
            variable_name,
        )
        return None
