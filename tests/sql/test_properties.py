"""Property tests: equivalent queries have the same edges, and the analysis never raises an exception."""

import random
import re

from hypothesis import given
from hypothesis import strategies as st

from benchmarks.queries import QueryGenerator
from bq_lineage.model import Dataset, Schema
from bq_lineage.sql.context import ScriptContext
from bq_lineage.sql.parsing.types import parse_field
from bq_lineage.sql.script import analyze_script
from tests.sql.case_files import CASES, CONTEXT, format_lineage

SEEDS = st.integers(0, 2**32)
# Each string, comment, table name and operator is one token.
TOKEN_PATTERN = re.compile(
    r"""[rb]?(?:'''.*?'''|\"\"\".*?\"\"\"|'(?:\\.|[^'])*'|"(?:\\.|[^"])*")|(?:--|\#)[^\n]*\n|/\*.*?\*/
    |(?:`[^`]*`|[\w@]|[-.](?=[\w`])|(?<=_)\*)+|[<>=!|-]+|\S""",
    re.VERBOSE | re.DOTALL,
)
TOKEN_SEPARATORS = (" ", "\n", "\t  ", "\r\n", " /* it's; FROM ds.u */ ", " -- `; SELECT\n", " # (\n")
VALID_SCRIPTS = [sql for sql, expected in CASES.values() if "? statement" not in expected]
QUERIES = [sql for sql, expected in CASES.values() if ";" not in sql and re.match("SELECT|WITH|FROM", sql)]


def generate_query(seed, *, with_schemas=True):
    generator = QueryGenerator(random.Random(seed))
    tables = generator.generate_source_tables(1 + seed % 3)
    sql, output_table = generator.generate_query("acme.ds.o", tables)
    schemas = {
        Dataset("bigquery", name): Schema(tuple(parse_field(*column) for column in columns.items()))
        for name, columns in tables
    }
    return sql, ScriptContext("acme", get_schema=(schemas if with_schemas else {}).get), output_table


def get_edges(sql, context):
    return [sorted(line.lower().split()) for line in format_lineage(analyze_script(sql, context))]


@given(SEEDS)
def test_generated_queries_are_fully_resolved(seed):
    sql, context, output_table = generate_query(seed)
    script = analyze_script(sql, context)
    assert script.unresolved == ()
    assert [column.name for column in script.result.columns] == list(output_table.columns)


@given(SEEDS)
def test_edges_without_schemas_are_subset_of_edges_with_schemas(seed):
    sql, context, _ = generate_query(seed)
    _, context_without_schemas, _ = generate_query(seed, with_schemas=False)
    full_flow = analyze_script(sql, context).result
    partial_flow = analyze_script(sql, context_without_schemas).result
    assert partial_flow.inputs == full_flow.inputs
    assert set(partial_flow.row_sources) <= set(full_flow.row_sources)
    assert all(set(sources) <= set(dict(full_flow.columns)[name]) for name, sources in partial_flow.columns)


@given(SEEDS, st.booleans())
def test_renaming_aliases_preserves_edges(seed, with_schemas):
    sql, context, _ = generate_query(seed, with_schemas=with_schemas)
    renamed_sql = re.sub(r"\b(t\d|s|p|\w+_step_\d+)\b(?!')", lambda match: f"`other {match[0][::-1]}`", sql)
    assert get_edges(renamed_sql, context) == get_edges(sql, context)


@given(SEEDS, st.booleans())
def test_changing_letter_case_preserves_edges(seed, with_schemas):
    sql, context, _ = generate_query(seed, with_schemas=with_schemas)
    rng = random.Random(seed)
    recased_sql = TOKEN_PATTERN.sub(
        lambda match: match[0] if "`" in match[0] else rng.choice((str.upper, str.title))(match[0]), sql
    )
    assert get_edges(recased_sql, context) == get_edges(sql, context)


@given(SEEDS)
def test_whitespace_and_comments_preserve_edges(seed):
    rng = random.Random(seed)
    for sql in rng.sample(VALID_SCRIPTS, 10):
        spaced_sql = "".join(token + rng.choice(TOKEN_SEPARATORS) for token in TOKEN_PATTERN.findall(sql))
        assert format_lineage(analyze_script(spaced_sql, CONTEXT)) == format_lineage(analyze_script(sql, CONTEXT))


def test_wrapping_query_in_cte_preserves_edges():
    for sql, context in [*((sql, CONTEXT) for sql in QUERIES), *(generate_query(seed)[:2] for seed in range(30))]:
        assert get_edges(f"WITH wrapped AS ({sql}) SELECT * FROM wrapped", context) == get_edges(sql, context), sql


@given(SEEDS)
def test_mutated_sql_never_raises(seed):
    rng = random.Random(seed)
    for sql in rng.sample(VALID_SCRIPTS, 20):
        tokens = TOKEN_PATTERN.findall(sql)
        other_tokens = TOKEN_PATTERN.findall(rng.choice(VALID_SCRIPTS))
        start = rng.randrange(len(tokens))
        tokens[start : start + rng.choice((0, 1, 2, 99))] = rng.sample(other_tokens, rng.randint(0, 2))
        script = analyze_script(" ".join(tokens), CONTEXT)
        assert all(source.field for flow in script.flows for column in flow.columns for source in column.sources)
