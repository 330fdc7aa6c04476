"""The constant strings that a value may contain, each with the branch choices that produce it.

Strings from mutually exclusive branches are never combined. If `t` is 'a' or 'b', `t || t` is 'aa' or 'bb', never 'ab'.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from bq_lineage.sql.parsing.tokens import PLACEHOLDER
from bq_lineage.sql.resolving.values import UNKNOWN_VALUE, SqlRow

MAX_STRING_ALTERNATIVES = 16

BranchChoices = frozenset[tuple[object, int]]
"""Pairs of a branch point, such as an IF or a loop counter, and the index of the branch that was taken there."""


class PathStep(NamedTuple):
    """An access to an array element or a struct field."""

    position: int
    field: str | None = None
    """The lower-case field name. It is empty until a variable's type supplies it, and None for an array element."""


class StringValue(NamedTuple):
    """One possible string."""

    text: str
    """`PLACEHOLDER` marks each part that is unknown."""
    path: tuple[PathStep, ...] = ()
    """The position of the string within an array or struct value."""
    choices: BranchChoices = frozenset()


StringValues = frozenset[StringValue]
"""The set is empty for NULL."""
UNKNOWN_STRING: StringValues = frozenset([StringValue(PLACEHOLDER)])


def get_distinct_texts(strings: StringValues) -> list[str]:
    return sorted({string.text for string in strings})


def _add_choice(strings: StringValues, branch_point: object, branch_index: int) -> StringValues:
    return frozenset(
        StringValue(text, path, choices | {(branch_point, branch_index)}) for text, path, choices in strings
    )


def merge_strings(first: StringValues, second: StringValues, branch_point: object) -> StringValues:
    """Return the strings of a value that is `first` or `second`, depending on the branch taken at `branch_point`."""
    if first == second:
        return first
    if len(first) + len(second) > MAX_STRING_ALTERNATIVES:
        return UNKNOWN_STRING
    return _add_choice(first, branch_point, 0) | _add_choice(second, branch_point, 1)


def widen_strings(before: StringValues, after: StringValues) -> StringValues:
    """Merge the strings `before` and `after` a loop iteration.

    If the iteration adds a string, the result is unknown, so that the loop reaches a fixed point.
    """
    if not before or before == after:
        return after
    return before if {string[:2] for string in after} <= {string[:2] for string in before} else UNKNOWN_STRING


def apply_function(function: Callable[..., str], arguments: Sequence[StringValues]) -> StringValues:
    """Apply `function` to each combination of `arguments` whose branch choices are compatible."""
    if not arguments or any(string.path for strings in arguments for string in strings):
        return UNKNOWN_STRING
    combinations: list[tuple[list[str], BranchChoices]] = [([], frozenset())]
    for strings in arguments:
        if len(strings) == 1 and not (only_string := next(iter(strings))).choices:
            for texts, _ in combinations:
                texts.append(only_string.text)
            continue
        extended = (
            ([*texts, string.text], choices | string.choices) for texts, choices in combinations for string in strings
        )
        # Discard the combinations that take two different branches at one branch point.
        combinations = [(texts, choices) for texts, choices in extended if len(dict(choices)) == len(choices)]
        if len(combinations) > MAX_STRING_ALTERNATIVES:
            return UNKNOWN_STRING
    return frozenset(StringValue(function(*texts), (), choices) for texts, choices in combinations)


def _nest_strings(members: Iterable[StringValues], field: str | None) -> StringValues:
    return frozenset(
        StringValue(text, (PathStep(position, field), *path), choices)
        for position, strings in enumerate(members)
        for text, path, choices in strings
    )


def build_struct(fields: Iterable[StringValues]) -> StringValues:
    return _nest_strings(fields, "")


def build_array(elements: Iterable[StringValues]) -> StringValues:
    return _nest_strings(elements, None)


@lru_cache(maxsize=4)  # A variable is read far more often than it changes.
def assign_field_names(strings: StringValues, row: SqlRow) -> StringValues:
    """Return `strings` with the field names of the struct type `row` in their paths. Fields match by position."""

    def name_path_steps(path: tuple[PathStep, ...], row: SqlRow | None) -> Iterator[PathStep]:
        for position, field in path:
            if field is None:
                yield PathStep(position)
                continue
            is_known = row and not row.unknown_columns and position < len(row.entries)
            name, value = row.known_columns[position] if row and is_known else (None, UNKNOWN_VALUE)
            yield PathStep(position, (name or "").lower())
            row = value.row

    return frozenset(StringValue(text, tuple(name_path_steps(path, row)), choices) for text, path, choices in strings)


def get_field(struct: StringValues, name: str) -> StringValues:
    """Return the strings of the field `name` of `struct`."""
    field_strings = (
        string._replace(path=string.path[1:]) if string.path else string._replace(text=PLACEHOLDER)
        for string in struct
        if not string.path or string.path[0].field == name.lower()
    )
    return frozenset(field_strings) or UNKNOWN_STRING


@lru_cache(maxsize=4)
def get_elements(array: StringValues) -> Mapping[int, StringValues]:
    """Return the elements of `array` by position, or an empty mapping unless the whole array is known."""
    if not all(string.path and string.path[0].field is None for string in array):
        return {}
    elements: dict[int, list[StringValue]] = {}
    for text, path, choices in array:
        elements.setdefault(path[0].position, []).append(StringValue(text, path[1:], choices))
    return {position: frozenset(elements[position]) for position in sorted(elements)}


class LoopUnrolling:
    """The state of a loop body that is interpreted once for each array element that the loop's counter selects.

    Without unrolling, the sources that one iteration writes to a temporary table would reach the outputs of another.
    """

    def __init__(self, max_iterations: int) -> None:
        self.max_iterations = max_iterations
        self.counter: object = None
        self.pending_indexes: list[int] = []
        """The element indexes that remain, starting with the current one. The first iteration sets them."""


def select_element(
    array: StringValues, counter: object, loops: Sequence[LoopUnrolling], base_index: int = 0
) -> StringValues:
    """Return the elements of `array` that `counter`, which starts at `base_index`, may select.

    If one of the enclosing `loops` is or can be unrolled on `counter`, only its current element is returned.
    """
    elements = {position + base_index: element for position, element in get_elements(array).items()}
    loop = next((loop for loop in loops if loop.counter == counter), None)
    if loop is None and loops and loops[-1].counter is None and 0 < len(elements) <= loops[-1].max_iterations:
        loop = loops[-1]
        loop.counter = counter
        loop.pending_indexes = list(elements)
    indexes = loop.pending_indexes[:1] if loop and loop.pending_indexes[0] in elements else elements
    return frozenset().union(*(_add_choice(elements[index], counter, index) for index in indexes)) or UNKNOWN_STRING
