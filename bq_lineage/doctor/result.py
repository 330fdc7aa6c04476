"""The result of one `doctor` check."""

from typing import NamedTuple


class CheckResult(NamedTuple):
    name: str
    passed: bool
    message: str
    """What the check found or, on failure, the cause and the suggested fix."""
