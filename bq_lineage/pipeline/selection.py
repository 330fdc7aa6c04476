"""Select the runs to report, by shard and by action tag or name."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase

from bq_lineage import names
from bq_lineage.errors import InvalidArgumentError
from bq_lineage.model import Action, Run

Shard = tuple[int, int]
"""The zero-based index of a shard, and the number of shards."""

Patterns = str | Iterable[str]
"""One action tag or name, or several. `*` is a wildcard."""

ShardFilter = Callable[[str], bool]
"""Returns whether a shard key belongs to one shard."""


def make_shard_filter(shard: Shard | None) -> ShardFilter | None:
    """Return the filter for `shard`, or None if it has every key. The hash is stable across machines and releases."""
    if shard is None or shard == (0, 1):
        return None
    index, count = shard
    if not 0 <= index < count:
        raise InvalidArgumentError("shard", shard, "the index must be at least 0 and less than the shard count")
    return lambda key: int.from_bytes(hashlib.sha256(key.encode(errors="replace")).digest()[:8]) % count == index


def get_shard_key(run: Run) -> str:
    """Return the key that assigns `run` to a shard."""
    if run.action:
        return run.action.target.name
    task_or_invocation = run.task or run.invocation
    return task_or_invocation.name if task_or_invocation else run.jobs[0].id


def list_patterns(patterns: Patterns | None) -> list[str]:
    """Return `patterns` as a list. A string is one pattern, not a sequence of characters."""
    return [patterns] if patterns and isinstance(patterns, str) else list(patterns or ())


def matches_any_pattern(action: Action, patterns: Iterable[str]) -> bool:
    """Return whether one of `patterns` matches a tag, `name`, `dataset.name` or `project.dataset.name` of `action`."""
    _, dataset, name = names.split_table_name(action.target)
    candidates = (*action.tags, *(f"tag:{tag}" for tag in action.tags), name, f"{dataset}.{name}", action.target.name)
    return any(fnmatchcase(candidate, pattern) for pattern in patterns for candidate in candidates)


def is_action_selected(action: Action, select: Sequence[str], exclude: Sequence[str]) -> bool:
    """Return whether `action` matches `select` and does not match `exclude`. An empty `select` matches every action."""
    if select and not matches_any_pattern(action, select):
        return False
    return not (exclude and matches_any_pattern(action, exclude))
