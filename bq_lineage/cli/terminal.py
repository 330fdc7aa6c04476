"""A command's output on standard error: log lines, the progress bar and the summary."""

import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from bq_lineage.environment import is_cloud_run
from bq_lineage.runtime.log_format import JsonFormatter, MaskingFormatter

if TYPE_CHECKING:
    from bq_lineage.delivery.report import Report
    from bq_lineage.tally import Tally

log = logging.getLogger("bq_lineage")

_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, because the progress bar replaces it to print log lines above the bar."""

    def emit(self, record: logging.LogRecord) -> None:
        print(_CONTROL_CHARACTER_PATTERN.sub("?", self.format(record)), file=sys.stderr, flush=True)


class _TextFormatter(MaskingFormatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("Error: " if record.levelno >= logging.ERROR else "") + super().format(record)


@contextmanager
def log_to_stderr() -> Iterator[None]:
    """Write the package's log to standard error: as JSON on Cloud Run, and otherwise as text."""
    previous_level = log.level
    handler = _StderrHandler()
    handler.setFormatter(JsonFormatter() if is_cloud_run() else _TextFormatter())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(previous_level)


@contextmanager
def show_progress(get_report: Callable[[], "Report"], *, is_enabled: bool) -> Iterator[None]:
    """Show a progress bar for the counts from `get_report`, if `is_enabled` and standard error is a terminal."""
    if not (is_enabled and sys.stderr.isatty()):
        yield
        return
    from rich.console import Console
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table

    def render_bar() -> Table:
        report = get_report()
        finished_count = report.sent + report.already_sent + report.updated + report.repeated + report.rejected
        total_count = finished_count + report.waiting
        grid = Table.grid(padding=(0, 1))
        grid.add_row(
            ProgressBar(total_count, finished_count, width=30, pulse=not report.waiting),
            f"{finished_count:,} of {total_count:,} events" if report.built else "Reading",
        )
        return grid

    with Live(console=Console(stderr=True), get_renderable=render_bar, transient=True, redirect_stdout=False):
        yield


def log_summary(report: "Report", tally: "Tally", *, dry_run: bool, action_count: int | None = None) -> None:
    """Log the summary line. With `action_count`, the number of reported actions, `tally` counts Dataform actions."""
    event_counts = {
        "sent": report.sent,
        "already sent": report.already_sent,
        "updated": report.updated,
        "repeated": report.repeated,
        "waiting": report.waiting,
        "rejected": report.rejected,
    }
    input_counts = {
        "bad records": tally.refused,
        "unfinished": tally.unfinished,
        "skipped": tally.skipped.total(),
        "unresolved": tally.unresolved,
    }
    event_parts = [f"{report.built:,} built and none sent (dry run)"] if dry_run else []
    event_parts += [
        f"{count:,} {name}" for name, count in event_counts.items() if count or (name == "sent" and not dry_run)
    ]
    skip_reasons = ", ".join(f"{count:,} {reason}" for reason, count in tally.skipped.most_common() if count)
    labels = {"skipped": f"skipped ({skip_reasons})"}
    if action_count is not None:
        labels["bad records"] = "could not be read"
    elif tally.refused == 1:
        labels["bad records"] = "bad record"
    input_parts = {name: f"{count:,} {labels.get(name, name)}" for name, count in input_counts.items() if count}
    fields = {name.replace(" ", "_"): count for name, count in (event_counts | input_counts).items()}
    if action_count is None:
        summary = f"Events: {', '.join([*event_parts, *input_parts.values()])}."
    else:
        unresolved = f" Unresolved references: {tally.unresolved:,}." if input_parts.pop("unresolved", None) else ""
        action_parts = [f"{action_count:,} reported", *input_parts.values()]
        summary = f"Events: {', '.join(event_parts)}. Actions: {', '.join(action_parts)}.{unresolved}"
        fields["actions"] = action_count
    for error_message in report.remedies:
        log.warning("%s", error_message)
    level = logging.WARNING if report.waiting or report.rejected or tally.refused else logging.INFO
    log.log(level, "%s", summary, extra={"fields": {"built": report.built, **fields}})
