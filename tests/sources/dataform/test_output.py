"""Parsing the saved log of `dataform run`."""

import re
from datetime import UTC, datetime

import pytest

from bq_lineage.errors import LineageError
from bq_lineage.sources.dataform.cli.runs import read_runs
from bq_lineage.tally import Tally
from tests.fakes.dataform_files import (
    FIXTURES,
    FIXTURES_3_0,
    LOG_HEADER,
    format_block,
    format_failure,
    format_skip,
    format_success,
    make_table,
    write_file,
    write_graph,
)

EVENT_TIME = datetime(2027, 1, 2, 12, tzinfo=UTC)
LOG = (FIXTURES / "run.log").read_text()
FAILURE_PATTERN = re.compile(
    r"^(?:Table creation|Assertion) failed:.*?^  bigquery error:.*?\n", re.MULTILINE | re.DOTALL
)


@pytest.fixture
def tally():
    return Tally()


@pytest.fixture
def read_shop_log(tmp_path, tally):
    def read_log(text, encoding="utf-8", event_time=EVENT_TIME):
        log = write_file(tmp_path / "run.log", text, encoding)
        return read_runs(FIXTURES / "graph.json", results=log, project="billing", event_time=event_time, tally=tally)

    return read_log


@pytest.fixture
def read_small_log(tmp_path, tally):
    graph = write_graph(
        tmp_path, tables=[make_table("d.a"), make_table("d.b"), make_table("d.c", ["d.b"]), make_table("d.my table")]
    )

    def read_log(text, event_time=EVENT_TIME):
        log = write_file(tmp_path / "run.log", text)
        return read_runs(graph, results=log, project="billing", event_time=event_time, tally=tally)

    return read_log


def index_by_action_name(runs):
    return {run.action.target.name.rpartition(".")[2]: run for run in runs if run.action}


def prefix_lines(prefix, text):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def format_as_powershell(text, position="At line:1 char:1"):
    record = (
        "dataform : Table creation failed:  \nshop.supplier_scorecard [table] \n"
        f"{position}\n+ dataform run *> run.log\n+ ~~~~~~~~~~~~~~~~~~~~~~~\n"
        "    + CategoryInfo          : NotSpecified: (Dataset creatio...recard [table] :String) [], RemoteExcept \n"
        "   ion\n    + FullyQualifiedErrorId : NativeCommandError\n \n"
    )
    text = text.replace("Table creation failed:  shop.supplier_scorecard [table] \n", record)
    return text.replace(", dataform-", ", \ndataform-").replace("\n", "\r\n")


def test_finished_actions_have_status_job_ids_and_error(read_shop_log, tally):
    parent_run, *runs = read_shop_log(LOG)
    actions = index_by_action_name(runs)
    assert (parent_run.action, parent_run.status, len(runs)) == (None, "FAIL", 24)
    assert {name: run.error for name, run in actions.items() if run.status == "FAIL"} == {
        "supplier_scorecard": "bigquery error: Invalid date: '31/12/2026'",
        "orders_have_customers": "bigquery error: Assertion failed: query returned 3 row(s).",
    }
    assert [job_id for run in runs for job_id in run.job_ids] == re.findall(r"dataform-[0-9a-f-]{36}", LOG)
    assert len(actions["shop_orders_assertions_uniqueKey_0"].job_ids) == 2
    assert all(
        run.invocation is parent_run.invocation and (run.start_time, run.end_time) == (EVENT_TIME, EVENT_TIME)
        for run in runs
    )
    assert tally.skipped == {"disabled": 1, "not run": 1}


def test_successful_log_with_ansi_colors_is_complete(read_shop_log):
    runs = read_shop_log((FIXTURES / "run-colour.log").read_text())
    assert (len(runs), {run.status for run in runs}) == (26, {"COMPLETE"})
    assert all(run.job_ids for run in runs[1:])


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (LOG.replace("\n", "\r\n"), "utf-8-sig"),
        (LOG.rstrip(), "utf-8"),
        (LOG.partition("Running...")[2], "utf-8"),
        (format_as_powershell(LOG), "utf-16"),
        (format_as_powershell(LOG, "In Zeile:1 Zeichen:1"), "utf-16"),
        (prefix_lines("2027-01-01T03:04:05.1234567Z ", LOG), "utf-8"),
        (prefix_lines('Step #2 - "dataform": ', LOG), "utf-8"),
        (prefix_lines("[2027-01-01, 03:04:05 UTC] {subprocess.py:93} INFO - ", LOG), "utf-8"),
        (prefix_lines("dataform-1  | ", LOG), "utf-8"),
        (f'> dataform run\n{{"broken": \nAssertion failed: x > 1\njobId: 17\nRunning...\n{LOG}Exit code 1\n', "utf-8"),
        (
            f"Dry running (no changes)...\n{format_block('Table dry run success:  d.a [table]', 1)}"
            f"{format_skip('d.b')}{LOG}",
            "utf-8",
        ),
        (f"Compiling...\n  Compilation errors:\n  a.sqlx: Error\n{LOG}", "utf-8"),
    ],
    ids=[
        "CRLF",
        "no final newline",
        "no header",
        "PowerShell",
        "German PowerShell",
        "GitHub",
        "Cloud Build",
        "Airflow",
        "Compose",
        "other tools' lines",
        "after a dry run",
        "after an attempt that did not compile",
    ],
)
def test_log_is_read_regardless_of_encoding_prefixes_and_other_output(read_shop_log, text, encoding):
    assert read_shop_log(text, encoding) == read_shop_log(LOG)


@pytest.mark.parametrize("template", ["{stdout}{stderr}", "{stderr}{stdout}"])
def test_concatenated_stdout_and_stderr_equal_interleaved_log(read_shop_log, template):
    runs = read_shop_log(
        template.format(stdout=FAILURE_PATTERN.sub("", LOG), stderr="".join(FAILURE_PATTERN.findall(LOG)))
    )
    expected_runs = read_shop_log(LOG)
    assert (runs[0], index_by_action_name(runs)) == (expected_runs[0], index_by_action_name(expected_runs))


def test_stdout_without_stderr_has_failed_parent_and_no_failed_actions(read_shop_log, tally, caplog):
    parent_run, *runs = read_shop_log(FAILURE_PATTERN.sub("", LOG))
    assert (parent_run.status, len(runs), tally.skipped["not in the results"]) == ("FAIL", 22, 2)
    assert "2>&1" in caplog.text
    assert parent_run.invocation.id == read_shop_log(LOG)[0].invocation.id


def test_log_of_cli_3_0_gives_the_same_statuses(read_shop_log):
    def get_statuses(runs):
        return {name: (run.status, run.error) for name, run in index_by_action_name(runs).items()}

    runs = read_shop_log((FIXTURES_3_0 / "run.log").read_text())
    assert get_statuses(runs) == get_statuses(read_shop_log(LOG))
    assert len(index_by_action_name(runs)["customer_segments"].job_ids) == 2


def test_absent_actions_log_a_warning(read_small_log, caplog):
    read_small_log(LOG_HEADER + format_success("d.a", 1))
    assert "3 of the graph's 4 actions are not in the log" in caplog.text
    assert "partial selection (--tags, --actions or --filter), or it is truncated" in caplog.text


@pytest.mark.parametrize(
    "error",
    [
        'Cannot create table "p.d.a": external table with this name already exists.',
        "Action did not run: it is part of a dependency cycle, or depends on an action that is.",
    ],
)
def test_error_without_job_or_keyword_is_read(read_small_log, error):
    warning = "The `credentials` option is deprecated. Please use the `auth` object constructor instead.\n"
    failure = f"Table creation failed:  d.a [table]\n  Deleted existing view p.d.a to create table.\n  {error}\n"
    runs = index_by_action_name(
        read_small_log(prefix_lines("12:00:01 ", LOG_HEADER + failure + warning + format_success("d.b", 1)))
    )
    assert (runs["a"].status, runs["a"].error, runs["b"].job_ids) == ("FAIL", error, ("dataform-1",))


def test_version_2_log_has_no_job_ids(read_small_log):
    parent_run, run = read_small_log(LOG_HEADER + "Dataset created:  d.a [table]\n")
    assert (parent_run.status, run.status, run.job_ids) == ("COMPLETE", "COMPLETE", ())


def test_action_name_can_contain_spaces(read_small_log):
    assert index_by_action_name(read_small_log(format_success("d.my table", 1))).keys() == {"my table"}


def test_multiline_error_excludes_output_after_the_run(read_small_log):
    error = "Two errors:\n\n    1. First\n    2. Second"
    for text in (
        format_failure("d.a", 1, error=error) + "Deploy key: hunter2\n",
        format_failure("d.a", 1, error=error) + format_success("d.b", 2),
    ):
        for prefix in ("", "12:00:01 "):
            assert read_small_log(prefix_lines(prefix, text))[1].error == f"bigquery error: {error}"


def test_printed_sql_is_not_parsed_as_heading(read_small_log):
    text = format_failure("d.a", 1).replace(
        "  bigquery", "  > -- Table created:  d.b [table]\n  > Running...\n  bigquery"
    )
    assert index_by_action_name(read_small_log(text)).keys() == {"a"}


def test_failed_table_has_executed_sql(tmp_path, tally):
    graph = write_graph(tmp_path, tables=[make_table("d.a", type="incremental", incrementalQuery="SELECT 2 AS x")])

    def read_failed_run(*sql_lines):
        text = "\n  > ".join(["Dataset creation failed:  d.a [incremental]", *sql_lines]) + "\n  bigquery error: No\n"
        run = read_runs(graph, results=write_file(tmp_path / "log", text), tally=tally)[1]
        return run.is_incremental, run.statements

    assert read_failed_run("insert into `p.d.a`", "SELECT 2 AS x") == (True, ("insert into `p.d.a`\nSELECT 2 AS x",))
    assert read_failed_run("create or replace table `p.d.a` as", "SELECT *** AS x") == (False, ("SELECT 1 AS x",))


def test_failure_without_job_does_not_get_job_id_of_another_action(read_small_log):
    heading, *job_lines = format_success("d.a", 1).splitlines(keepends=True)
    assert [run.job_ids for run in read_small_log("".join([heading, format_failure("d.b"), *job_lines]))[1:]] == [
        (),
        (),
    ]


def test_interleaved_blocks_have_no_job_ids(read_small_log, caplog):
    success_lines = format_success("d.a", 1).splitlines(keepends=True)
    failure_lines = format_failure("d.b", 2).splitlines(keepends=True)
    runs = index_by_action_name(
        read_small_log(
            "".join(
                [
                    failure_lines[0],
                    success_lines[0],
                    failure_lines[1],
                    success_lines[1],
                    success_lines[2],
                    *failure_lines[2:],
                ]
            )
        )
    )
    assert {name: (run.status, run.job_ids) for name, run in runs.items()} == {"a": ("COMPLETE", ()), "b": ("FAIL", ())}
    assert runs["b"].error == "bigquery error: Division by zero"
    assert "interleaved" in caplog.text


@pytest.mark.parametrize(
    ("final_line", "status", "error"),
    [
        ("Run cancelled.\n", "ABORT", None),
        (format_skip("d.c", "Run cancelled"), "ABORT", None),
        (format_skip("d.c", "Run timed out after 60 seconds"), "FAIL", "Run timed out after 60 seconds."),
        ("Dataform encountered an error: socket hang up\n", "FAIL", "Dataform encountered an error: socket hang up"),
    ],
)
def test_cancelled_or_timed_out_run_is_not_complete(read_small_log, final_line, status, error):
    parent_run, run = read_small_log(LOG_HEADER + format_success("d.a", 1) + final_line)
    assert (parent_run.status, parent_run.error, run.status) == (status, error, "COMPLETE")


def test_line_timestamps_are_the_run_times(read_small_log):
    text = (
        prefix_lines("2027-01-01T03:00:00Z ", LOG_HEADER)
        + prefix_lines("2027-01-01T03:01:00Z ", format_success("d.b", 1))
        + prefix_lines("[2027-01-01T04:05:00+01:00] ", format_success("d.c", 2))
    )
    times = [
        (run.start_time.strftime("%d %H:%M"), run.end_time.strftime("%H:%M"))
        for run in read_small_log(text, event_time=None)
    ]
    assert times == [("01 03:00", "03:05"), ("01 03:00", "03:01"), ("01 03:01", "03:05")]


@pytest.mark.parametrize(
    "text",
    [
        "Dry running (no changes to the warehouse will be applied)...\nTable dry run success:  d.a [table]\n",
        "Dry run (--dry-run) mode is turned on; not running the following actions:\n\n1 dataset(s):\n  d.a [table]\n",
        "Compiling...\n\nCompiled successfully.\n\nNo actions to run.\n\n",
    ],
)
def test_dry_run_or_empty_selection_has_no_runs(read_small_log, caplog, text):
    assert read_small_log(text) == []
    assert "no events" in caplog.text


def test_log_truncated_at_any_offset_gives_error_or_correct_runs(read_small_log):
    text = (
        LOG_HEADER
        + format_success("d.a", "0a")
        + format_success("d.my table", "0b", "0c")
        + format_failure("d.b", "0d")
        + format_skip("d.c")
    )
    expected_runs = index_by_action_name(read_small_log(text))
    error_count = 0
    for end in range(len(LOG_HEADER + format_success("d.a", "0a")), len(text)):
        try:
            runs = index_by_action_name(read_small_log(text[:end]))
        except LineageError as error:
            assert "truncated" in str(error)
            error_count += 1
        else:
            assert all(
                (run.status, run.job_ids) == (expected_runs[name].status, expected_runs[name].job_ids)
                for name, run in runs.items()
            )
    assert error_count > 200


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LOG + (FIXTURES / "run-colour.log").read_text(), "more than one `dataform run`"),
        (LOG_HEADER + format_failure("d.a", 1) + LOG_HEADER + format_success("d.a", 2), "more than one `dataform run`"),
        (LOG + LOG.partition("Running...")[2], "more often than one run can"),
        (LOG[LOG.index(" \t jobId") :], "starts in the middle"),
        (LOG_HEADER, "truncated, lacks stderr"),
        ("Compiling...\n\n  Compilation errors:\n  a.sqlx: Error\n", "stopped before it ran"),
        ("", "is empty"),
        ("id,name\n1,x\n", "not a run's log"),
        ((FIXTURES / "execution.json").read_text(), "is a graph"),
        ((FIXTURES / "run-result.json").read_text()[:9000], "JSON is truncated"),
    ],
    ids=lambda value: value[:24],
)
def test_invalid_log_error_names_the_cause(read_shop_log, text, message):
    with pytest.raises(LineageError, match=message):
        read_shop_log(text)
