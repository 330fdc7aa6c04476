import json
import logging
import pickle

import pytest

from bq_lineage import names
from bq_lineage.model import Schema, SchemaField
from bq_lineage.sql.context import ScriptContext
from bq_lineage.sql.parsing.types import parse_field
from bq_lineage.sql.script import analyze_script
from tests.sql.case_files import CASES, CASES_DIRECTORY, CONTEXT, SCHEMAS, format_lineage

REPORTED_CASES = {case["id"]: case for case in json.loads((CASES_DIRECTORY / "reported.json").read_text())}


def make_table(name):
    return names.make_table_dataset("acme", "ds", name)


@pytest.mark.parametrize("name", CASES)
def test_construct_has_expected_lineage(name):
    sql, expected = CASES[name]
    assert format_lineage(analyze_script(sql, CONTEXT)) == expected


@pytest.mark.parametrize("name", REPORTED_CASES)
def test_bug_reported_for_other_tools_does_not_occur(name):
    case = REPORTED_CASES[name]
    schemas = {
        name: Schema(tuple(parse_field(*column) for column in columns.items()))
        for name, columns in case["schemas"].items()
    }
    script = analyze_script(
        case["sql"], ScriptContext(case["default_project"], get_schema=lambda dataset: schemas.get(dataset.name))
    )
    assert script.unresolved == ()
    assert sorted({names.format_dataset(dataset) for flow in script.flows for dataset in flow.inputs}) == case["inputs"]
    assert sorted(names.format_dataset(flow.output) for flow in script.flows) == case["outputs"]
    if "columns" in case:
        assert case["columns"] == {
            flow.output.name: {
                name: sorted({f"{source.dataset.name}.{source.field}" for source in sources if source.type == "DIRECT"})
                for name, sources in flow.columns
            }
            for flow in script.flows
        }


@pytest.mark.parametrize(
    ("expression", "expected_type"),
    [
        ("id", "INT64"),
        ("amount * id", "NUMERIC"),
        ("id / 2", "FLOAT64"),
        ("id > 1", "BOOL"),
        ("CAST(id AS STRING)", "STRING"),
        ("SUM(amount)", "NUMERIC"),
        ("COUNT(*)", "INT64"),
        ("IF(TRUE, NULL, ts)", "TIMESTAMP"),
        ("EXTRACT(DATE FROM ts)", "DATE"),
        ("SPLIT(status)", "ARRAY<STRING>"),
        ("SPLIT(status)[OFFSET(0)]", "STRING"),
        ("status || 'x'", "STRING"),
        ("ARRAY_AGG(STRUCT(id, [status] AS s))", "ARRAY<STRUCT<id INT64, s ARRAY<STRING>>>"),
        ("NULL", "INT64"),
        ("amount * 1.5", "NUMERIC"),
        ("id / 2 * amount", "FLOAT64"),
        ("id / -amount", "NUMERIC"),
        ("ds.unknown_routine(id)", None),
    ],
)
def test_inferred_type_is_correct_or_unknown(expression, expected_type):
    script = analyze_script(f"CREATE TABLE ds.o AS SELECT {expression} AS x FROM ds.orders", CONTEXT)
    expected = Schema((parse_field("x", expected_type) if expected_type else SchemaField("x"),))
    assert script.flows[0].schema == script.schemas[make_table("o")] == expected


@pytest.mark.parametrize("query", ["SELECT DISTINCT 1.5", "SELECT RAND()", "SELECT 1.5 FROM ds.u ORDER BY a"])
def test_union_of_numeric_and_uncoercible_float_is_not_numeric(query):
    script = analyze_script(f"SELECT amount FROM ds.orders UNION ALL ({query})", CONTEXT)
    assert script.result.schema.fields[0].type in (None, "FLOAT64")


def test_changed_schemas_are_returned():
    script = analyze_script(
        """CREATE TABLE ds.a AS SELECT *, 1 AS x FROM ds.u; DROP TABLE ds.orders; ALTER TABLE ds.totals RENAME TO b;
        CREATE OR REPLACE TABLE ds.labels AS SELEC; INSERT ds.refunds (id) VALUES (1)""",
        CONTEXT,
    )
    assert script.schemas == {
        make_table("a"): Schema((SchemaField("x", "INT64"),), is_complete=False),
        make_table("orders"): None,
        make_table("totals"): None,
        make_table("b"): SCHEMAS[make_table("totals")],
        make_table("labels"): None,
    }
    assert script.flows[2].renamed_from == make_table("totals")


def test_conflicting_branch_schemas_keep_only_common_columns():
    sql = "IF @p THEN CREATE TABLE ds.o (a INT64, b INT64); ELSE CREATE TABLE ds.o (c INT64, a INT64); END IF"
    assert analyze_script(sql, CONTEXT).schemas == {
        make_table("o"): Schema((SchemaField("a", "INT64"),), is_complete=False)
    }


def test_persistent_routines_are_returned_and_keep_their_default_project():
    defining_script = analyze_script(
        """CREATE FUNCTION ds.f(a INT64, b INT64) AS (b); CREATE TEMP FUNCTION g() AS (1); DROP PROCEDURE ds.old;
        CREATE PROCEDURE ds.p() BEGIN
          INSERT ds.o (x) SELECT ds.f(id, missing) FROM ds.orders;
        END""",
        CONTEXT,
    )
    routines = pickle.loads(pickle.dumps(defining_script)).routines
    assert {name: bool(routine) for name, routine in routines.items()} == {
        "acme.ds.f": True,
        "acme.ds.old": False,
        "acme.ds.p": True,
    }
    calling_script = analyze_script(
        "CALL acme.ds.p()", ScriptContext("other", get_schema=SCHEMAS.get, get_routine=routines.get)
    )
    assert format_lineage(calling_script) == ["-> o <- orders", "x:", "? column missing"]
    assert calling_script.unresolved[0].line == 1
    assert calling_script.unknown_routines == frozenset()


def test_unknown_routines_are_listed():
    script = analyze_script("SELECT ds.f(1), NET.HOST('a'), SAFE.LOG(1) FROM ds.g(); CALL other.ds.p()", CONTEXT)
    assert script.unknown_routines == {"acme.ds.f", "acme.ds.g", "other.ds.p"}
    assert [item.statement_index for item in script.unresolved] == [0, 1]


def test_select_writes_to_job_destination():
    context = ScriptContext("acme", get_schema=SCHEMAS.get, destination=make_table("o"))
    script = analyze_script("CREATE TEMP FUNCTION f(a INT64) AS (a); SELECT f(k) FROM ds.totals", context)
    assert format_lineage(script) == ["-> o <- totals", "f0_: totals.k"]


def test_unqualified_name_resolves_to_temporary_table_then_job_table_then_default_dataset():
    context = ScriptContext(
        "acme",
        ("acme", "ds"),
        tables={"ext": (names.make_file_dataset("gs://in/a/*"),), "job": (make_table("resolved"),)},
    )
    script = analyze_script("CREATE TEMP TABLE t (a INT64); INSERT o (x) SELECT job.a FROM t, ext, job, plain", context)
    assert format_lineage(script) == ["-> o <- gs://in/a plain resolved", "x: resolved.a"]


@pytest.mark.parametrize(
    "first_statement", ["CREATE TEMP TABLE t AS SELEC 1", "EXECUTE IMMEDIATE @q", "CALL ds.unknown_routine()"]
)
def test_unqualified_name_after_unresolved_sql_does_not_resolve_to_default_dataset(first_statement):
    script = analyze_script(
        f"{first_statement}; INSERT ds.o (x) SELECT a FROM t", ScriptContext("acme", ("acme", "ds"))
    )
    assert [(flow.output, flow.inputs) for flow in script.flows] == [(make_table("o"), ())]


def test_table_name_without_project_requires_default_project():
    script = analyze_script("INSERT ds.o SELECT * FROM acme.ds.u", ScriptContext())
    assert script.flows == ()
    assert script.unresolved[0].message == "The table name ds.o has no project, and no default project is set"


def test_parent_script_variables_are_not_columns():
    script = analyze_script("SELECT a + Cutoff AS x FROM ds.u", ScriptContext("acme", variables=frozenset(["cutoff"])))
    assert format_lineage(script) == ["-> <- u", "x: u.a/T"]
    assert analyze_script("DECLARE A, b INT64; FOR r IN (SELECT 1) DO END FOR", CONTEXT).variables == {"a", "b", "r"}


@pytest.mark.parametrize(
    ("sql", "has_branches", "literal_dependent"),
    [
        ("SELECT 'a', 1 FROM ds.u GROUP BY 1", False, False),
        ("IF @p THEN DROP VIEW ds.o; END IF; CREATE OR REPLACE TABLE ds.o (a INT64)", False, False),
        ("IF @p THEN DROP VIEW ds.o; END IF", True, False),
        ("IF @p THEN CREATE TEMP TABLE t (a INT64); END IF", True, False),
        ("DECLARE a INT64; LOOP SET a = 1; END LOOP", True, False),
        ("EXECUTE IMMEDIATE 'SELECT 1'", False, True),
        ("FROM ds.u PIVOT (SUM(a) FOR b IN ('x'))", False, True),
        ("SELECT STRUCT(a, b)[OFFSET(0)] FROM ds.u", False, True),
        ("LOAD DATA INTO ds.o FROM FILES (uris = ['gs://in/a'])", False, True),
        ("SET @@dataset_id = 'a'", False, True),
        ("CREATE FUNCTION ds.f() AS ('stored in the routine body')", False, True),
    ],
)
def test_reports_dependence_on_branches_and_literals(sql, has_branches, literal_dependent):
    script = analyze_script(sql, CONTEXT)
    assert (script.has_branches, script.literal_dependent) == (has_branches, literal_dependent)


def test_unresolved_item_has_position_and_no_literal_value(caplog):
    caplog.set_level(logging.DEBUG)
    script = analyze_script(
        "SELECT 1;\nBEGIN\n  SELECT 'hunter2' 'x' 4242 + FROM;\nEND;\n'hunter2';\nEXECUTE IMMEDIATE 'hunter2 4242'",
        CONTEXT,
    )
    assert [(item.line, item.statement_index) for item in script.unresolved] == [(3, 2), (5, 3), (6, 4)]
    assert script.statement_count == 5
    assert not any("hunter2" in item.message or "4242" in item.message for item in script.unresolved)
    assert caplog.records == []


def test_unresolved_column_has_line_of_its_name_or_star():
    sql = "CREATE TABLE ds.o AS\nSELECT\n  a,\n  u.*,\n  totals.missing,\n  a AS again\nFROM ds.u, ds.v, ds.totals"
    lines_by_second_word = {item.message.split()[1]: item.line for item in analyze_script(sql, CONTEXT).unresolved}
    assert lines_by_second_word == {"column": 3, "columns": 4, "table": 5}


def test_error_in_external_function_has_line_of_calling_statement():
    defining_script = analyze_script("CREATE FUNCTION ds.f() AS (\n\n\n(SELECT missing FROM ds.totals))", CONTEXT)
    script = analyze_script(
        "\nSELECT ds.f()",
        ScriptContext("acme", get_schema=CONTEXT.get_schema, get_routine=defining_script.routines.get),
    )
    assert [(item.column, item.line) for item in script.unresolved] == [("missing", 2)]


def test_string_used_as_field_name_is_not_in_message():
    (item,) = analyze_script("SELECT STRUCT(1 AS a).'hunter2'", CONTEXT).unresolved
    assert "hunter2" not in item.message


@pytest.mark.parametrize("sql", ["", " ;; ", "-- only a comment", "\ufeff/* after a byte order mark */"])
def test_empty_script_has_no_lineage_and_no_unresolved_items(sql):
    script = analyze_script(sql, CONTEXT)
    assert (script.flows, script.result, script.unresolved, script.statement_count) == ((), None, (), 0)


@pytest.mark.parametrize("line_ending", ["\r\n", "\r"])
def test_line_endings_and_byte_order_mark_do_not_affect_result(line_ending):
    sql = "-- it's a note\nINSERT ds.o (x)\nSELECT k FROM ds.totals; # another\nSELEC"
    assert analyze_script("\ufeff" + sql.replace("\n", line_ending), CONTEXT) == analyze_script(sql, CONTEXT)


def test_truncated_script_keeps_complete_statements():
    script = analyze_script(
        "BEGIN INSERT ds.a (x) SELECT k FROM ds.totals; INSERT ds.b SELECT '''truncated; DROP TABLE ds.c", CONTEXT
    )
    assert format_lineage(script) == ["-> a <- totals", "x: totals.k", "? statement", "? statement"]


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT id FROM ds.orders WHERE status = hunter2",
        "SELECT o.hunter2, STRUCT(1 AS a).hunter2 FROM ds.orders o",
        "SELECT hunter2 FROM ds.u, ds.v",
        "SELECT * EXCEPT (hunter2) FROM ds.totals JOIN ds.labels USING (hunter2)",
        "CREATE TABLE ds.o AS SELECT hunter2.* FROM ds.u",
        "UPDATE ds.totals SET hunter2 = 1 WHERE TRUE",
        "SELECT 1 FROM hunter2, _SESSION.hunter2, `ds.{hunter2}`",
        "SELECT 1 FROM ds.hunter2(), ML.HUNTER2(TABLE ds.u)",
        "CALL ds.hunter2()",
    ],
)
@pytest.mark.parametrize("template", ['EXECUTE IMMEDIATE "{}"', "SELECT 'a value of two lines;\n{}"])
def test_name_from_string_literal_is_masked_in_messages(sql, template):
    unresolved = analyze_script(template.format(sql), CONTEXT).unresolved
    assert unresolved
    assert "hunter2" not in repr(unresolved).lower()


def test_names_in_routine_from_dynamic_sql_are_masked_when_called():
    create_sql = "EXECUTE IMMEDIATE 'CREATE FUNCTION ds.f() AS (hunter2)';"
    later_context = ScriptContext("acme", get_routine=analyze_script(create_sql, CONTEXT).routines.get)
    for script in (
        analyze_script(create_sql + "SELECT ds.f(), missing", CONTEXT),
        analyze_script("SELECT ds.f(), missing", later_context),
    ):
        assert [(item.message.split()[-1], item.column) for item in script.unresolved] == [
            ("?", None),
            ("missing", "missing"),
        ]
