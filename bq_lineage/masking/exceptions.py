"""Format a Python exception with its interpolated values masked.

For `raise ValueError(f"no plan for {name}")`, the message does not show which part is the value. The bytecode does:
words from its string constants belong to the program and are kept.
"""

import dis
import os
import re
from collections.abc import Collection, Iterator
from traceback import walk_tb
from types import CodeType, TracebackType

from bq_lineage.masking.credentials import is_secret_name, mask_values
from bq_lineage.masking.error_text import extract_words, mask_unlisted_words
from bq_lineage.masking.modes import MAX_ERROR_CHARACTERS, mask_error

_ERRORS_WITH_IDENTIFIERS = (AttributeError, ImportError, NameError, TypeError)
_FORMAT_FIELD = r"\{[^{}]*+\}|%(?:\(\w++\))?[-+#0-9.]{0,9}[a-z]"
# Matches two lower-case words, or a space next to an interpolated value. `"Ann Lee"` and `"hunter2"` do not match.
_PROSE = r"(?<!\S)[a-z]++[,:;.]? [a-z]++(?![\w@])|\w:? \Z|\A \w"


def format_masked_exception(error: BaseException, secrets: Collection[str] = (), *, verbatim: bool = False) -> str:
    """Return the class name and masked message of `error`. With `verbatim`, only `secrets` are masked."""
    try:
        text = mask_values(str(error), secrets)
        if not verbatim:
            source_words = {
                word
                for phrase in _find_source_phrases(error, text[:MAX_ERROR_CHARACTERS])
                for word in extract_words(phrase)
            }
            if isinstance(error, _ERRORS_WITH_IDENTIFIERS):
                source_words |= extract_words(" ".join(_iter_identifiers(error)))
            text = mask_unlisted_words(mask_error(text), source_words)
    except Exception:  # Methods of the exception class, such as `__str__`, run here and can raise.
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _find_source_phrases(error: BaseException, text: str) -> Iterator[str]:
    """Yield the phrases of the message `text` that come from source code rather than from data.

    These are a prefix that is a constant in the `raise` statement, the operating system's error descriptions, and prose
    constants in the code that led to `error` or to its causes.
    """
    chain = [error]
    while len(chain) < 10 and (cause := chain[-1].__cause__ or chain[-1].__context__) is not None:
        chain.append(cause)
    for chained_error in chain:
        if (
            isinstance(chained_error, OSError)
            and isinstance(chained_error.errno, int)
            and 0 < chained_error.errno < 256
        ):
            yield os.strerror(chained_error.errno)
    yield from (prefix for prefix in _find_raise_constants(error.__traceback__) if text.startswith(prefix))
    constants = {constant for chained_error in chain for constant in _find_string_constants(chained_error)}
    yield from (part for constant in constants for part in re.split(_FORMAT_FIELD, constant) if _is_prose(part, text))


def _iter_identifiers(error: BaseException) -> Iterator[str]:
    """Yield the identifiers in the traceback's functions. A name that `getattr` or `**` takes from data is not one."""
    for code in {frame.f_code for frame, _ in walk_tb(error.__traceback__)}:
        yield from (*code.co_names, *code.co_varnames)


def _is_prose(part: str, text: str) -> bool:
    return part in text and re.search(_PROSE, part) is not None


def _find_raise_constants(traceback: TracebackType | None) -> Iterator[str]:
    """Yield the string constants of the `raise` statement at the end of `traceback`."""
    while traceback and traceback.tb_next:
        traceback = traceback.tb_next
    if traceback is None:
        return
    instructions = list(dis.get_instructions(traceback.tb_frame.f_code))
    last_instruction = next(
        (instruction for instruction in instructions if instruction.offset == traceback.tb_lasti), None
    )
    if (
        last_instruction
        and last_instruction.opname == "RAISE_VARARGS"
        and last_instruction.positions
        and last_instruction.positions.lineno
    ):
        first_line = last_instruction.positions.lineno
        last_line = last_instruction.positions.end_lineno or 0
        for instruction in instructions:
            line = instruction.positions and instruction.positions.lineno
            is_in_raise = line and first_line <= line <= last_line
            if is_in_raise and instruction.opname == "LOAD_CONST" and isinstance(instruction.argval, str):
                yield instruction.argval


def _find_string_constants(error: BaseException) -> Iterator[str]:
    """Yield the string constants of `error`'s class and traceback functions, and the upper-case globals they use."""
    code_objects: set[CodeType] = set()
    for frame, _ in walk_tb(error.__traceback__):
        if frame.f_code not in code_objects:
            code_objects.add(frame.f_code)
            names = (name for name in frame.f_code.co_names if name.isupper() and not is_secret_name(name))
            yield from (value for value in map(frame.f_globals.get, names) if isinstance(value, str))
    for error_class in type(error).__mro__:
        for member in vars(error_class).values():
            if isinstance(member, str):
                yield member
            elif isinstance(code := getattr(member, "__code__", None), CodeType):
                code_objects.add(code)
    yield from (constant for code in code_objects for constant in code.co_consts if isinstance(constant, str))
