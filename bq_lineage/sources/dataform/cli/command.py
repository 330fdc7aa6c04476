"""Run `dataform run`, and turn its output into Runs while it runs and when it ends."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import UTC, datetime
from functools import cached_property
from itertools import islice
from pathlib import Path

from bq_lineage.errors import LineageError
from bq_lineage.model import Run
from bq_lineage.sources.dataform.cli.arguments import DataformArguments
from bq_lineage.sources.dataform.cli.log_parser import RUNNING_LINE, TruncatedLogError, parse_log
from bq_lineage.sources.dataform.cli.process import Transcript, run_with_transcript
from bq_lineage.sources.dataform.cli.runs import JobSettings, build_executed_runs, build_partial_runs
from bq_lineage.sources.dataform.compiler import (
    build_dataform_command,
    build_start_error,
    compile_project,
    read_cli_version,
)
from bq_lineage.sources.dataform.credentials import DataformCredentials, read_credentials, read_credentials_file
from bq_lineage.sources.dataform.document import find_document
from bq_lineage.sources.dataform.graph import ParsedGraph, parse_graph
from bq_lineage.sources.dataform.results import RunOutcome
from bq_lineage.sources.dataform.run_result import parse_run_result
from bq_lineage.sources.files import StrPath
from bq_lineage.tally import Tally

_SOURCE_NAME = "dataform run"

# By default the CLI prints finished actions at most every five seconds, and only when another task starts or ends, so
# a finished action can stay unprinted for the whole of the next query. This undocumented flag removes the delay. The
# CLI accepts it only after `--`, and then copies its whole result four times per action, hence the size limit.
_IMMEDIATE_OUTPUT_ARGUMENTS = ("--", "--runner-notification-period-millis=0")
_IMMEDIATE_OUTPUT_VERSIONS = ((3, 0, 69), (3, 6, 0))
_IMMEDIATE_OUTPUT_MAX_FILES = 2000


class DataformCommand:
    """One `dataform run`. The constructor raises LineageError if the project, CLI or credentials are unusable."""

    def __init__(
        self,
        project_directory: StrPath,
        args: Sequence[str],
        *,
        project: str | None = None,
        location: str | None = None,
        tally: Tally,
    ) -> None:
        self._directory = project_directory
        self._arguments = DataformArguments(args)
        self._tally = tally
        self._command = [*build_dataform_command("run", project_directory), *args]
        self._cli_version = read_cli_version(self._command[0])
        if self._supports_immediate_output():
            self._command += _IMMEDIATE_OUTPUT_ARGUMENTS
        self.credentials = _find_credentials(project_directory, self._arguments.get_value("credentials"))
        self._settings = JobSettings(project, location, self.credentials)
        self._compilation: Future[str] | None = None
        self._parsed_line_count = 0
        self._started = datetime.now(UTC)
        self.transcript = Transcript()

    def execute(self, on_progress: Callable[[], None] = lambda: None) -> int:
        """Run Dataform and return its exit code. `on_progress` is called repeatedly, and can poll for runs."""

        def update_transcript(transcript: Transcript) -> None:
            self.transcript = transcript
            self._start_compilation()
            on_progress()

        self._started = datetime.now(UTC)
        try:
            self.transcript = run_with_transcript(self._command, update_transcript)
        except OSError as error:
            raise build_start_error(self._directory, error) from None
        return self.transcript.exit_code

    def poll_partial_runs(self) -> list[Run]:
        """Return the result of `build_partial_runs`, or an empty list if there is no new output or no graph yet."""
        line_count = len(self.transcript.stdout) + len(self.transcript.stderr)
        if line_count == self._parsed_line_count or not (self._compilation and self._compilation.done()):
            return []
        self._parsed_line_count = line_count
        try:
            outcome = self._parse_log()
        except TruncatedLogError:  # Dataform is in the middle of writing a block
            return []
        return build_partial_runs(self._parsed_graph, outcome, self._settings, self._started, self._tally)

    def build_final_runs(self) -> list[Run]:
        """Return the parent run and all action runs, after `execute` has returned."""
        if self._arguments.is_flag_set("dry-run") or self._arguments.is_flag_set("build-only"):
            self._tally.record_skipped("dry run")
            return []
        outcome = self._parse_run_result() or self._parse_final_log()
        if outcome is None:
            has_lost_result = self._arguments.is_flag_set("json") and self.transcript.was_interrupted
            self._tally.warn_once(
                "Dataform was stopped before it printed its --json result, so there are no events."
                if has_lost_result
                else "Dataform ran no action, so there are no events."
            )
            return []
        return build_executed_runs(
            self._parsed_graph, outcome, self._settings, self._started, _SOURCE_NAME, self._tally
        )

    def _supports_immediate_output(self) -> bool:
        first_version, end_version = _IMMEDIATE_OUTPUT_VERSIONS
        if not (self._cli_version and first_version <= self._cli_version < end_version) or "--" in self._command:
            return False
        files = (path for path in Path(self._directory, "definitions").rglob("*") if path.is_file())
        return not any(islice(files, _IMMEDIATE_OUTPUT_MAX_FILES, None))

    def _has_running_line(self) -> bool:
        return any(line.text == RUNNING_LINE for line in self.transcript.stdout)

    def _start_compilation(self) -> None:
        """Compile the graph, which a run does not print, as soon as Dataform's own compilation has ended.

        Earlier, it would delay the run or make Dataform's compilation time out. Later, the files may have changed,
        and a job that has received SIGTERM has only seconds left.
        """
        if self._compilation is None and self._has_running_line():
            pool = ThreadPoolExecutor(1)
            args = self._arguments.get_compile_arguments()
            self._compilation = pool.submit(compile_project, self._directory, args, detached=True)
            pool.shutdown(wait=False)

    @cached_property
    def _parsed_graph(self) -> ParsedGraph:
        arguments = self._arguments
        if self._compilation:
            text = self._compilation.result()
        else:
            text = compile_project(self._directory, arguments.get_compile_arguments())
        parsed_graph = parse_graph(
            text,
            os.fspath(self._directory),
            project=self._settings.job_project,
            full_refresh=arguments.is_flag_set("full-refresh"),
            override_protected=arguments.is_flag_set("override-protected"),
        )
        if arguments.get_value("emit-lineage"):
            return parsed_graph._replace(emits_lineage=arguments.is_flag_set("emit-lineage"))
        return parsed_graph

    def _parse_run_result(self) -> RunOutcome | None:
        if not self._arguments.is_flag_set("json"):
            return None
        document = find_document("\n".join(line.text for line in self.transcript.stdout), _SOURCE_NAME)
        if document is None or document.kind != "RunResult":
            return None
        outcome = parse_run_result(document, _SOURCE_NAME, is_real_run=True)
        outcome.is_cli_3_5 = True
        return outcome

    def _parse_log(self) -> RunOutcome:
        lines = [*self.transcript.stdout, *self.transcript.stderr]
        outcome = parse_log(lines, self._parsed_graph.action_names, _SOURCE_NAME) or RunOutcome()
        outcome.started = outcome.started or self._started
        if outcome.is_cli_3_5 is None and self._cli_version:
            outcome.is_cli_3_5 = self._cli_version >= (3, 5)
        return outcome

    def _parse_final_log(self) -> RunOutcome | None:
        """Return None if Dataform stopped, or had nothing to do, before it ran an action."""
        transcript = self.transcript
        if not self._has_running_line():
            # Version 2 runs without that line when it is given --json, and a later version may reword it.
            stdout_outcome = parse_log(transcript.stdout, (), _SOURCE_NAME)
            if not (stdout_outcome and stdout_outcome.actions):
                return None
        outcome = self._parse_log()
        outcome.ended = datetime.now(UTC)
        if outcome.state == "unfinished" and transcript.exit_code == 0:
            raise LineageError("Dataform succeeded, but its output has no action in a known form. Upgrade bq-lineage.")
        outcome.lists_all_selected = not transcript.was_interrupted and outcome.state is None
        if transcript.exit_code == 0:
            outcome.state = "COMPLETE"
        elif outcome.state in (None, "unfinished"):
            outcome.state = "ABORT" if transcript.was_interrupted else "FAIL"
        return outcome


def _find_credentials(project_directory: StrPath, option_value: str | None) -> DataformCredentials | None:
    if option_value is None:
        return read_credentials(project_directory)
    # Version 3 resolves a relative path against the project directory, and version 2 against the working directory.
    file = Path(option_value).expanduser()
    in_project = Path(project_directory, file)
    return read_credentials_file(in_project if in_project.exists() else file)
