"""Read values from events. Events can come from any producer, so a value of the wrong type is treated as missing."""

from collections.abc import Iterator
from typing import Any, Literal

from bq_lineage.json_utils import get_nested
from bq_lineage.model import ColumnSource, Dataset, PassThrough, SchemaField, UnresolvedItem
from bq_lineage.spec import POLICY_TAG_KEY

JsonObject = dict[str, Any]

MAX_FIELD_DEPTH = 15
"""BigQuery's limit on nested fields. A deeper field is treated as part of its parent."""


def get_string(value: Any, *keys: str) -> str | None:
    """Return the non-empty string at `keys` in `value`, or None."""
    member = get_nested(value, *keys)
    return member if isinstance(member, str) and member else None


def get_object(value: Any, *keys: str) -> JsonObject:
    """Return the dict at `keys` in `value`, or an empty dict."""
    member = get_nested(value, *keys)
    return member if isinstance(member, dict) else {}


def get_list(value: Any, *keys: str) -> list[Any]:
    """Return the list at `keys` in `value`, or an empty list."""
    member = get_nested(value, *keys)
    return member if isinstance(member, list) else []


def get_strings(value: Any, *keys: str) -> tuple[str, ...]:
    """Return the strings in the list at `keys` in `value`."""
    return tuple(item for item in get_list(value, *keys) if isinstance(item, str))


def parse_identifier(value: Any) -> Dataset | None:
    """Return the namespace and name of the dataset or job object `value`, or None if either is missing."""
    if isinstance(value, dict):
        namespace = value.get("namespace")
        name = value.get("name")
        if isinstance(namespace, str) and isinstance(name, str):
            return Dataset(namespace, name)
    return None


def truncate_path(path: str) -> str:
    """Return the first `MAX_FIELD_DEPTH` parts of the dotted column `path`."""
    return ".".join(path.split(".", MAX_FIELD_DEPTH)[:MAX_FIELD_DEPTH])


def parse_schema_fields(schema: Any, prefix: str = "", depth: int = 1) -> Iterator[SchemaField]:
    """Yield the columns and nested fields of the `schema` facet in order, each named by its dotted path."""
    for field in get_list(schema, "fields"):
        if name := get_string(field, "name"):
            description = get_string(field, "description")
            yield SchemaField(truncate_path(prefix + name), get_string(field, "type"), description=description)
            if depth < MAX_FIELD_DEPTH and "fields" in field:
                yield from parse_schema_fields(field, f"{prefix}{name}.", depth + 1)


def parse_input_fields(input_fields: list[Any], default_type: Literal["DIRECT", "INDIRECT"]) -> Iterator[ColumnSource]:
    """Yield one source per transformation of each of `input_fields`.

    An input field without transformations yields one source of `default_type` with an empty subtype.
    """
    for input_field in input_fields:
        dataset = parse_identifier(input_field)
        if dataset and isinstance(path := input_field.get("field"), str):
            for transformation in get_list(input_field, "transformations") or [None]:
                source_type = get_nested(transformation, "type")
                yield ColumnSource(
                    dataset,
                    truncate_path(path),
                    source_type if source_type in ("DIRECT", "INDIRECT") else default_type,
                    get_string(transformation, "subtype") or "",
                    get_nested(transformation, "masking") is True,
                )


def parse_pass_throughs(bq_lineage_facet: JsonObject) -> tuple[PassThrough, ...]:
    """Return the `passThrough` entries of `bq_lineage_facet`, with lowercase paths."""
    return tuple(
        PassThrough(
            ColumnSource(
                dataset, (get_string(entry, "field") or "").lower(), "DIRECT", get_string(entry, "subtype") or ""
            ),
            (get_string(entry, "outputField") or "").lower(),
            get_strings(entry, "except"),
            is_ambiguous=entry.get("ambiguous") is not False,
        )
        for entry in get_list(bq_lineage_facet, "passThrough")
        if (dataset := parse_identifier(entry))
    )


def parse_tagged_columns(tags: list[Any]) -> set[str]:
    """Return the lowercase path of each column that has a policy tag in `tags`, the entries of a tags facet."""
    paths = (get_string(tag, "field") for tag in tags if get_string(tag, "key") == POLICY_TAG_KEY)
    return {truncate_path(path).lower() for path in paths if path}


def parse_unresolved_items(run_facets: JsonObject) -> tuple[UnresolvedItem, ...]:
    """Return the errors of the `extractionError` facet in `run_facets`."""
    return tuple(
        UnresolvedItem(
            get_string(error, "errorMessage") or "The producer could not resolve part of the lineage.",
            line if isinstance(line := get_nested(error, "line"), int) else None,
            level="column" if get_nested(error, "level") == "column" else "statement",
            column=get_string(error, "column"),
            is_pass_through=get_nested(error, "passThrough") is True,
            is_invalid=get_nested(error, "invalid") is True,
            is_unreferenced=get_nested(error, "unreferenced") is True,
        )
        for error in get_list(run_facets, "extractionError", "errors")
    )
