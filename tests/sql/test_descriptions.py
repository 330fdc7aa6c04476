"""Tests that the descriptions in DDL options reach the `schema` and `documentation` facets."""

import pytest

from bq_lineage.sql.context import ScriptContext
from bq_lineage.sql.script import analyze_script
from tests.command import run_cli
from tests.spec import parse_events


def iter_descriptions(fields, prefix=""):
    for field in fields:
        if "description" in field:
            yield prefix + field["name"], field["description"]
        yield from iter_descriptions(field.get("fields", ()), f"{prefix}{field['name']}.")


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        (
            """CREATE TABLE d.t (
              a INT64 DEFAULT 1 NOT NULL OPTIONS (rounding_mode = 'x', description = 'caf\\u00e9' " id"),
              b ARRAY<STRUCT<c STRING OPTIONS (description = '''two\nlines''')>> OPTIONS (description = 'list'),
              PRIMARY KEY (a) NOT ENFORCED
            ) OPTIONS (labels = [('description', 'x')], description = 'table')""",
            {"": "table", "a": "café id", "b": "list", "b.c": "two\nlines"},
        ),
        (
            "CREATE VIEW d.t (a OPTIONS (description = 'id'), b) OPTIONS (description = 'view') AS SELECT 1, 2",
            {"": "view", "a": "id"},
        ),
        (
            """CREATE TABLE d.t (a INT64 OPTIONS (description = 'id'), b INT64);
            ALTER TABLE d.t ADD COLUMN c INT64 OPTIONS (description = 'added');
            ALTER TABLE d.t ALTER COLUMN b SET OPTIONS (description = 'set');
            ALTER TABLE d.t SET OPTIONS (description = 'table'); INSERT d.t (a) SELECT x FROM d.u""",
            {"": "table", "a": "id", "b": "set", "c": "added"},
        ),
        ("CREATE TABLE d.t OPTIONS (description = 'as of ' || @day) AS SELECT 1 AS a", {}),
        ("CREATE TABLE d.t OPTIONS (description = 'password=hunter2') AS SELECT 1 AS a", {"": "password=?"}),
    ],
    ids=["table", "view", "alter", "computed", "credential"],
)
def test_descriptions_reach_facets(tmp_path, sql, expected):
    file = tmp_path / "t.sql"
    file.write_text(sql)
    facets = parse_events(run_cli("sql", file, "--project", "p", "--to", "-").stdout)[-1]["outputs"][0]["facets"]
    descriptions = dict(iter_descriptions(facets["schema"]["fields"]))
    if "documentation" in facets:
        descriptions[""] = facets["documentation"]["description"]
    assert descriptions == expected


@pytest.mark.parametrize(
    "sql",
    [
        "CREATE TABLE d.t OPTIONS (description = 'x') AS SELECT 1 AS a",
        "CREATE TABLE d.t (a STRUCT<b INT64 OPTIONS (description = 'x')>)",
        "CREATE TEMP TABLE t AS SELECT a FROM d.u LIMIT 5",
    ],
)
def test_result_that_depends_on_literal_is_not_shared_between_jobs(sql):
    assert analyze_script(sql, ScriptContext("p")).literal_dependent
