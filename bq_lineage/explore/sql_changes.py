"""Compare the SQL of two versions of a table, and attribute the differences to its columns or its rows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from bq_lineage.explore.changes import LineageChange
from bq_lineage.explore.graph.expressions import ExpressionFinder
from bq_lineage.explore.graph.nodes import ROW_SET, LineageNode, Transformation
from bq_lineage.explore.graph.traversal import NodeRef

if TYPE_CHECKING:
    from bq_lineage.sql.column_expressions import SqlExpression


class _Script(NamedTuple):
    writer: Transformation
    sql: str


def _list_scripts(node: LineageNode) -> dict[tuple[str, bool], _Script]:
    """Return the SQL that writes `node`, by job and by whether it is an incremental query."""
    return {
        (writer.job.target or writer.job.name, is_incremental): _Script(writer, sql)
        for writer in node.writers
        for is_incremental, sql in ((False, writer.job.sql), (True, writer.job.incremental_sql))
        if sql
    }


def _pair_scripts(old_node: LineageNode, new_node: LineageNode) -> Iterator[tuple[_Script | None, _Script | None]]:
    """Yield the old and new version of each script that differs in more than whitespace. A missing one is None."""
    old_scripts = _list_scripts(old_node)
    new_scripts = _list_scripts(new_node)
    if not (old_scripts and new_scripts):
        return
    if len(old_scripts) == len(new_scripts) == 1:  # The job may have been renamed.
        old_scripts = dict(zip(new_scripts, old_scripts.values(), strict=True))
    old_texts, new_texts = (
        {" ".join(script.sql.split()) for script in scripts.values()} for scripts in (old_scripts, new_scripts)
    )
    for key in new_scripts | old_scripts:
        old_script = old_scripts.get(key)
        new_script = new_scripts.get(key)
        if old_script and new_script:
            if old_script.sql != new_script.sql:
                yield old_script, new_script
        elif not key[1] and old_texts != new_texts:  # Stored events have no incremental query to compare with.
            yield old_script, new_script


def _list_fingerprints(expressions: Iterable[SqlExpression], *, is_copy: bool) -> list[str]:
    return [expression.fingerprint for expression in expressions if expression.is_copy == is_copy]


def _are_equivalent(old: tuple[SqlExpression, ...], new: tuple[SqlExpression, ...]) -> bool:
    """Return whether `old` and `new` compute the same value from the same input columns."""
    if _list_fingerprints(old, is_copy=False) != _list_fingerprints(new, is_copy=False):
        return False
    # Replacing a star with names adds copies that change nothing, but a self-join differs only in its qualifiers.
    old_copies, new_copies = (
        [fingerprint for fingerprint in _list_fingerprints(side, is_copy=True) if "." in fingerprint]
        for side in (old, new)
    )
    return len(old_copies) != len(new_copies) or old_copies == new_copies


def _format_difference(expressions: tuple[SqlExpression, ...], others: tuple[SqlExpression, ...]) -> str | None:
    other_fingerprints = {expression.fingerprint for expression in others}
    texts = (expression.text for expression in expressions if expression.fingerprint not in other_fingerprints)
    return "; ".join(dict.fromkeys(texts)) or None


class SqlComparer:
    def __init__(self, old_nodes: list[LineageNode], new_nodes: list[LineageNode]) -> None:
        self._old_finder = ExpressionFinder(old_nodes)
        self._new_finder = ExpressionFinder(new_nodes)

    def compare_sql(self, old_node: LineageNode, new_node: LineageNode, *, has_changes: bool) -> list[LineageChange]:
        """Return the columns of `new_node` whose expression changed, and whether its rows changed.

        A difference that cannot be attributed is a change of type `sql`. `has_changes` means that a change to the
        node's columns or edges is reported, which may account for such a difference.
        """
        changes: dict[NodeRef, LineageChange] = {}
        for old_script, new_script in _pair_scripts(old_node, new_node):
            if old_script and new_script:
                for change in self._compare_scripts(old_script, new_script, has_changes=has_changes):
                    changes.setdefault(change.target, change)
            elif not has_changes:
                changes[NodeRef(new_node)] = LineageChange("changed", "sql", NodeRef(new_node))
        return list(changes.values())

    def _compare_scripts(self, old: _Script, new: _Script, *, has_changes: bool) -> list[LineageChange]:
        node = new.writer.output
        sql_change = LineageChange("changed", "sql", NodeRef(node))
        old_script = self._old_finder.analyze_script(*old)
        new_script = self._new_finder.analyze_script(*new)
        if not (old_script and new_script):
            return [] if has_changes or old.sql.split() == new.sql.split() else [sql_change]
        if old_script.fingerprint == new_script.fingerprint:
            return []
        old_output = self._old_finder.find_output_expressions(*old)
        new_output = self._new_finder.find_output_expressions(*new)
        if node.is_job or node.is_routine or not (old_output and new_output):
            return [] if has_changes else [sql_change]
        changes = []
        for path, new_expressions in new_output.columns.items():
            old_expressions = old_output.columns.get(path)
            if old_expressions is not None and not _are_equivalent(old_expressions, new_expressions):
                before = _format_difference(old_expressions, new_expressions)
                after = _format_difference(new_expressions, old_expressions)
                changes.append(LineageChange("changed", "expression", NodeRef(node, path), before=before, after=after))
        if old_script.row_fingerprint != new_script.row_fingerprint or not _are_equivalent(
            old_output.rows, new_output.rows
        ):
            return [*changes, LineageChange("changed", "rows", NodeRef(node, ROW_SET))]
        is_complete = old_script.is_complete and new_script.is_complete
        is_explained = changes or has_changes or len(new_script.outputs.keys() - {None, node.dataset}) > 0
        return changes if is_complete and is_explained else [*changes, sql_change]
