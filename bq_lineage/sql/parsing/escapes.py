"""Decode the escape sequences of string literals and quoted names."""

import re

_ESCAPE_PATTERN = re.compile(
    r"\\(?:(?:[xX]([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U(00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}))|([0-7]{3})|(.))", re.DOTALL
)
_CONTROL_CHARACTERS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "a": "\a", "b": "\b"}


def _decode_escape(match: re.Match[str]) -> str:
    if match[5]:
        return _CONTROL_CHARACTERS.get(match[5], match[5])
    code_point = int(match[4], 8) if match[4] else int(match[1] or match[2] or match[3], 16)
    return "\ufffd" if 0xD800 <= code_point <= 0xDFFF else chr(code_point)  # A surrogate cannot be encoded as UTF-8.


def decode_escapes(text: str) -> str:
    return _ESCAPE_PATTERN.sub(_decode_escape, text)
