"""Recover an action's own SQL from the statements that the Dataform CLI generates around it."""

import re
from collections.abc import Iterable
from dataclasses import replace

from bq_lineage.model import Action, ActionQuery, Dataset

_SCHEMA_WRAPPER = re.compile(r"create schema if not exists `[^`\n]++`;\nbegin\n(.*)\nend;", re.DOTALL)
_ASSERTION_VIEW = re.compile(r"\s*+create or replace view `[^`]++` as ")

# The script that CLI 3.5 runs for an incremental table with `onSchemaChange`.
_SCHEMA_CHANGE_START = "\n-- Declare variables for schema comparison and strategy execution.\n"
_STAGING_TABLE_START = re.compile(r"\nCREATE OR REPLACE TEMP TABLE (`staging_table_temp_\w++`) AS \(\n *+")
_STAGING_TABLE_END = re.compile(r"\n\);\n\n-- (?:Apply schema changes \(|Prepare dynamic column lists for DML\.)")
_SCHEMA_CHANGE_END = "\nEXCEPTION WHEN ERROR THEN\n"


def strip_schema_wrapper(sql: str) -> str:
    """Return `sql` without the block that CLI 3.5 adds to the first statement that needs a new dataset."""
    wrapper = _SCHEMA_WRAPPER.fullmatch(sql)
    return wrapper[1].removesuffix(";") if wrapper else sql


def find_assertion_query(sql: str) -> ActionQuery | None:
    """Return the query of the view that `sql`, an assertion's first statement, creates."""
    sql = strip_schema_wrapper(sql)
    view = _ASSERTION_VIEW.match(sql)
    return ActionQuery(query=sql[view.end() :]) if view else None


def is_full_rebuild(target: Dataset, statements: Iterable[str]) -> bool:
    """Return whether the CLI's `statements` for an incremental table create `target` instead of adding rows."""
    prefixes = (f"create or replace table `{target.name}`", f"create table `{target.name}`")
    return any(prefix in statement for statement in statements for prefix in prefixes)


def find_schema_change_query(sql: str) -> ActionQuery | None:
    """Return the query, pre- and post-operations of an `onSchemaChange` script, or None if `sql` is not one.

    The script builds its column lists at run time, so analyzing it whole gives no column edges.
    """
    head, separator, body = strip_schema_wrapper(sql).partition(_SCHEMA_CHANGE_START)
    start = _STAGING_TABLE_START.search(body) if separator else None
    end = start and _STAGING_TABLE_END.search(body, start.end())
    if not (start and end):
        return None
    tail = body[end.end() :].partition(f"DROP TABLE IF EXISTS {start[1]};")[2].rpartition(_SCHEMA_CHANGE_END)[0]
    pre_operations = head.strip().removeprefix("BEGIN").removesuffix("BEGIN").strip()
    post_operations = tail.strip().removeprefix("END;").strip()
    return ActionQuery(
        query=body[start.end() : end.start()],
        pre_operations=(pre_operations,) if pre_operations else (),
        post_operations=(post_operations,) if post_operations else (),
    )


def replace_action_sql(action: Action, statements: tuple[str, ...]) -> Action:
    """Return `action` with the CLI's `statements` in place of its compiled SQL."""
    if action.type == "assertion":
        query = find_assertion_query(statements[0])
        return replace(action, full_query=query, statements=statements if query else ())
    incremental_query = find_schema_change_query(statements[0]) if action.type == "table" else None
    return replace(action, full_query=None, incremental_query=incremental_query, statements=statements)


def contains_sql(statements: Iterable[str], fragments: Iterable[str]) -> bool:
    """Return whether each of `fragments` occurs in `statements`, ignoring whitespace and semicolons."""
    text = compact_sql("".join(statements))
    return all(compact_sql(fragment) in text for fragment in fragments)


def compact_sql(sql: str) -> str:
    """Return `sql` without the whitespace and semicolons that the CLI changes when it joins statements."""
    return "".join(sql.replace(";", "").split())
