"""Mutate valid statements as a careless edit would, and classify each result with the analyzer."""

import json
import random
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from bq_lineage import names
from bq_lineage.model import Schema
from bq_lineage.sources.bigquery.schema_files import format_schemas
from bq_lineage.sql.parsing.types import parse_field
from tests.command import run_cli
from tests.explore.samples import make_operation, write_graph
from tests.googlesql.analyzer import InvalidSqlError, UnsupportedNodeError
from tests.googlesql.scripts import ScriptCase, trace_script
from tests.googlesql.statements import generate_valid_cases
from tests.googlesql.tables import SCHEMAS

VALID, OTHER_ERROR = "valid", "other error"
_PATTERNS_BY_ERROR_KIND = {
    "unknown column": r"Unrecognized name|not found inside|Field name \S+ does not exist|Cannot access field"
    r"|Column \S+ (is not present|not found|in .* (does not exist|not found))",
    "ambiguous column": r"is ambiguous|[Aa]mbiguous",
    "column count": r"mismatched column count|wrong column count|number of columns",
}
_NAME = r"(?<![\w'`@])[a-z_]\w*(?![\w'`(])"
_TABLE_NAME = re.compile(r"\b(?:acme\.)?(?:ds|raw)\.\w+")
"""Table names are not mutated: another source has no schema, and another target would affect the other cases."""


class Mutation(NamedTuple):
    original: ScriptCase
    mutant: ScriptCase
    kind: str
    """`VALID`, `OTHER_ERROR`, or the kind of column error that the analyzer reports."""
    error_message: str


def _mutate_statement(sql: str, rng: random.Random) -> str:
    identifiers = re.findall(_NAME, sql)
    edits = [
        (_NAME, lambda name: name + "x"),
        (_NAME, lambda _: rng.choice(identifiers)),
        (_NAME, str.upper),
        (rf"(?<!\.){_NAME}\.", lambda _: ""),
        (rf"(?<!\.){_NAME}\.", lambda _: ""),
        (r" AS [a-z]\w*", lambda _: ""),
        (r"SELECT (?!AS |DISTINCT |ALL )", lambda text: f"{text}1 AS {rng.choice([*identifiers, 'extra'])}, "),
        (r"(?<=SELECT )[\w.]+( AS \w+)?, |(?<=\()\w+, ", lambda _: ""),
    ]
    pattern, replace_text = rng.choice(edits)
    matches = list(re.finditer(pattern, sql))
    if not (matches and identifiers):
        return sql
    match = rng.choice(matches)
    return sql[: match.start()] + replace_text(match[0]) + sql[match.end() :]


def generate_mutations(seed: int, count_per_case: int = 6) -> Iterator[Mutation]:
    """Yield an endless sequence of mutations, each one edit away from a valid case."""
    rng = random.Random(seed)
    for case, _ in generate_valid_cases(seed):
        *preceding_statements, statement = case.statements
        for sql in dict.fromkeys(_mutate_statement(statement, rng) for _ in range(count_per_case)):
            if sql == statement or _TABLE_NAME.findall(sql) != _TABLE_NAME.findall(statement):
                continue
            mutant = case._replace(statements=[*preceding_statements, sql])
            try:
                trace_script(mutant)
            except InvalidSqlError as error:
                kinds = (kind for kind, pattern in _PATTERNS_BY_ERROR_KIND.items() if re.search(pattern, str(error)))
                yield Mutation(case, mutant, next(kinds, OTHER_ERROR), str(error))
            except UnsupportedNodeError:
                continue
            else:
                yield Mutation(case, mutant, VALID, "")


def _write_graph(path: Path, cases: Sequence[ScriptCase]) -> Path:
    """Write one operation per case, each with its own output table."""
    scripts = (f"SET @@dataset_id = 'ds';\n{case.sql}" for case in cases)
    operations = (
        make_operation(f"case{index}", sql.replace("ds.result", f"ds.result{index}"))
        for index, sql in enumerate(scripts)
    )
    return write_graph(path, *operations)


def find_rejected_mutations(mutations: Sequence[Mutation], directory: Path) -> list[bool]:
    """Run `diff` from the originals to the mutants, and return whether it reports each mutant as breaking."""
    schemas = {
        names.make_table_dataset(*table.split(".")): Schema(tuple(parse_field(*column) for column in columns.items()))
        for table, columns in SCHEMAS.items()
    }
    (directory / "schemas.json").write_text(format_schemas(schemas))
    old_file = _write_graph(directory / "old.json", [mutation.original for mutation in mutations])
    new_file = _write_graph(directory / "new.json", [mutation.mutant for mutation in mutations])
    options = ("--project", "acme", "--schemas", directory / "schemas.json", "--format", "json")
    changes = json.loads(run_cli("diff", old_file, new_file, *options).stdout)["changes"]
    broken_files = {change["file"] for change in changes if change["error"]}
    broken_files |= {reader["file"] for change in changes for reader in change["breaks"]}
    return [f"case{index}.sqlx" in broken_files for index in range(len(mutations))]
