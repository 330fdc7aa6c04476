"""Find the columns that receive unmasked values from a column with a BigQuery policy tag, and have no tag."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from bq_lineage.explore.graph.column_paths import has_path_prefix
from bq_lineage.explore.graph.lineage import LineageGraph
from bq_lineage.explore.graph.nodes import Transformation
from bq_lineage.explore.graph.traversal import NodeRef, find_downstream_edges
from bq_lineage.names import BIGQUERY_NAMESPACE

_MAX_PATH_LENGTH = 12
"""A longer path keeps its first column and its last columns, so that the output stays linear."""


class UntaggedColumn(NamedTuple):
    """A column of a table or an export, which `writer` fills with the values of a tagged column."""

    writer: Transformation
    path: tuple[NodeRef, ...]
    """The shortest chain of columns from a tagged column to this one."""
    is_path_truncated: bool

    @property
    def ref(self) -> NodeRef:
        return self.path[-1]

    def format_path(self) -> str:
        first_label, *other_labels = (node.format_label(path) for node, path in self.path)
        return " → ".join((first_label, *["…"] * self.is_path_truncated, *other_labels))

    def format_message(self) -> str:
        is_export = self.ref.node.dataset.namespace != BIGQUERY_NAMESPACE
        fix = "Mask it, or remove it from the export" if is_export else "Add bigqueryPolicyTags, or mask it"
        label = self.ref.node.format_label(self.ref.path)
        return f"{label} gets unmasked values from a column with a policy tag: {self.format_path()}. {fix}."


def _is_tagged(ref: NodeRef) -> bool:
    path = ref.path or ""
    return any(has_path_prefix(path, tagged) or has_path_prefix(tagged, path) for tagged in ref.node.tagged_columns)


def find_untagged_columns(graph: LineageGraph) -> Iterator[UntaggedColumn]:
    """Yield each untagged column that a tagged column reaches through direct edges that do not mask its values.

    A view is followed but not reported: it cannot have policy tags, and BigQuery enforces those of its tables.
    """
    starts = [NodeRef(node, path) for node in graph.nodes for path in sorted(node.tagged_columns)]
    visited = set(starts)
    queue: deque[tuple[tuple[NodeRef, ...], bool]] = deque(((start,), False) for start in starts)
    while queue:
        path, is_truncated = queue.popleft()
        for edge in find_downstream_edges(path[-1]):
            ref = edge.neighbor
            if not edge.is_direct or edge.is_masked or ref in visited or _is_tagged(ref):
                continue
            visited.add(ref)
            is_too_long = len(path) == _MAX_PATH_LENGTH
            column = UntaggedColumn(
                edge.transformation, (path[0], *path[1 + is_too_long :], ref), is_truncated or is_too_long
            )
            queue.append((column.path, column.is_path_truncated))
            if not (ref.node.kind.endswith("view") or edge.transformation.is_wildcard):
                yield column
