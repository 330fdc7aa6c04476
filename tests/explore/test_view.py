"""Tests for the `view` command that do not need a browser."""

import re

import pytest

from tests.command import run_cli
from tests.explore.samples import (
    format_short_name,
    get_table_edges,
    make_event,
    make_table,
    run_json_command,
    write_events,
    write_graph,
)

NAME_WITH_MARKUP = 'x"]\n<b>&amp;\\N `_y_`'


@pytest.fixture
def chain_graph(tmp_path):
    tables = (
        make_table(name, f"SELECT id FROM p.d.{source} WHERE id > 0") for source, name in zip("abc", "bce", strict=True)
    )
    return write_graph(tmp_path / "g.json", *tables, make_table("unrelated", "SELECT 1 AS id"))


@pytest.mark.parametrize(
    ("name", "expected_prefix"),
    [("x.html", "<!doctype html>"), ("x.mmd", "flowchart LR"), ("x.DOT", "digraph"), ("x.json", "{")],
)
def test_file_extension_selects_format(chain_graph, tmp_path, name, expected_prefix):
    assert run_cli("view", chain_graph, "-o", tmp_path / name).exit_code == 0
    assert (tmp_path / name).read_text().startswith(expected_prefix)


def test_html_output_defaults_to_lineage_html(chain_graph, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "lineage.html" in run_cli("view", chain_graph).stderr
    assert (tmp_path / "lineage.html").exists()


def test_focus_and_depth_limit_graph(chain_graph):
    assert get_table_edges(chain_graph, "--focus", "b", "--depth", 1) == {("a", "b"), ("b", "c")}


def test_json_has_column_edges(chain_graph):
    edges = run_json_command("view", chain_graph, "--focus", "a", "--depth", 1)["column_edges"]
    assert [
        (format_short_name(edge["from"]), format_short_name(edge["to"]), edge["type"], edge["subtype"])
        for edge in edges
    ] == [
        ("a.id", "b.id", "DIRECT", "IDENTITY"),
        ("a.id", "b.*", "INDIRECT", "FILTER"),
    ]


def test_mermaid_escapes_names(tmp_path):
    file = write_events(tmp_path / "e.jsonl", make_event("j", ["a_b"], [NAME_WITH_MARKUP]))
    text = run_cli("view", file, "--format", "mermaid").stdout
    label = re.search(r'n1\["([\w #;]*)"\]\n', text)[1]
    assert re.sub(r"#(\d+);", lambda entity: chr(int(entity[1])), label) == NAME_WITH_MARKUP.replace("\n", "\\n")
    assert 'n0["a_b"]' in text
    assert "n0 --> n1" in text


def test_dot_escapes_names(tmp_path):
    file = write_events(tmp_path / "e.jsonl", make_event("j", ["a"], [NAME_WITH_MARKUP]))
    text = run_cli("view", file, "--format", "dot").stdout
    assert r'n1 [label="x\"]\\n<b>&amp;amp;\\N `_y_`"];' in text
    assert "n0 -> n1;" in text


def test_input_file_is_not_overwritten(chain_graph):
    original_text = chain_graph.read_text()
    assert run_cli("view", chain_graph, "-o", chain_graph).exit_code == 2
    assert chain_graph.read_text() == original_text


def test_write_error_names_output_file(chain_graph, tmp_path):
    result = run_cli("view", chain_graph, "-o", tmp_path / "missing" / "x.html")
    assert result.exit_code == 2
    assert f"Cannot write output file '{tmp_path / 'missing' / 'x.html'}'" in result.stderr
