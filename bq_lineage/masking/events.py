"""Mask a stored event, possibly from another producer, by the same rules as a newly built event."""

import re
from itertools import product
from typing import Any

from bq_lineage.masking.credentials import is_secret_name, mask_credentials
from bq_lineage.masking.known_names import iter_json_names
from bq_lineage.masking.modes import MaskingMode, mask_error, mask_sql
from bq_lineage.model import Event
from bq_lineage.names import strip_uri_credentials
from bq_lineage.spec import is_own_event
from bq_lineage.sql.literals import MASK

_REMOVED_MEMBERS = frozenset(
    ("extractionError", "sourceCode", "spark.logicalPlan", "spark_unknown", "stackTrace", "queryParameters")
)
"""Members that are removed, because other producers put statements, plans, values or whole programs in them."""
_MEMBER_ROLES = {
    ("transformations", "description"): "sql",
    ("assertions", "content"): "sql",
    ("owners", "name"): "",
    ("bigQuery_job", "properties"): "sourceCode",
}
"""Maps `(parent member, member)` to the member name whose masking rule applies, where its own name is misleading."""
_FILTERED_JOB_TYPES = ("TASK", "PIPELINE", "SOURCE", "PROCESSOR", "SINK", "WORKFLOW")
_AIRFLOW_OBJECTS = ("dagRun", "dag", "task", "taskInfo", "operator")
_AIRFLOW_ARGUMENTS = (
    *("conf", "params", "parameters", "op_args", "op_kwargs", "templates_dict", "query_params", "data", "note"),
    *("bash_command", "cmds", "arguments", "application_args", "env", "env_vars"),
)
_DATA_MEMBERS = frozenset((*product(_AIRFLOW_OBJECTS, _AIRFLOW_ARGUMENTS), ("parameters", "value")))
"""Each `(parent member, member)` that contains the arguments of a run, which are data."""
_NAME_MEMBERS = frozenset(("name", "namespace", "field", "column", "_producer", "_schemaURL", "producer", "schemaURL"))
_COLUMN_KEYED_MEMBERS = frozenset(("fields", "columnMetrics"))
_SQL_MEMBERS = frozenset(
    ("sql", "query", "statement", "compiled_code", "compiled_sql", "raw_code", "transformationDescription")
)
_URL = r"[A-Za-z][\w+.:-]{0,40}://\S*+"
_DOLLAR_QUOTED = r"(?s)(\$(?:[A-Za-z_]\w{0,30})?\$).*?(?:\1|\Z)"


def _copy_facets(event: Event, section: str) -> dict[str, Any]:
    facets = event.get(section, {}).get("facets")
    return dict(facets) if isinstance(facets, dict) else {}


def _get_facet_string(facets: dict[str, Any], facet_name: str, member: str) -> str | None:
    value = facets[facet_name].get(member) if isinstance(facets.get(facet_name), dict) else None
    return value if isinstance(value, str) else None


def mask_event(event: Event, mode: MaskingMode | None) -> Event:
    """Return a copy of `event` masked according to `mode`.

    If `mode` is None, it is `secrets` for a Dataform event and `literals` for any other.
    """
    if mode == "verbatim":
        return event
    run_facets = _copy_facets(event, "run")
    job_facets = _copy_facets(event, "job")
    mode = mode or ("secrets" if "gcp_bq_pipelines_job" in job_facets else "literals")
    query = _get_facet_string(job_facets, "sql", "query")
    message = _get_facet_string(run_facets, "errorMessage", "message")
    if not is_own_event(event):
        event = mask_json(event, mode)
        run_facets = _copy_facets(event, "run")
        job_facets = _copy_facets(event, "job")
    elif query is not None:
        job_facets["sql"] = {**job_facets["sql"], "query": mask_sql(query, mode)}
    if mode == "omit":
        job_facets.pop("sql", None)
    if message is not None:
        names = iter_json_names([event["job"], event.get("inputs"), event.get("outputs"), run_facets.get("bq_lineage")])
        # These messages were filtered with words that the event does not contain: those of the code or of the graph.
        is_filtered = is_own_event(event) and _get_facet_string(job_facets, "jobType", "jobType") in _FILTERED_JOB_TYPES
        message = mask_error(message, mode, query or "", None if is_filtered else names)
        error_facet = {name: value for name, value in run_facets["errorMessage"].items() if name != "stackTrace"}
        run_facets["errorMessage"] = {**error_facet, "message": message}
    event = {**event, "job": {**event["job"], "facets": job_facets}}
    return {**event, "run": {**event["run"], "facets": run_facets}} if "run" in event else event


def mask_json(value: Any, mode: MaskingMode = "literals", member: str = "", is_secret: bool = False) -> Any:
    """Return the JSON `value` with credentials masked, by their format and by the names of their members.

    Names, URLs and value types remain valid for the facet schemas. SQL is masked according to `mode`. `member` is the
    name of the member that contains `value`, and `is_secret` is true inside a member with a secret name.
    """
    if isinstance(value, list | tuple):
        return [mask_json(item, mode, "" if member in _COLUMN_KEYED_MEMBERS else member, is_secret) for item in value]
    if isinstance(value, dict):
        return {
            name: _mask_all_values(item)
            if (member, name) in _DATA_MEMBERS
            else mask_json(
                item, mode, _get_member_role(name, member), is_secret or _is_secret_member(value, name, member)
            )
            for name, item in value.items()
            if _get_member_role(name, member) not in _REMOVED_MEMBERS
        }
    if not isinstance(value, str):
        return MASK if is_secret and type(value) is int and value >= 1000 and is_secret_name(member) else value
    if member in _NAME_MEMBERS:
        return strip_uri_credentials(value) if member in ("name", "namespace") else value
    if is_secret:
        return MASK
    if member in _SQL_MEMBERS:
        return mask_sql(re.sub(_DOLLAR_QUOTED, f"'{MASK}'", value) if mode == "literals" else value, mode) or MASK
    if re.fullmatch(_URL, value):
        return _mask_url(value)
    return mask_credentials(value)


def _mask_all_values(value: Any) -> Any:
    """Return the JSON `value` with every string and number masked. Object keys, booleans and nulls are kept."""
    if isinstance(value, dict):
        return {name: _mask_all_values(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_mask_all_values, value))
    return value if value is None or isinstance(value, bool) else MASK


def _get_member_role(name: str, parent_member: str) -> str:
    return "" if parent_member in _COLUMN_KEYED_MEMBERS else _MEMBER_ROLES.get((parent_member, name), name)


def _is_secret_member(parent: dict[str, Any], name: str, parent_member: str) -> bool:
    """Return whether the member `name` of the object `parent` contains a secret.

    Column names and facet names are ignored, because they do not describe the values under them.
    """
    if parent_member in _COLUMN_KEYED_MEMBERS or parent_member.lower().endswith("facets") or name == "key":
        return False
    if name == "value" and parent.get("type") == "literal":  # A literal in a subset facet's condition.
        return True
    label = parent.get("key", parent.get("name")) if name == "value" else name
    return isinstance(label, str) and is_secret_name(label)


def _mask_url(url: str) -> str:
    """Mask the credentials in `url`. Other query parameters stay, as they can identify a page such as a job's."""
    base_url, separator, query = url.partition("?")
    if "@" in query and "=" not in query.partition("@")[0]:  # The `?` is part of a password.
        return strip_uri_credentials(url)
    return strip_uri_credentials(base_url) + mask_credentials(separator + query)
