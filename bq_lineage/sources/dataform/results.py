"""The outcome of a Dataform run, independent of its input format, and the messages that describe it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, get_args

from bq_lineage.model import Dataset, RunStatus

OutcomeState = RunStatus | Literal["skipped", "disabled", "unfinished"]

UPGRADE_ADVICE = "It may come from a newer Dataform release: upgrade bq-lineage and read the results again."

_MAX_NAMES_IN_SUMMARY = 10
_MAX_QUOTED_LENGTH = 120


@dataclass(slots=True, kw_only=True, eq=False)
class ActionOutcome:
    """How one action ended."""

    name: str
    """`dataset.name`, as the CLI prints it."""
    state: OutcomeState
    project: str | None = None
    type: str | None = None
    table_type: str | None = None
    is_incremental: bool | None = None
    """True if the log's label shows that rows were added to an existing table."""
    job_ids: tuple[str, ...] = ()
    error: str | None = None
    statements: tuple[str, ...] = ()
    """The executed SQL: every task's in a RunResult, and the failed task's in a log."""
    started: datetime | None = None
    ended: datetime | None = None

    @property
    def has_run(self) -> bool:
        return self.state in get_args(RunStatus)


@dataclass(slots=True, kw_only=True)
class RunOutcome:
    """How one run ended."""

    format: Literal["log", "RunResult"] = "log"
    actions: list[ActionOutcome] = field(default_factory=list)
    state: OutcomeState | None = None
    """None if the input does not state it, so that it is derived from `actions`."""
    error: str | None = None
    started: datetime | None = None
    ended: datetime | None = None
    is_dry_run: bool = False
    lists_all_selected: bool = False
    """Whether an action that is absent from `actions` is known not to have been selected."""
    is_cli_3_5: bool | None = None
    """Whether the CLI was 3.5 or later, if the input shows it."""
    unreadable: list[str] = field(default_factory=list)
    """An error message for each action whose outcome is in an unknown form."""
    warnings: list[str] = field(default_factory=list)


def format_failure_summary(failed_names: Sequence[str]) -> str:
    """Return the error message of a parent run, given `failed_names`, the names of its failed actions."""
    omitted_count = len(failed_names) - _MAX_NAMES_IN_SUMMARY
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return f"Failed: {', '.join(failed_names[:_MAX_NAMES_IN_SUMMARY])}{suffix}"


def format_unreadable_summary(unreadable_count: int) -> str:
    """Return the error message of a parent run with `unreadable_count` actions in an unknown form."""
    return f"The status is unknown, because bq-lineage could not read {unreadable_count} of the actions."


def format_unknown_kind(target: Dataset, kind: str) -> str:
    return f"action {target.name} is of the unknown kind {quote_text(kind)}. {UPGRADE_ADVICE}"


def format_unknown_status(subject: str, status: str) -> str:
    return f"{subject} has the unknown status {quote_text(status)}. {UPGRADE_ADVICE}"


def quote_text(text: str) -> str:
    """Return an unrecognized label, status or kind in quotes, truncated for an error message."""
    return repr(text.strip()[:_MAX_QUOTED_LENGTH])
