"""Read a `--results` file: a log of `dataform run`, a JSON export of one, or a RunResult."""

from collections.abc import Collection

from bq_lineage.errors import LineageError
from bq_lineage.sources.dataform.cli.log_exports import parse_log_export
from bq_lineage.sources.dataform.cli.log_parser import parse_log
from bq_lineage.sources.dataform.console import split_log_lines
from bq_lineage.sources.dataform.document import find_document
from bq_lineage.sources.dataform.results import RunOutcome
from bq_lineage.sources.dataform.run_result import parse_run_result
from bq_lineage.sources.files import StrPath, get_display_name, read_text

_SAVE_ADVICE = "Save them with `dataform run > run.log 2>&1` or, on CLI 3.5, `dataform run --json > result.json`."
_MAX_FILE_SIZE = 64 * 2**20
_MAX_LOG_LINES = 1_000_000


def read_results_file(path: StrPath, action_names: Collection[str], *, use_timestamps: bool) -> RunOutcome:
    """Return the one run in `path`. With `use_timestamps`, the times of log lines are the times of the actions."""
    source_name = get_display_name(path)
    text = read_text(path, _MAX_FILE_SIZE)
    exported_lines = parse_log_export(text, source_name)
    if exported_lines is not None:
        text = "\n".join(line.text for line in exported_lines)
    document = json_error = None
    try:
        document = find_document(text, source_name)
    except LineageError as error:
        json_error = error  # the JSON may be another program's line in a valid log
    if document and document.kind == "RunResult":
        return parse_run_result(document, source_name)
    if text.count("\n") > _MAX_LOG_LINES:
        raise json_error or LineageError(
            f"{source_name}: exceeds the limit of {_MAX_LOG_LINES:,} lines. Pass the output of one run only."
        )
    lines = split_log_lines(text) if exported_lines is None else exported_lines
    if not use_timestamps:
        lines = (line._replace(time=None) for line in lines)
    outcome = parse_log(lines, action_names, source_name)
    if outcome is None:
        cause = "is a graph" if document else "is not a run's log or a RunResult" if text.strip() else "is empty"
        raise json_error or LineageError(f"{source_name}: {cause}, so it contains no results. {_SAVE_ADVICE}")
    if outcome.state == "unfinished":
        raise LineageError(
            f"{source_name}: no action ends in this log: it is truncated, lacks stderr, or comes from an unsupported "
            f"Dataform version, so it contains no results. {_SAVE_ADVICE}"
        )
    return outcome
