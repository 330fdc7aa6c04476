import subprocess
import sys

import pytest

from bq_lineage.sql.limits import MAX_SCRIPT_CHARACTERS
from bq_lineage.sql.script import analyze_script
from tests.sql.case_files import CONTEXT, format_lineage

NESTED_SQL_BUILDERS = {
    "subqueries": lambda depth: "SELECT k FROM " + "(SELECT k FROM " * depth + "ds.totals" + ")" * depth,
    "scalar subqueries": lambda depth: "SELECT " + "(SELECT " * depth + "k" + ")" * depth + " k FROM ds.totals",
    "parentheses": lambda depth: "SELECT " + "(" * depth + "k" + ")" * depth + " k FROM ds.totals",
    "parenthesized queries": lambda depth: "(" * depth + "SELECT k FROM ds.totals" + ")" * depth,
    "parenthesized joins": lambda depth: "SELECT k FROM " + "(" * depth + "ds.totals" + ")" * depth,
    "calls": lambda depth: "SELECT " + "ABS(" * depth + "k" + ")" * depth + " k FROM ds.totals",
    "CASE": lambda depth: "SELECT " + "CASE WHEN TRUE THEN " * depth + "k" + " END" * depth + " k FROM ds.totals",
    "subscripts": lambda depth: "SELECT k" + "[0]" * depth + " k FROM ds.totals",
    "CTEs": lambda depth: "WITH a AS (" * depth + "SELECT k FROM ds.totals" + ") SELECT k FROM a" * depth,
    "blocks": lambda depth: "BEGIN " * depth + "SELECT k FROM ds.totals;" + " END;" * depth,
    "loops": lambda depth: "LOOP " * depth + "SELECT k FROM ds.totals;" + " END LOOP;" * depth,
}
LONG_CHAIN_SQL = {
    "UNION": " UNION ALL ".join(["SELECT k FROM ds.totals"] * 3000),
    "AND": "SELECT k FROM ds.totals WHERE " + " AND ".join(["1 = 1"] * 5000),
    "alternating operators": "SELECT k" + " + k || k" * 3000 + " k FROM ds.totals",
    "NOT": "SELECT " + "NOT " * 5000 + "k AS k FROM ds.totals",
    "JOIN": "SELECT t.k FROM ds.totals t" + "".join(f" JOIN ds.totals t{index} ON TRUE" for index in range(2000)),
    "pipe": "FROM ds.totals" + " |> SELECT k" * 3000,
    "doubling CTEs": "WITH c0 AS (SELECT k FROM ds.totals)"
    + "".join(f", c{index + 1} AS (SELECT a.k + b.k k FROM c{index} a, c{index} b)" for index in range(1000))
    + " SELECT k FROM c1000",
    "doubling functions": "CREATE TEMP FUNCTION f0(a INT64) AS (a);"
    + "".join(f"CREATE TEMP FUNCTION f{index + 1}(a INT64) AS (f{index}(a) + f{index}(a + 1));" for index in range(50))
    + "SELECT f50(k) k FROM ds.totals",
}
OVER_LIMIT_SQL = {
    "structs": "WITH c0 AS (SELECT k FROM ds.totals)"
    + "".join(f", c{index + 1} AS (SELECT STRUCT(k AS a, k AS b) k FROM c{index})" for index in range(60))
    + " SELECT k FROM c60",
    "stars": "FROM ds.totals" + " |> SELECT *, *" * 60,
    "fields": "FROM ds.u" + " |> SELECT COALESCE(k.a, k.b, k.c, k.d) k" * 60,
    "procedures": "CREATE PROCEDURE ds.p0() BEGIN END;"
    + "".join(
        f"CREATE PROCEDURE ds.p{index + 1}() BEGIN CALL ds.p{index}(); CALL ds.p{index}(); END;" for index in range(40)
    )
    + "CALL ds.p40()",
    "strings": "DECLARE q STRING DEFAULT ' ';" + "SET q = q || q;" * 60 + "EXECUTE IMMEDIATE q",
    "constant arrays": "DECLARE a DEFAULT 'x';" + "SET a = [a, a];" * 60,
    "dynamic SQL": "DECLARE q STRING DEFAULT 'EXECUTE IMMEDIATE @q USING @q AS q'; EXECUTE IMMEDIATE q USING q AS q",
    "lambdas": "SELECT f(" + "a -> " * 30_000 + "1)",
    "joins": "SELECT 1 FROM ds.u" + " JOIN ds.u USING (k)" * 2000,
    "comma joins": "SELECT 1 FROM ds.u" + ", ds.u" * 5000,
    "types": "SELECT CAST(1 AS " + "ARRAY<" * 5000 + "INT64" + ">" * 5000 + ")",
}


def assert_resolves_to_totals_k(script):
    assert script.unresolved == ()
    sources = script.result.columns[0].sources
    assert {(source.dataset.name, source.field) for source in sources} == {("acme.ds.totals", "k")}


@pytest.mark.parametrize("case_name", NESTED_SQL_BUILDERS)
def test_nesting_is_resolved_below_depth_limit_and_unresolved_above_it(case_name):
    assert_resolves_to_totals_k(analyze_script(NESTED_SQL_BUILDERS[case_name](490), CONTEXT))
    too_deep_script = analyze_script(NESTED_SQL_BUILDERS[case_name](20_000), CONTEXT)
    assert too_deep_script.result is None
    assert "more than 500" in too_deep_script.unresolved[0].message


SMALL_STACK_PROGRAM = """
import sys, threading
from bq_lineage.sql.context import ScriptContext
from bq_lineage.sql.script import analyze_script

def analyze_stdin():
    for sql in sys.stdin:
        print(len(analyze_script(sql, ScriptContext("acme")).result.inputs), sys.getrecursionlimit())

sys.setrecursionlimit(900)
threading.stack_size(128 << 10)
thread = threading.Thread(target=analyze_stdin)
thread.start()
thread.join()
print(threading.stack_size() >> 10)
"""


def test_deep_nesting_is_resolved_on_small_stack_and_restores_process_limits():
    lines = "\n".join(build_sql(490) for build_sql in NESTED_SQL_BUILDERS.values())
    process = subprocess.run([sys.executable, "-c", SMALL_STACK_PROGRAM], input=lines, capture_output=True, text=True)
    assert process.stdout.splitlines() == ["1 900"] * len(NESTED_SQL_BUILDERS) + ["128"], process.stderr


@pytest.mark.parametrize("case_name", LONG_CHAIN_SQL)
def test_long_chains_are_resolved(case_name):
    assert_resolves_to_totals_k(analyze_script(LONG_CHAIN_SQL[case_name], CONTEXT))


@pytest.mark.parametrize("case_name", OVER_LIMIT_SQL)
def test_statement_over_limit_does_not_affect_other_statements(case_name):
    lines = format_lineage(analyze_script(f"{OVER_LIMIT_SQL[case_name]}; TRUNCATE TABLE ds.o", CONTEXT))
    assert lines[0] == "-> o TRUNCATE <-"
    assert set(lines[1:]) == {"? statement"}


@pytest.mark.parametrize("statement", ["SET b = a;", "SET b = [a[i]];", "WHILE i > 0 DO SET b = a; END WHILE;"])
def test_large_constant_array_can_be_reassigned_thousands_of_times(statement):
    declarations = f"DECLARE a, b DEFAULT {[f't{index}' for index in range(20_000)]}; DECLARE i INT64;"
    assert_resolves_to_totals_k(analyze_script(f"{declarations} {statement * 2000} SELECT k FROM ds.totals", CONTEXT))


def test_bigquery_maximum_uri_count_is_resolved():
    uris = [f"gs://in/{index}.csv" for index in range(10_000)]
    script = analyze_script(f"DECLARE a DEFAULT {uris}; LOAD DATA INTO ds.o FROM FILES (uris = a)", CONTEXT)
    assert len(script.flows[0].inputs) == len(uris)


def test_script_over_length_limit_is_unresolved():
    script = analyze_script("SELECT 1" + " " * MAX_SCRIPT_CHARACTERS, CONTEXT)
    assert [item.message for item in script.unresolved] == ["The script is longer than 2,000,000 characters"]


def test_brackets_count_toward_depth_limit_unless_quoted():
    assert "more than 500" in analyze_script("SELECT " + "(" * 1_000_000, CONTEXT).unresolved[0].message
    assert analyze_script("SELECT '" + "(" * 1_000_000 + "'", CONTEXT).unresolved == ()
