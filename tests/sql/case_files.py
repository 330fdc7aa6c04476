"""Load the test cases in `cases/`, and format a script's lineage in their notation."""

import json
import re
from pathlib import Path

from bq_lineage import names
from bq_lineage.model import Schema
from bq_lineage.sql.context import ScriptContext
from bq_lineage.sql.parsing.types import parse_field

CASES_DIRECTORY = Path(__file__).parent / "cases"
SCHEMAS = {
    names.make_table_dataset("acme", "ds", name): Schema(
        parse_field("", f"STRUCT<{columns}>").fields, is_complete=name != "part"
    )
    for name, columns in json.loads((CASES_DIRECTORY / "schemas.json").read_text()).items()
}
CONTEXT = ScriptContext("acme", get_schema=SCHEMAS.get)

_SUBTYPE_SUFFIXES = {
    "IDENTITY": "",
    "TRANSFORMATION": "/T",
    "AGGREGATION": "/A",
    "GROUP_BY": "/group",
    "CONDITIONAL": "/cond",
    **{subtype.upper(): f"/{subtype}" for subtype in ("filter", "join", "sort", "window")},
}


def _normalize_line(line):
    """Strip the indentation of a column line and sort its sources. Return any other `line` unchanged."""
    name, separator, sources = line.strip().partition(":") if line.startswith(" ") else (line, "", "")
    return " ".join([name + separator, *sorted(sources.split())])


def _load_cases():
    """Yield `(case name, (sql, expected lines))` for each case."""
    for path in sorted(CASES_DIRECTORY.glob("*.txt")):
        for case in re.split(r"^## ", path.read_text(), flags=re.MULTILINE)[1:]:
            title, _, body = case.partition("\n")
            sql, *expected = re.split(r"^(?=-> |\? )", body, maxsplit=1, flags=re.MULTILINE)
            expected_lines = [_normalize_line(line) for line in "".join(expected).splitlines() if line]
            yield f"{path.stem}: {title}", (sql, expected_lines)


CASES = dict(_load_cases())


def _format_dataset(dataset):
    return names.format_dataset(dataset).removeprefix("acme.ds.").replace(" ", "_")


def _format_sources(sources):
    return " ".join(
        f"{_format_dataset(source.dataset)}.{source.field}{_SUBTYPE_SUFFIXES[source.subtype]}{'M' * source.masking}"
        for source in sources
    )


def format_lineage(script):
    """Return the flows and unresolved items of `script` as lines in the notation of `cases/README.md`."""
    lines = []
    for flow in filter(None, (*script.flows, script.result)):
        kind = None if flow.kind in (None, "table") else flow.kind.replace(" ", "_")
        output_words = [
            flow.output and _format_dataset(flow.output),
            flow.evidence != "sql" and flow.evidence,
            kind,
            flow.lifecycle_change,
        ]
        lines.append(" ".join(["->", *filter(None, output_words), "<-", *sorted(map(_format_dataset, flow.inputs))]))
        lines += [f" {name}: {_format_sources(sources)}" for name, sources in flow.columns]
        lines += [f" *: {_format_sources(flow.row_sources)}"] if flow.row_sources else []
    lines += [f"? {item.level} {item.column or ''}".strip() for item in script.unresolved]
    return [_normalize_line(line) for line in lines]
