"""Decode string literals, and read the description in an option list."""

import re

from bq_lineage.sql.parsing.escapes import decode_escapes
from bq_lineage.sql.parsing.tokens import STRING, TokenCursor, has_placeholder
from bq_lineage.sql.parsing.tree import Constant

_STRING_LITERAL_PATTERN = re.compile(r"""([rRbB]*)('{3}|"{3}|'|")(.*)\2""", re.DOTALL)


def decode_literal(constant: Constant) -> str:
    """Return the text of `constant` without quotes and with its escape sequences decoded."""
    decoded_pieces = []
    for piece in constant.token_texts:
        match = _STRING_LITERAL_PATTERN.fullmatch(piece)
        if match is None:
            decoded_pieces.append(piece)
        else:
            prefix, _, content = match.groups()
            decoded_pieces.append(content if "r" in prefix.lower() else decode_escapes(content))
    return "".join(decoded_pieces)


def parse_string_literal(cursor: TokenCursor, type_name: str) -> Constant:
    """Parse one or more adjacent string literals as a constant of the type `type_name`."""
    pieces = []
    while cursor.match(STRING):
        pieces.append(cursor.get_source_text(cursor.index - 1, cursor.index - 1))
    return Constant(type_name, tuple(pieces))


def parse_description(cursor: TokenCursor) -> str | None:
    """Parse the option list after OPTIONS. Return its description, or None unless that is a string literal."""
    description = None
    cursor.expect("(")
    while not cursor.match(")"):
        if cursor.match("DESCRIPTION", "="):
            text = decode_literal(parse_string_literal(cursor, "STRING"))
            description = text if text and cursor.word in (",", ")") and not has_placeholder(text) else None
        cursor.skip_to(",", ")")
        if cursor.word != ")":
            cursor.expect(",")
    return description
