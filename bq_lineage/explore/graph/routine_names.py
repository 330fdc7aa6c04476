"""Find the persistent functions and procedures that SQL defines and calls."""

import re
from collections.abc import Iterator, Set
from typing import NamedTuple

from bq_lineage.sql.literals import strip_literals

_NAME_PART = r"(?:`[^`\n]++`|[\w-]++)"
_PATH = rf"{_NAME_PART}(?:\s*+\.\s*+{_NAME_PART}){{0,2}}+"
_PATH_BEFORE_PARENTHESIS = re.compile(rf"(?<![\w.`-])({_PATH})\s*+\(")
_CREATE_ROUTINE = re.compile(
    r"\bCREATE\s++(?:OR\s++REPLACE\s++)?(?:(?:TABLE|AGGREGATE)\s++)?(?:FUNCTION|PROCEDURE)\s++"
    rf"(?:IF\s++NOT\s++EXISTS\s++)?({_PATH})\s*+\(",
    re.IGNORECASE,
)
_WRITE_TARGET = re.compile(
    rf"\s*+(?:CREATE[\w\s]{{0,30}}?\b(?:TABLE|VIEW)(?:\s++IF\s++NOT\s++EXISTS)?|(?:INSERT|MERGE)(?:\s++INTO)?|UPDATE)\s++({_PATH})",
    re.IGNORECASE,
)
_LAST_PART_BEFORE_PARENTHESIS = re.compile(r"\.\s*+`?(\w++)`?\s*+\(")
_ROUTINE_KEYWORD = re.compile("FUNCTION|PROCEDURE", re.IGNORECASE)


class RoutineCall(NamedTuple):
    name: str
    """`project.dataset.routine`."""
    written_table: str | None
    """The unqualified name of the table that the calling statement writes, if it has one."""


def _qualify_routine(path: str, project: str | None) -> str | None:
    name = re.sub(r"[`\s]", "", path)
    name = name[len("SAFE.") :] if name.upper().startswith("SAFE.") else name
    if name.count(".") == 1:
        return project and f"{project}.{name}"
    return name if "." in name else None


def find_defined_routines(sql: str, project: str | None) -> list[str]:
    """Return the full names of the routines that `sql` creates. `project` qualifies `dataset.routine`.

    >>> find_defined_routines("CREATE OR REPLACE FUNCTION ds.net(x INT64) AS (x)", "acme")
    ['acme.ds.net']
    """
    paths = _CREATE_ROUTINE.findall(strip_literals(sql)) if _ROUTINE_KEYWORD.search(sql) else []
    return [name for path in paths if (name := _qualify_routine(path, project))]


def find_routine_calls(sql: str, project: str | None, short_names: Set[str]) -> Iterator[RoutineCall]:
    """Yield the calls in `sql` of qualified names whose last part is in `short_names`."""
    if short_names.isdisjoint(_LAST_PART_BEFORE_PARENTHESIS.findall(sql)):
        return
    for statement in strip_literals(sql).split(";"):
        for path in dict.fromkeys(_PATH_BEFORE_PARENTHESIS.findall(_CREATE_ROUTINE.sub("(", statement))):
            if (name := _qualify_routine(path, project)) and name.rpartition(".")[2] in short_names:
                target = _WRITE_TARGET.match(statement)
                yield RoutineCall(name, target and target[1].rpartition(".")[2].strip("` "))
