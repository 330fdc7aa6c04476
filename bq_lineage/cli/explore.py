"""The commands that inspect lineage: view, impact, explain, diff and check. Also `schemas`, which prepares input."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from bq_lineage.cli.options import PROJECT, SCHEMAS, Decorator, combine_options, declare_option, get_max_worker_count
from bq_lineage.explore import FINDING_KINDS

if TYPE_CHECKING:
    from bq_lineage.explore.graph.lineage import LineageGraph

_FORMATS_BY_EXTENSION = {".mmd": "mermaid", ".mermaid": "mermaid", ".dot": "dot", ".gv": "dot", ".json": "json"}
_INVALID_RECORDS_META_KEY = "bq_lineage.explore.has_invalid_records"

INPUTS = click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
DEPTH = declare_option(
    "--depth", "max_depth", type=click.IntRange(min=1), metavar="N", help="Follow at most N edges from the start."
)
FETCH = declare_option(
    "--fetch/--no-fetch", default=False, help="Fetch jobs, schemas and routines from BigQuery, with free API calls."
)
INPUT_OPTIONS = combine_options(PROJECT, SCHEMAS, FETCH)


def _declare_format_option(*choices: str) -> Decorator:
    """Return a `--format` option whose default is the first of `choices`."""
    return declare_option(
        "--format",
        "output_format",
        type=click.Choice(choices),
        default=choices[0],
        show_default=True,
        help="The output format.",
    )


def _load_graph(
    inputs: Sequence[str], project: str | None, schemas: str | None, fetch: bool, *, allow_empty: bool = False
) -> LineageGraph:
    from bq_lineage.errors import LineageError
    from bq_lineage.explore.graph.lineage import LineageGraph
    from bq_lineage.pipeline import read_events
    from bq_lineage.sources.files import get_display_name
    from bq_lineage.tally import Tally

    tally = Tally()
    events = read_events(
        inputs, project=project, schemas=schemas, fetch=fetch, workers=get_max_worker_count(), tally=tally
    )
    graph = LineageGraph(events)
    if not graph.nodes and not allow_empty:
        input_names = ", ".join(map(get_display_name, inputs))
        raise LineageError(f"No job in {input_names} reads or writes a table. Check the input.")
    if tally.refused:
        click.get_current_context().meta[_INVALID_RECORDS_META_KEY] = True
    return graph


def _check_output_is_not_input(output: str, inputs: Sequence[str]) -> None:
    if output != "-" and os.path.realpath(output) in map(os.path.realpath, inputs):
        raise click.UsageError(f"Output file '{output}' is also an input. Set --output to another path.")


def _write_and_exit(text: str, *, has_failed: bool = False, output: str = "-") -> None:
    """Write `text` to `output` and exit.

    The exit code is 1 if `has_failed`, or if the input had invalid records, because the result may then be wrong.
    """
    from bq_lineage.errors import LineageError

    try:
        with click.open_file(output, "w", encoding="utf-8") as file:
            click.echo(text, file=file)
    except BrokenPipeError:
        raise
    except OSError as error:
        if output == "-":
            raise LineageError(f"Cannot write to standard output: {error.strerror}. Check the redirection.") from None
        raise LineageError(
            f"Cannot write output file '{output}': {error.strerror}. Fix the error or set --output to another path."
        ) from None
    if output != "-":
        click.echo(f"Wrote {output}", err=True)
    context = click.get_current_context()
    context.exit(int(has_failed or _INVALID_RECORDS_META_KEY in context.meta))


@click.command(short_help="Render the lineage graph as HTML, Mermaid, DOT or JSON.")
@INPUTS
@declare_option(
    "-o", "--output", metavar="FILE", help="The output file. Default: lineage.html for HTML, otherwise standard output."
)
@declare_option(
    "--format",
    "output_format",
    type=click.Choice(("html", "mermaid", "dot", "json")),
    help="The output format. Default: inferred from the extension of --output, otherwise html.",
)
@declare_option("--focus", metavar="NAME", help="Include only this table and its upstream and downstream tables.")
@DEPTH
@INPUT_OPTIONS
def view(
    inputs: tuple[str, ...],
    output: str | None,
    output_format: str | None,
    focus: str | None,
    max_depth: int | None,
    project: str | None,
    schemas: str | None,
    fetch: bool,
) -> None:
    """Render the lineage graph as one HTML page that works offline, or as Mermaid, DOT or JSON.

    INPUT is a compiled graph, a Dataform project directory, SQL, stored jobs or OpenLineage events.
    """
    from pathlib import Path

    from bq_lineage.explore.graph.traversal import find_related_nodes
    from bq_lineage.explore.lookup import resolve_name
    from bq_lineage.explore.render.diagrams import render_dot, render_json, render_mermaid
    from bq_lineage.explore.render.html import render_html

    output_format = output_format or _FORMATS_BY_EXTENSION.get(Path(output or "").suffix.lower(), "html")
    output = output or ("lineage.html" if output_format == "html" else "-")
    _check_output_is_not_input(output, [*inputs, schemas or "-"])
    if max_depth and not focus:
        raise click.UsageError(f"--depth {max_depth} requires --focus, the table to count from.")
    graph = _load_graph(inputs, project, schemas, fetch)
    nodes = find_related_nodes(resolve_name(graph, focus), max_depth) if focus else graph.nodes
    render = {"html": render_html, "mermaid": render_mermaid, "dot": render_dot, "json": render_json}[output_format]
    _write_and_exit(render(nodes), output=output)


def _declare_trace_options(*formats: str) -> Decorator:
    return combine_options(click.argument("name"), INPUTS, _declare_format_option(*formats), DEPTH, INPUT_OPTIONS)


def _run_trace(name: str, upstream: bool, max_depth: int | None, output_format: str, **input_options: Any) -> None:
    from bq_lineage.explore.graph.traversal import trace_lineage
    from bq_lineage.explore.lookup import resolve_name
    from bq_lineage.explore.rebuild import plan_rebuild
    from bq_lineage.explore.render.actions import list_notes, render_arguments
    from bq_lineage.explore.render.tree import render_json, render_text

    graph = _load_graph(**input_options)
    trace = trace_lineage(resolve_name(graph, name), upstream=upstream, max_depth=max_depth)
    if output_format == "actions":
        plan = plan_rebuild(graph, trace)
        for note in list_notes(plan):
            click.echo(note, err=True)
        _write_and_exit(render_arguments(plan))
    _write_and_exit(render_json(trace) if output_format == "json" else render_text(trace))


@click.command(short_help="Show what is downstream of a table or column.")
@_declare_trace_options("tree", "json", "actions")
def impact(**options: Any) -> None:
    """Show everything downstream of a table or column, including through filters and joins.

    NAME is any unique suffix of the full name, such as `orders` or `orders.amount`. With `--format actions`, the
    output is the arguments for `dataform run` that rebuild what is downstream.
    """
    _run_trace(upstream=False, **options)


@click.command(short_help="Show what is upstream of a table or column.")
@_declare_trace_options("tree", "json")
def explain(**options: Any) -> None:
    """Show everything upstream of a table or column, with the SQL expression, file and evidence of each step.

    NAME is any unique suffix of the full name, such as `orders` or `orders.amount`.
    """
    _run_trace(upstream=True, **options)


@click.command(short_help="Compare two versions and report breaking changes.")
@click.argument("old")
@click.argument("new")
@_declare_format_option("text", "markdown", "json", "github")
@INPUT_OPTIONS
def diff(old: str, new: str, output_format: str, project: str | None, schemas: str | None, fetch: bool) -> None:
    """Compare the lineage of OLD and NEW, and report the changes that break downstream jobs.

    Exits with code 1 if NEW has newly invalid SQL, still reads a removed column, table or routine, or changes the
    columns of an incremental table in a way that Dataform rejects.
    """
    from bq_lineage.explore.diff import compare_graphs
    from bq_lineage.explore.render.diff import render_github, render_json, render_markdown, render_text

    if old == new == "-":
        raise click.UsageError("Only one of OLD and NEW can be standard input.")
    old_graph = _load_graph([old], project, schemas, fetch, allow_empty=True)
    new_graph = _load_graph([new], project, schemas, fetch)
    changes = compare_graphs(old_graph, new_graph)
    if output_format == "github":
        text = render_github(changes, [new])
    else:
        text = {"text": render_text, "markdown": render_markdown, "json": render_json}[output_format](changes)
    _write_and_exit(text, has_failed=any(change.is_breaking for change in changes))


def _parse_finding_kinds(_context: click.Context, _option: click.Parameter, values: Sequence[str]) -> frozenset[str]:
    kinds = set(" ".join(values).replace(",", " ").lower().split())
    if unknown_kinds := kinds - {*FINDING_KINDS, "all", "none"}:
        raise click.BadParameter(f"{min(unknown_kinds)!r} is not one of {', '.join(FINDING_KINDS)}, all, none.")
    return frozenset(FINDING_KINDS if "all" in kinds else kinds - {"none"})


@click.command(short_help="Find invalid SQL, races, untagged data and other problems.")
@INPUTS
@declare_option(
    "--fail-on",
    multiple=True,
    default=("invalid", "race"),
    show_default=True,
    callback=_parse_finding_kinds,
    metavar="KIND",
    help=f"Exit with code 1 on these findings: {', '.join(FINDING_KINDS)}, all or none. Repeatable or comma-separated.",
)
@_declare_format_option("text", "json", "github")
@INPUT_OPTIONS
def check(
    inputs: tuple[str, ...],
    fail_on: frozenset[str],
    output_format: str,
    project: str | None,
    schemas: str | None,
    fetch: bool,
) -> None:
    """Find invalid SQL, races, untagged columns, undeclared sources, tables with several writers and unresolved SQL."""
    from bq_lineage.explore.checks import check_graph
    from bq_lineage.explore.render.checks import render_github, render_json, render_text

    findings = check_graph(_load_graph(inputs, project, schemas, fetch))
    if output_format == "github":
        text = render_github(findings, fail_on, inputs)
    else:
        text = (render_json if output_format == "json" else render_text)(findings, fail_on)
    _write_and_exit(text, has_failed=any(finding.kind in fail_on for finding in findings))


@click.command("schemas", short_help="Fetch the schemas of the source tables, for --schemas.")
@INPUTS
@declare_option("-o", "--output", metavar="FILE", default="-", help="The output file. Default: standard output.")
@PROJECT
def write_schemas(inputs: tuple[str, ...], output: str, project: str | None) -> None:
    """Fetch the schema of every source table of INPUT, with free API calls, and write the file for --schemas.

    Exits with code 1 if a table does not exist or cannot be read. The file then contains the other tables.
    """
    from bq_lineage.cli.terminal import log
    from bq_lineage.pipeline import fetch_schemas
    from bq_lineage.sources.bigquery.schema_files import format_schemas
    from bq_lineage.tally import Tally

    _check_output_is_not_input(output, inputs)
    tally = Tally()
    schemas = fetch_schemas(inputs, project=project, workers=get_max_worker_count(), tally=tally)
    if tally.refused and not schemas:  # An empty file must not replace an earlier one.
        raise click.ClickException("No schema was fetched, so nothing is written.")
    log.info("Schemas: %s fetched.", f"{len(schemas):,}")
    _write_and_exit(format_schemas(schemas), has_failed=bool(tally.refused), output=output)


COMMANDS = (write_schemas, view, impact, explain, diff, check)
