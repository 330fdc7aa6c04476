"""Parse GoogleSQL type names into `SchemaField` values."""

from bq_lineage.model import SchemaField
from bq_lineage.sql.limits import SqlAnalysisError
from bq_lineage.sql.parsing.string_literals import parse_description
from bq_lineage.sql.parsing.tokens import END, TokenCursor, is_name

_TYPE_ALIASES = {
    **dict.fromkeys(("INT", "SMALLINT", "INTEGER", "BIGINT", "TINYINT", "BYTEINT"), "INT64"),
    "FLOAT": "FLOAT64",
    "DECIMAL": "NUMERIC",
    "BIGDECIMAL": "BIGNUMERIC",
    "BOOLEAN": "BOOL",
}


def parse_field(name: str, data_type: str) -> SchemaField:
    """Return the field `name` with the type `data_type`. Raise `ValueError` if `data_type` is malformed.

    >>> parse_field("tags", "ARRAY<STRING(10)>")
    SchemaField(name='tags', type='STRING', fields=(), repeated=True, description=None)
    """
    try:
        cursor = TokenCursor(data_type)
        field = _parse_type_with_attributes(cursor, name)
        cursor.expect(END)
    except (SqlAnalysisError, RecursionError):
        raise ValueError(f"the type of {name} is not a GoogleSQL type") from None
    return field


def parse_type(cursor: TokenCursor, name: str = "") -> SchemaField:
    """Parse a type as the field `name`, ignoring any length or precision."""
    word = cursor.word
    if word in ("ARRAY", "STRUCT", "RANGE") and cursor.peek() == "<":
        cursor.index += 2
        cursor.increase_depth()
        if word == "STRUCT":
            field = SchemaField(name, word, tuple(cursor.parse_list(_parse_struct_field)))
        else:
            element = _parse_type_with_attributes(cursor, name)
            field = element._replace(repeated=True) if word == "ARRAY" else SchemaField(name, word)
        cursor.expect(">")
        cursor.depth -= 1
        return field
    if cursor.match("STRUCT", "<>"):
        return SchemaField(name, word)
    if not cursor.match_any("INTERVAL", "RANGE"):
        word = cursor.parse_name().upper()
    if cursor.word == "(":
        cursor.skip()
    return SchemaField(name, _TYPE_ALIASES.get(word, word))


def _parse_struct_field(cursor: TokenCursor) -> SchemaField:
    has_name = is_name(cursor.word) and cursor.peek() not in (",", ">", "(", "COLLATE", "NOT")
    return _parse_type_with_attributes(cursor, cursor.parse_name() if has_name else "")


def _parse_type_with_attributes(cursor: TokenCursor, name: str) -> SchemaField:
    """Parse a type and the NOT NULL, COLLATE and OPTIONS attributes after it, of which only the description is kept."""
    field = parse_type(cursor, name)
    while cursor.match("NOT", "NULL") or cursor.word in ("COLLATE", "OPTIONS"):
        if cursor.match("OPTIONS"):
            field = field._replace(description=parse_description(cursor))
        elif cursor.match("COLLATE"):
            cursor.skip()
    return field
