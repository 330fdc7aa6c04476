"""Convert a Routine resource, as returned by `routines.get`, to its CREATE statement."""

from collections.abc import Mapping
from typing import Any

from bq_lineage.model import RoutineDefinition

_KEYWORDS_BY_ROUTINE_TYPE = {
    "SCALAR_FUNCTION": "FUNCTION",
    "AGGREGATE_FUNCTION": "AGGREGATE FUNCTION",
    "TABLE_VALUED_FUNCTION": "TABLE FUNCTION",
    "PROCEDURE": "PROCEDURE",
}


def parse_routine_resource(resource: Mapping[str, Any]) -> RoutineDefinition | None:
    """Return the definition of `resource`, or None if its tables cannot be determined, as for a Spark procedure."""
    keyword = _KEYWORDS_BY_ROUTINE_TYPE.get(resource.get("routineType", ""))
    body = resource.get("definitionBody")
    is_sql = resource.get("language", "SQL") == "SQL" and "remoteFunctionOptions" not in resource
    if keyword is None or (is_sql and not body) or (keyword == "PROCEDURE" and not is_sql):
        return None
    parameters = ", ".join(map(_format_parameter, resource.get("arguments", ())))
    header = f"CREATE {keyword} routine({parameters})"
    if return_type := resource.get("returnType"):
        header += f" RETURNS {_format_type(return_type)}"
    if not is_sql:  # A JavaScript, Python or remote function reads only its arguments.
        sql = f"{header} LANGUAGE js AS ''"
    elif keyword == "PROCEDURE":
        sql = f"{header}\n{body}"
    else:
        sql = f"{header} AS (\n{body}\n)"
    modified_milliseconds = resource.get("lastModifiedTime") or resource.get("creationTime") or 0
    return RoutineDefinition(sql, resource["routineReference"]["projectId"], int(modified_milliseconds) / 1000)


def _format_parameter(argument: Mapping[str, Any]) -> str:
    mode = argument["mode"] if argument.get("mode") in ("OUT", "INOUT") else ""
    if "TABLE" in argument.get("argumentKind", ""):
        type_text = "ANY TABLE"
    else:
        type_text = _format_type(argument["dataType"]) if argument.get("dataType") else "ANY TYPE"
    return f"{mode} `{argument.get('name', '_')}` {type_text}".lstrip()


def _format_type(data_type: Mapping[str, Any]) -> str:
    """Format the StandardSqlDataType `data_type` as GoogleSQL."""
    if element_type := data_type.get("arrayElementType") or data_type.get("rangeElementType"):
        return f"{data_type['typeKind']}<{_format_type(element_type)}>"
    if struct_type := data_type.get("structType"):
        fields = (
            (f"`{field['name']}` " if field.get("name") else "") + _format_type(field["type"])
            for field in struct_type.get("fields", ())
        )
        return f"STRUCT<{', '.join(fields)}>"
    return str(data_type["typeKind"])
