"""Parse the log of `dataform run`: one block per action, with failures on stderr and the rest on stdout.

A line is classified by the first of Dataform's keywords in it, so any prefix that a CI system adds is ignored.
A heading with an unknown label is recognized by its structure, and reported in `RunOutcome.unreadable`.
"""

import re
from collections.abc import Collection, Iterable
from itertools import takewhile

from bq_lineage.errors import LineageError
from bq_lineage.sources.dataform.console import LogLine
from bq_lineage.sources.dataform.results import UPGRADE_ADVICE, ActionOutcome, OutcomeState, RunOutcome, quote_text

RUNNING_LINE = "Running..."

_LABELS_BEFORE_3_5: dict[str, tuple[str, OutcomeState]] = {
    "Dataset created": ("table", "COMPLETE"),
    "Dataset creation failed": ("table", "FAIL"),
    "Skipping dataset creation": ("table", "skipped"),
    "Dataset creation disabled": ("table", "disabled"),
}
_UPDATE_LABELS: dict[str, tuple[str, OutcomeState]] = {
    "Table updated": ("table", "COMPLETE"),
    "Table update failed": ("table", "FAIL"),
    "Skipping table update": ("table", "skipped"),
    "Table update disabled": ("table", "disabled"),
}
_LABELS_SINCE_3_5: dict[str, tuple[str, OutcomeState]] = {
    **_UPDATE_LABELS,
    "Table creation failed": ("table", "FAIL"),
    "Skipping table creation": ("table", "skipped"),
    "Table creation disabled": ("table", "disabled"),
}
_LABELS: dict[str, tuple[str, OutcomeState]] = {
    **_LABELS_BEFORE_3_5,
    **_LABELS_SINCE_3_5,
    "Table created": ("table", "COMPLETE"),
    "Assertion passed": ("assertion", "COMPLETE"),
    "Assertion failed": ("assertion", "FAIL"),
    "Skipping assertion execution": ("assertion", "skipped"),
    "Assertion execution disabled": ("assertion", "disabled"),
    "Operation completed successfully": ("operation", "COMPLETE"),
    "Operation failed": ("operation", "FAIL"),
    "Skipping operation execution": ("operation", "skipped"),
    "Operation execution disabled": ("operation", "disabled"),
    "Property graph created": ("propertyGraph", "COMPLETE"),
    "Property graph creation failed": ("propertyGraph", "FAIL"),
    "Skipping property graph creation": ("propertyGraph", "skipped"),
    "Property graph creation disabled": ("propertyGraph", "disabled"),
}
_TABLE_TYPES = ("table", "view", "incremental")
_AFTER_PREFIX = r"(?<![^\s|:\]])"
_KEYWORD = re.compile(
    rf"{_AFTER_PREFIX}(?:"
    rf"(?P<label>{'|'.join(_LABELS)}):"
    r"|(?P<job_ids>jobId:)"
    r"|(?P<bytes_billed>Bytes billed:)"
    r"|(?P<sql>>(?: |$))"
    r"|(?P<error>(?:bigquery|JiT compilation|Unexpected execution) error:|Error setting metadata:)"
    r"|(?P<step>Deleted existing |Would delete existing )"
    r"|(?P<location_warning>Warning: defaultLocation \")"
    r"|(?P<warning>The `\w++` (?:option|method) is deprecated|Warning: |\(node:\d++\) |\[lineage\] )"
    r"|(?P<running>Running\.\.\.\s*+$)"
    r"|(?P<dry_run>Dry running \(|Dry run \(--dry-run\)|(?:Table|Dataset|Assertion|Operation|Property graph) dry run )"
    r"|(?P<no_actions>No actions to run\.)"
    r"|(?P<stop>Run cancelled\.\s*+$|Run timed out(?: after [\d.]++ seconds \(--execution-timeout\))?\.\s*+$)"
    r"|(?P<fatal_error>Dataform encountered an error:|Compilation errors:|Unit tests did not pass)"
    r")"
)
_UNKNOWN_HEADING = re.compile(rf"{_AFTER_PREFIX}(?P<label>[A-Z][A-Za-z() -]{{0,80}}+):(?= )")
_SUBJECT = re.compile(
    r"(?P<gap>\s++)(?P<name>[\w-]*+\.\S.*?)(?:\s\[(?!disabled)(?P<type>[\w -]++)\])?(?:\s\[disabled\])?"
    r"(?:\s\((?P<remark>Run [^)]*+|jobId: [^)]*+)\))?\s*+"
)
_MAX_HEADING_LENGTH = 4096
_JOB_ID = re.compile(r"dataform-[\w-]++")
_ONLY_JOB_IDS = re.compile(r"(?:\s*+dataform-[\w-]++,)++\s*+")
_MAX_ERROR_LINES = 50
_INDENT = "  "


class TruncatedLogError(LineageError):
    """The log starts or ends inside an action's block."""

    def __init__(self, source_name: str, verb: str) -> None:
        super().__init__(
            f"{source_name}: the log is truncated: it {verb} in the middle of an action's lines. Save the whole output."
        )


def parse_log(lines: Iterable[LogLine], action_names: Collection[str], source_name: str) -> RunOutcome | None:
    """Return the one run in `lines`, or None if they contain nothing that `dataform run` prints.

    `action_names` has the `dataset.name` of each action in the graph.
    """
    parser = _LogParser(action_names, source_name)
    for line in lines:
        parser.read_line(line)
    return parser.finish()


class _FailureText:
    """The SQL and error that follow a failure's heading. They are on stderr, so stdout lines can lie between them."""

    def __init__(self, action: ActionOutcome, prefix_length: int) -> None:
        self.action = action
        self.prefix_length = prefix_length
        self.sql_lines: list[str] = []
        self.extra_error_lines: list[str] = []

    def start_error(self, text: str, position: int) -> None:
        self.action.error = text[position:].rstrip()
        self.prefix_length = max(position - len(_INDENT), 0)
        if self.sql_lines:
            self.action.statements = ("\n".join(self.sql_lines),)

    def add_line(self, text: str) -> None:
        """Add a line that has no keyword. The first indented line after the heading starts the error."""
        content = text[self.prefix_length :]
        if self.action.error is None:
            if content.startswith(_INDENT) and content[len(_INDENT) :][:1].strip():
                self.start_error(text, self.prefix_length + len(_INDENT))
        elif len(self.extra_error_lines) < _MAX_ERROR_LINES:
            self.extra_error_lines.append(content.rstrip())

    def end_error(self, *, is_delimited: bool) -> None:
        """Unless Dataform's next line delimits the error, keep only indented lines: others may be a CI system's."""
        lines = self.extra_error_lines
        kept_lines = lines if is_delimited else takewhile(lambda text: not text[:1].strip(), lines)
        if self.action.error:
            self.action.error = "\n".join([self.action.error, *kept_lines]).rstrip()


class _LogParser:
    def __init__(self, action_names: Collection[str], source_name: str) -> None:
        self._action_names = action_names
        self._source_name = source_name
        self._outcome = RunOutcome()
        self._has_dataform_lines = False
        self._in_dry_run = False
        self._has_new_running_line = False
        self._has_run_started = False
        self._has_stdout_block = False
        self._fatal_error: str | None = None
        self._block: ActionOutcome | None = None
        self._block_has_job_ids = False
        self._are_blocks_interleaved = False
        self._awaits_bytes_billed = False
        self._failure: _FailureText | None = None
        self._unclassified_line: str | None = None
        """The previous non-blank line, if it had no keyword."""
        self._ends_inside_heading = False

    def read_line(self, line: LogLine) -> None:
        keyword = _KEYWORD.search(line.text)
        kind = keyword.lastgroup if keyword else None
        if line.text.strip():
            self._ends_inside_heading = False
        if keyword is None or kind is None or (kind == "sql" and not self._awaits_error):
            self._read_unclassified_line(line)
            return
        remainder = line.text[keyword.end() :]
        if kind == "label":
            self._read_heading(keyword[kind], remainder, keyword.start(), line)
        elif kind in ("running", "dry_run", "no_actions", "stop", "fatal_error"):
            self._read_run_line(kind, keyword[kind], remainder, line)
        elif kind in ("warning", "location_warning"):
            if kind == "location_warning":
                self._outcome.is_cli_3_5 = True
            self._end_failure(is_delimited=False)
            return
        elif not self._in_dry_run:
            self._read_block_line(kind, keyword.start(), remainder, line)
        self._unclassified_line = None

    @property
    def _awaits_error(self) -> bool:
        return self._failure is not None and self._failure.action.error is None

    def _read_block_line(self, kind: str, position: int, remainder: str, line: LogLine) -> None:
        if kind == "job_ids":
            self._read_job_ids(remainder, line)
        elif kind == "bytes_billed":
            self._awaits_bytes_billed = False
        elif kind == "sql" and self._failure:
            self._failure.sql_lines.append(remainder)
        elif kind == "error" and self._failure and self._awaits_error:
            self._failure.start_error(line.text, position)
        elif kind == "error" and self._failure is None and (self._block or self._has_new_running_line):
            # The line itself is not quoted, because an error can contain data values.
            self._start_unreadable_block("an action failed, but its heading is missing or in an unknown form", line)
            assert self._failure is not None
            self._failure.start_error(line.text, position)

    def _read_unclassified_line(self, line: LogLine) -> None:
        text = line.text
        if self._awaits_bytes_billed and self._block and self._block.job_ids and _ONLY_JOB_IDS.fullmatch(text):
            self._block.job_ids += tuple(_JOB_ID.findall(text))  # PowerShell wraps long lines
            return
        if not self._in_dry_run and (heading := self._find_unknown_heading(text)):
            self._start_unreadable_block(f"the log has the unknown action heading {quote_text(heading)}", line)
            self._unclassified_line = None
            return
        if self._failure:
            self._failure.add_line(text)
        if content := text.strip():
            self._unclassified_line = content
            self._ends_inside_heading = any(label.startswith(content) for label in _LABELS)

    def _find_unknown_heading(self, text: str) -> str | None:
        """Return `text` without its prefix if it has the form `Label:  dataset.name [type]` with a known name."""
        for heading in _UNKNOWN_HEADING.finditer(text[:_MAX_HEADING_LENGTH]):
            subject = _parse_subject(text[heading.end() :])
            if subject and subject["name"] in self._action_names and (subject["type"] or len(subject["gap"]) > 1):
                return text[heading.start() :]
        return None

    def _start_unreadable_block(self, cause: str, line: LogLine) -> None:
        """Report `cause`, and consume the block's job ids and error so that no other action receives them."""
        self._end_failure(is_delimited=True)
        self._outcome.unreadable.append(f"{cause}. {UPGRADE_ADVICE}")
        self._start_block(ActionOutcome(name="", state="FAIL"), 0, line)
        assert self._failure is not None
        self._failure.prefix_length = _MAX_HEADING_LENGTH  # only a keyword starts its error

    def _read_run_line(self, kind: str, keyword: str, remainder: str, line: LogLine) -> None:
        self._has_dataform_lines = True
        self._end_failure(is_delimited=kind == "stop")
        if kind == "running":
            self._in_dry_run = False
            self._has_new_running_line = True
            self._fatal_error = None
            if not self._has_stdout_block:
                self._outcome.started = line.time
            return
        if kind == "dry_run":
            self._in_dry_run = True
        elif kind == "no_actions":
            self._fatal_error = None
        elif kind == "fatal_error":
            self._fatal_error = f"{keyword}{remainder}".strip()
        elif not self._in_dry_run:
            self._record_stop(keyword.strip())
        self._outcome.ended = line.time

    def _record_stop(self, reason: str) -> None:
        is_timeout = reason.startswith("Run timed out")
        self._outcome.state = "FAIL" if is_timeout else "ABORT"
        self._outcome.error = reason if is_timeout else None

    def _read_heading(self, label: str, remainder: str, prefix_length: int, line: LogLine) -> None:
        action_type, state = _LABELS[label]
        subject = _parse_subject(remainder)
        name = subject["name"] if subject else ""
        table_type = subject["type"] if subject else None
        if table_type and f"{name} [{table_type}]" in self._action_names:
            name, table_type = f"{name} [{table_type}]", None
        # The CLI prints two spaces after a label. Other tools print "Assertion failed:" too, with one.
        is_heading = subject and (len(subject["gap"]) > 1 or name in self._action_names)
        if not (subject and is_heading) or (action_type == "table" and not table_type):
            self._read_unclassified_line(line)
            self._ends_inside_heading = remainder.startswith(_INDENT) or not remainder.strip()
            return
        self._has_dataform_lines = True
        if self._in_dry_run and state in ("skipped", "disabled"):  # a dry run has labels of its own for the others
            return
        self._in_dry_run = False
        if table_type not in (None, *_TABLE_TYPES):
            self._start_unreadable_block(f"action {name} has the unknown type {quote_text(table_type or '')}", line)
            return
        if self._has_new_running_line and (self._has_run_started or self._has_stdout_block):
            raise LineageError(
                f"{self._source_name}: contains the output of more than one `dataform run`. "
                "Save each run to its own file."
            )
        self._end_failure(is_delimited=True)
        remark = subject["remark"] or ""
        action = ActionOutcome(
            name=name,
            state=state,
            type=action_type,
            table_type=table_type,
            is_incremental=True if label in _UPDATE_LABELS else None,
            job_ids=tuple(_JOB_ID.findall(remark)),
            ended=line.time,
        )
        self._outcome.actions.append(action)
        self._start_block(action, prefix_length, line)
        self._has_stdout_block |= state != "FAIL"
        if label in _LABELS_SINCE_3_5 or label in _LABELS_BEFORE_3_5:
            self._outcome.is_cli_3_5 = label in _LABELS_SINCE_3_5
        if remark.startswith("Run "):
            self._record_stop(f"{remark}.")

    def _start_block(self, action: ActionOutcome, prefix_length: int, line: LogLine) -> None:
        # If the previous success has not printed its job ids yet, they can follow as if they were this action's.
        previous = self._block
        self._are_blocks_interleaved = bool(previous and previous.state == "COMPLETE" and not self._block_has_job_ids)
        self._block = action
        self._block_has_job_ids = False
        self._has_dataform_lines = True
        self._has_run_started |= self._has_new_running_line
        self._has_new_running_line = False
        self._outcome.ended = line.time
        if action.state == "FAIL":
            self._failure = _FailureText(action, prefix_length)

    def _read_job_ids(self, remainder: str, line: LogLine) -> None:
        job_ids = tuple(_JOB_ID.findall(remainder))
        if not job_ids and remainder.strip() and not "dataform-".startswith(remainder.strip()):
            return  # another tool's job
        expects_job_ids = self._block and self._block.has_run and not self._block_has_job_ids
        if not expects_job_ids and self._unclassified_line and (self._block or self._has_new_running_line):
            heading = quote_text(self._unclassified_line)
            self._start_unreadable_block(f"the log has the unknown action heading {heading}", line)
            expects_job_ids = True
        if self._block is None:
            raise TruncatedLogError(self._source_name, "starts")
        self._awaits_bytes_billed = True
        self._block_has_job_ids = True
        if expects_job_ids and not self._are_blocks_interleaved:
            self._block.job_ids = job_ids
        else:
            self._block.job_ids = ()
            self._outcome.warnings.append(
                "stdout and stderr are interleaved within an action's lines, so some actions have no job id. "
                "Save the output with `2>&1`."
            )

    def _end_failure(self, *, is_delimited: bool) -> None:
        if self._failure and self._failure.action.error:
            self._failure.end_error(is_delimited=is_delimited)
            self._failure = None

    def _ends_inside_block(self) -> bool:
        """The CLI writes each block at once, so even the log of a killed run has only complete blocks."""
        *earlier, last = self._outcome.actions
        # Every success has job ids or, in older versions, none has.
        lacks_job_ids = (
            last.state == "COMPLETE"
            and not last.job_ids
            and any(action.job_ids for action in earlier)
            and all(action.job_ids for action in earlier if action.state == "COMPLETE")
        )
        lacks_error = bool(
            self._failure
            and self._failure.action in self._outcome.actions
            and self._awaits_error
            and (self._failure.sql_lines or any(action.job_ids for action in self._outcome.actions))
        )
        return self._ends_inside_heading or self._awaits_bytes_billed or lacks_job_ids or lacks_error

    def finish(self) -> RunOutcome | None:
        outcome = self._outcome
        if outcome.actions and self._ends_inside_block():
            raise TruncatedLogError(self._source_name, "ends")
        self._end_failure(is_delimited=False)
        has_blocks = self._block is not None
        is_running = self._has_new_running_line and not self._in_dry_run
        if self._fatal_error and (is_running or has_blocks):
            outcome.state = "FAIL"
            outcome.error = self._fatal_error
        elif is_running and not has_blocks and outcome.state is None:
            outcome.state = "unfinished"
        elif self._fatal_error:
            raise LineageError(f"{self._source_name}: Dataform stopped before it ran any action. Fix the error in it.")
        outcome.is_dry_run = self._in_dry_run and not has_blocks
        return outcome if self._has_dataform_lines else None


def _parse_subject(text: str) -> re.Match[str] | None:
    """Match what follows a label: the action's name, its table type and a remark in parentheses."""
    return _SUBJECT.fullmatch(text) if len(text) <= _MAX_HEADING_LENGTH else None
