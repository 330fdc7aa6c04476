import re
from pathlib import Path

import click
import pytest

import bq_lineage
from bq_lineage.cli import main
from tests.integrations.examples import ROOT, read_doc_examples
from tests.spec import parse_events

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
CLI_REFERENCE = (ROOT / "docs/cli.md").read_text()


def get_option_names(command):
    options = [param for param in command.params if isinstance(param, click.Option)]
    return {name for option in options for name in option.opts + option.secondary_opts if name.startswith("--")}


@pytest.mark.parametrize("name", main.commands)
def test_every_command_and_option_is_documented(name):
    assert f"`bq-lineage {name}" in CLI_REFERENCE
    assert get_option_names(main.commands[name]) <= set(re.findall(r"`(--[a-z-]+)", CLI_REFERENCE))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documented_commands_and_options_exist(page):
    for name, arguments in re.findall(r"bq-lineage ([a-z]+) ([^`|\n]*)", page.read_text()):
        shown_options = set(re.findall(r"(?<!\S)--[a-z-]+", arguments.partition(" -- ")[0].partition("[-- ")[0]))
        assert not shown_options or shown_options <= get_option_names(main.commands[name]), f"{name} {arguments}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked_page = page.parent / file if file else page
        assert linked_page.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked_page.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_public_name_is_documented():
    page = (ROOT / "docs/python.md").read_text()
    assert [name for name in bq_lineage.__all__ if f"`{name}" not in page or not getattr(bq_lineage, name)] == []


def test_python_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("fixtures").symlink_to(ROOT / "fixtures")
    exec(*read_doc_examples("python.md", "python"), {})
    assert capsys.readouterr().out.startswith(f"{len(parse_events(Path('events.jsonl').read_text()))} sent")
