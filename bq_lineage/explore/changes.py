"""The elements of the result of `diff`."""

from dataclasses import dataclass, field
from typing import Literal

from bq_lineage.explore.graph.jobs import JobSummary
from bq_lineage.explore.graph.nodes import LineageNode, Transformation
from bq_lineage.explore.graph.traversal import NodeRef
from bq_lineage.model import UnresolvedItem

ChangeType = Literal["added", "removed", "changed"]


@dataclass
class LineageChange:
    """One difference between the old and the new graph."""

    change_type: ChangeType
    element_type: Literal["table", "column", "edge", "expression", "rows", "sql", "unresolved", "invalid", "untagged"]
    target: NodeRef
    """The changed table or column. For an edge, its output."""
    source: NodeRef | None = None
    """For an edge, its input."""
    before: str | None = None
    after: str | None = None
    broken_readers: list[Transformation] = field(default_factory=list)
    """The transformations in the new graph that still read the removed `target`."""
    error: str | None = None
    """Why `job` will fail."""
    warning: str | None = None
    job: JobSummary | None = None
    """The job in the new graph that `error` or `warning` refers to."""
    item: UnresolvedItem | None = None
    """The newly unresolved or invalid reference."""
    affected_nodes: list[LineageNode] = field(default_factory=list)
    is_affected_truncated: bool = False
    """Whether more nodes are downstream than `affected_nodes` lists."""

    @property
    def is_breaking(self) -> bool:
        return bool(self.broken_readers or self.error)
