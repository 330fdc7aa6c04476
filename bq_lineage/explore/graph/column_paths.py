"""Operations on column paths: the dotted names of columns and nested fields, such as `address.city`."""

from itertools import accumulate


def get_root_column(path: str) -> str:
    return path.partition(".")[0]


def get_parent_path(path: str) -> str:
    """Return the path of the struct that contains `path`, or "" for a top-level column."""
    return path.rpartition(".")[0]


def get_leaf_name(path: str) -> str:
    return path.rpartition(".")[2]


def list_path_prefixes(path: str) -> list[str]:
    """Return the paths from the top-level column down to `path`: `a.b` has the prefixes `a` and `a.b`."""
    return list(accumulate(path.split("."), "{}.{}".format))


def has_path_prefix(path: str, prefix: str) -> bool:
    """Return whether `path` is `prefix` or one of its nested fields."""
    return path == prefix or path.startswith(prefix + ".")
