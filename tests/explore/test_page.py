"""Tests that open the HTML page from a file in headless Chromium and use it with the mouse and keyboard."""

import json
import os
import random

import pytest

from tests.command import run_cli
from tests.explore.browser import launch_chromium
from tests.explore.samples import (
    FIXTURES,
    make_assertion,
    make_dataset,
    make_event,
    make_facet,
    make_lineage_facet,
    make_table,
    run_json_command,
    write_events,
    write_graph,
)

pytestmark = pytest.mark.skipif(not os.environ.get("CHROMIUM"), reason="CHROMIUM is not set")

ORDERS = "acme-analytics.shop.orders"


@pytest.fixture(scope="module")
def browser():
    pytest.importorskip("playwright")
    with launch_chromium() as chromium:
        yield chromium


@pytest.fixture
def open_page(browser, tmp_path):
    """Return a function that renders and opens a page. Fail the test on a page error or a request for another URL."""
    context = browser.new_context(viewport={"width": 1500, "height": 900}, offline=True)
    context.set_default_timeout(20_000)
    file = tmp_path / "lineage.html"
    errors = []

    def render_and_open(source, fragment=""):
        assert run_cli("view", source, "-o", file).exit_code == 0
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("request", lambda request: request.url.startswith(file.as_uri()) or errors.append(request.url))
        page.goto(file.as_uri() + fragment)
        return page

    yield render_and_open
    context.close()
    assert errors == []


@pytest.fixture
def shop_events(tmp_path):
    """The events of the fixture project's run, in which a table and an assertion failed."""
    file = tmp_path / "shop.jsonl"
    options = ["--results", FIXTURES / "run.log", "--schemas", FIXTURES / "schemas.json", "--project", "acme-billing"]
    assert run_cli("dataform", FIXTURES / "graph.json", *options, "--to", file).exit_code == 0
    return file


def locate_box(page, name):
    return page.locator(f'.box[aria-label$="{name}"]')


def get_box_names(page, selector=".box"):
    return set(page.locator(selector).evaluate_all("boxes => boxes.map(box => box.ariaLabel)"))


def test_tables_are_drawn_left_to_right_inside_dataset_frames(open_page, shop_events):
    page = open_page(shop_events)
    assert len(get_box_names(page)) == sum(
        node["kind"] != "assertion" for node in run_json_command("view", shop_events)["nodes"]
    )
    source, staging, mart = (
        locate_box(page, name).bounding_box() for name in ("webshop.orders", ".stg_orders", ORDERS)
    )
    assert source["x"] < staging["x"] < mart["x"]
    frame = page.locator(".group", has_text="shop_staging").bounding_box()
    assert frame["x"] < staging["x"] < frame["x"] + frame["width"]
    assert frame["y"] < staging["y"] < frame["y"] + frame["height"]


def test_details_panel_shows_sql_last_run_assertions_and_job_link(open_page, shop_events):
    page = open_page(shop_events)
    locate_box(page, ORDERS).click()
    details = page.locator("#details")
    details.get_by_text("SQL", exact=True).first.click()
    assert "stg_orders" in details.locator("pre").inner_text()
    assert "Succeeded" in details.inner_text()
    assert details.locator(".description").inner_text()
    link = details.get_by_role("link", name="BigQuery job").first.get_attribute("href")
    assert "project=acme-billing&j=bq:US:dataform-" in link
    details.get_by_role("button", name="orders_have_customers Failed").click()
    assert "Assertion failed" in details.locator(".error").inner_text()


def test_later_failure_is_shown_as_last_run_and_keeps_edges(open_page, tmp_path):
    error = make_facet("ErrorMessageRunFacet", message="out of memory", programmingLanguage="sql")
    events = make_event("j", ["a"], ["t"]), make_event("j", ["b"], ["t"], "FAIL", day=2, errorMessage=error)
    page = open_page(write_events(tmp_path / "e.jsonl", *events))
    assert get_box_names(page) == {"p.d.a", "p.d.t"}
    page.locator(".box.failed").click()
    assert page.locator(".error").inner_text() == "out of memory"


def test_selected_column_highlights_direct_and_indirect_edges(open_page, tmp_path):
    file = write_graph(
        tmp_path / "g.json",
        make_table("a", "SELECT id, amount FROM p.d.raw"),
        make_table("copied", "SELECT amount AS paid FROM p.d.a"),
        make_table("filtered", "SELECT id FROM p.d.a WHERE amount > 0"),
        make_table("starred", "SELECT * FROM p.d.unknown UNION ALL SELECT id FROM p.d.a"),
        make_table("other", "SELECT id FROM p.d.a"),
    )
    page = open_page(file)
    locate_box(page, "p.d.a").click()
    assert get_box_names(page, ".box.dimmed") == {"p.d.unknown"}
    page.locator('[data-column="amount"]').click()
    assert get_box_names(page, ".box.dimmed") == {"p.d.unknown", "p.d.other"}
    assert sorted(page.locator(".row.direct").all_text_contents()) == ["amount", "amount", "paid"]
    assert [page.locator(f".edge.{kind}").count() for kind in ("direct", "indirect", "uncertain")] == [2, 1, 1]
    page.get_by_label("Hide indirect").check()
    assert "p.d.filtered" in get_box_names(page, ".box.dimmed")
    locate_box(page, "copied").locator(".row").click()
    assert page.url.endswith("#table=p.d.copied&column=paid&direct=1")


def test_column_is_traced_through_star_over_unknown_schema(open_page, tmp_path):
    file = write_graph(
        tmp_path / "g.json",
        make_table("names", "SELECT name FROM p.d.raw"),
        make_table("copied", "SELECT * FROM p.d.raw"),
        make_table("excluded", "SELECT * EXCEPT (name) FROM p.d.raw"),
    )
    page = open_page(file, "#table=p.d.raw&column=name")
    assert get_box_names(page, ".box.dimmed") == {"p.d.excluded"}
    assert locate_box(page, "copied").locator(".row.direct").all_text_contents() == ["name"]
    assert [page.locator(f".edge.{kind}").count() for kind in ("direct", "uncertain")] == [2, 0]


def test_column_trace_matches_impact_and_explain(open_page, shop_events):
    page = open_page(shop_events, f"#table={ORDERS}&column=customer_id&assertions=1")
    traced_nodes = [
        node
        for command in ("impact", "explain")
        for node in run_json_command(command, f"{ORDERS}.customer_id", shop_events)["nodes"]
    ]
    highlighted_names = {name.removeprefix("gs://acme-exports/") for name in get_box_names(page, ".box:not(.dimmed)")}
    assert highlighted_names == {node["name"] for node in traced_nodes} | {ORDERS}


def test_focus_and_depth_persist_across_reload_and_back(open_page, shop_events):
    page = open_page(shop_events)
    all_names = get_box_names(page)
    locate_box(page, ".stg_customers").click()
    page.get_by_label("Focus").check()
    focused_names = get_box_names(page)
    page.get_by_label("Depth").select_option("1")
    page.reload()
    assert {name.partition(".")[2] for name in get_box_names(page)} == {
        "webshop.customers",
        "shop_staging.stg_customers",
        "shop.customers",
    }
    page.go_back()
    page.wait_for_function("count => document.querySelectorAll('.box').length === count", arg=len(focused_names))
    assert get_box_names(page) == focused_names < all_names


def test_keyboard_searches_moves_focus_and_clears_selection(open_page, shop_events):
    page = open_page(shop_events)
    page.keyboard.press("/")
    page.keyboard.type("stg_customers")
    page.keyboard.press("Enter")
    assert page.locator("h2").inner_text() == "stg_customers"
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("Enter")
    assert "webshop.customers" in page.url
    page.keyboard.press("Escape")
    assert page.locator("#details").is_hidden()


def test_search_finds_columns_and_reports_no_match(open_page, shop_events):
    page = open_page(shop_events)
    page.get_by_role("searchbox").fill("shop.orders.Customer_ID")
    page.locator("#list .entry").first.click()
    assert page.url.count("column=customer_id") == 1
    page.get_by_role("searchbox").fill("zzz")
    assert page.locator("#list").inner_text() == "No table, column or action matches."


def test_dragging_pans_without_changing_selection(open_page, shop_events):
    page = open_page(shop_events, f"#table={ORDERS}")
    original_bounds = locate_box(page, ORDERS).bounding_box()
    page.mouse.move(280, 120)
    page.mouse.down()
    page.mouse.move(380, 140, steps=3)
    page.mouse.up()
    assert locate_box(page, ORDERS).bounding_box()["x"] == pytest.approx(original_bounds["x"] + 100, abs=1)
    assert get_box_names(page, ".box.selected") == {ORDERS}


def test_theme_follows_system_until_selected(open_page, tmp_path):
    page = open_page(write_events(tmp_path / "e.jsonl", make_event("j", ["a"], ["t"])))

    def get_background_color():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    light_color = get_background_color()
    page.emulate_media(color_scheme="dark")
    assert get_background_color() != light_color
    page.get_by_label("Theme").select_option("light")
    assert get_background_color() == light_color


def test_markup_in_names_and_sql_is_rendered_as_text(open_page, tmp_path):
    text = "</script><!--<b id=x>$graph & ${1} \u2028\"'"
    output = make_dataset(
        text,
        columnLineage=make_lineage_facet(**{text: "__proto__.constructor"}),
        documentation=make_facet("DocumentationDatasetFacet", description=text),
    )
    event = make_event(
        text, ["__proto__"], [output], job_facets={"sql": make_facet("SQLJobFacet", query=f"SELECT a < b {text[:22]}")}
    )
    page = open_page(write_events(tmp_path / "e.jsonl", event))
    page.locator("#list .entry", has_text="script").click()
    page.locator(".column").click()
    page.get_by_text("SQL", exact=True).click()
    assert page.locator("h2").text_content() == page.locator(".description").text_content() == text
    assert page.locator("pre").text_content().startswith("SELECT a < b </script>")
    assert page.locator(".edge.direct").count() == 1
    assert page.locator("#x").count() == 0


def test_unknown_table_in_url_shows_notice_and_cycles_are_drawn(open_page, tmp_path):
    file = write_events(tmp_path / "e.jsonl", make_event("1", ["a", "b"], ["b"]), make_event("2", ["b"], ["a"]))
    page = open_page(file, "#table=gone&depth=x&theme=y")
    assert page.locator("#notice").inner_text() == "This page has no table gone."
    assert page.locator(".edge").count() == 2
    assert "reads itself" in locate_box(page, "p.d.b").text_content()


def test_graph_of_5000_tables_opens_as_datasets_with_drill_down(open_page, tmp_path):
    rng = random.Random(1)

    def make_numbered_dataset(index):
        return {"namespace": "bigquery", "name": f"p.layer{index // 250}.t{index}"}

    def make_event_line(index):
        inputs = [
            make_numbered_dataset(input_index)
            for input_index in rng.sample(range(max(0, index - 400), index), min(index, 2))
        ]
        fields = {"id": {"inputFields": [{**dataset, "field": "id"} for dataset in inputs]}}
        output = {
            **make_numbered_dataset(index),
            "facets": {"columnLineage": make_facet("ColumnLineageDatasetFacet", fields=fields)},
        }
        return json.dumps(make_event(f"j{index}", inputs, [output]))

    file = tmp_path / "e.jsonl"
    file.write_text("\n".join(map(make_event_line, range(5000))))
    page = open_page(file)
    assert page.locator("#totals").inner_text() == "5,000 tables"
    assert len(get_box_names(page)) == 20
    locate_box(page, "p.layer3").locator(".title").click()
    assert "of 250 tables" in page.locator("#notice").inner_text()
    page.get_by_role("searchbox").fill("t4321")
    page.locator("#list .entry").first.click()
    page.locator(".column").click()
    assert get_box_names(page, ".box.selected") == {"p.layer17.t4321"}
    assert page.locator("#notice").inner_text().startswith("Showing 50 of ")
    assert page.locator(".edge.direct").count() >= 49
    page.get_by_role("button", name="Show more", exact=True).click()
    assert len(get_box_names(page)) > 50
    assert page.locator("#undrawn .entry").count() > 0


def wait_until_fitted(page, selector):
    """Wait until the elements that match `selector` are inside the canvas and horizontally centered in it."""
    page.wait_for_function(
        """selector => {
            const canvas = document.getElementById("canvas").getBoundingClientRect();
            const bounds = [...document.querySelectorAll(selector)].map(element => element.getBoundingClientRect());
            const left = Math.min(...bounds.map(({left}) => left)) - canvas.left;
            const right = canvas.right - Math.max(...bounds.map(({right}) => right));
            const fitsVertically = bounds.every(({top, bottom}) => top >= canvas.top && bottom <= canvas.bottom);
            return left >= 0 && Math.abs(left - right) < 4 && fitsVertically;
        }""",
        arg=selector,
    )


@pytest.fixture
def chain_graph(tmp_path):
    return write_graph(
        tmp_path / "chain.json",
        make_table("a", "\nSELECT\n  price * quantity AS amount\nFROM p.d.raw"),
        make_table("b", "SELECT amount FROM p.d.a"),
        make_table("c", "SELECT SUM(amount) AS Total FROM p.d.b"),
        make_assertion("positive", "SELECT amount FROM p.d.b WHERE amount < 0"),
    )


def test_double_click_selects_only_the_clicked_table(open_page, shop_events):
    page = open_page(shop_events)
    for name in (ORDERS, "webshop.customers"):
        locate_box(page, name).dblclick()
        assert page.url.endswith(name)
        page.keyboard.press("Escape")


def test_fit_excludes_dimmed_tables_and_repeats_on_close_back_and_resize(open_page, shop_events):
    page = open_page(shop_events, "#table=acme-analytics.shop_staging.stg_customers&depth=1")
    page.get_by_role("button", name="Fit", exact=True).click()
    wait_until_fitted(page, ".box:not(.dimmed)")
    page.get_by_label("Close").click()
    wait_until_fitted(page, ".group")
    page.go_back()
    page.wait_for_selector(".box.dimmed")
    wait_until_fitted(page, ".box:not(.dimmed)")
    page.keyboard.press("Escape")
    page.set_viewport_size({"width": 1100, "height": 600})
    wait_until_fitted(page, ".group")


def test_side_panels_collapse_and_keys_expand_them(open_page, chain_graph):
    page = open_page(chain_graph, "#table=p.d.b")
    page.get_by_label("List", exact=True).uncheck()
    page.get_by_label("Panel", exact=True).uncheck()
    assert page.locator("#canvas").bounding_box()["width"] == 1500
    wait_until_fitted(page, ".group")
    page.keyboard.press("d")
    assert page.locator("#details :focus").count() == 1
    page.keyboard.press("/")
    assert page.locator("#search:focus").count() == 1


def test_path_lists_steps_with_expressions_and_sql_line_numbers(open_page, chain_graph):
    page = open_page(chain_graph, "#table=p.d.b&column=amount")
    steps = page.locator(".step").all_text_contents()
    assert steps[0].startswith("a.amountdirect, into b.amountprice * quantity")
    assert any(step.startswith("c.Totaldirect, from b.amountSUM(amount)") for step in steps)
    line_number = steps[0].rpartition("line ")[2]
    page.locator(".step .entry").first.click()
    page.get_by_text("SQL", exact=True).click()
    assert page.locator(f'[data-line="{line_number}"]').text_content() == "  price * quantity AS amount\n"


def test_long_sql_is_not_clipped(open_page, tmp_path):
    sql = "SELECT " + " + ".join(["amount"] * 50) + "\n+ amount" * 60 + " AS total FROM p.d.raw"
    page = open_page(write_graph(tmp_path / "g.json", make_table("a", sql)), "#table=p.d.a")
    page.get_by_text("SQL", exact=True).click()
    block = page.locator("pre")
    assert block.text_content() == sql + "\n"
    assert block.evaluate("pre => pre.scrollWidth <= pre.clientWidth && pre.scrollHeight <= pre.clientHeight")


@pytest.mark.parametrize("fragment", ["#table=p.d.b", "#table=p.d.b&column=amount"])
def test_direction_limits_lineage_and_notice_counts_hidden_nodes(open_page, chain_graph, fragment):
    page = open_page(chain_graph, fragment + "&depth=1")
    assert page.locator("#notice").inner_text() == "1 assertion hidden. 1 table beyond depth 1."
    for direction, expected_name in (("upstream", "p.d.a"), ("downstream", "p.d.c")):
        page.get_by_label("Direction").select_option(direction)
        assert get_box_names(page, ".box:not(.dimmed)") == {"p.d.b", expected_name}


def test_failure_count_opens_list_of_failures(open_page, shop_events):
    page = open_page(shop_events)
    page.get_by_role("button", name="2 failures").click()
    entries = page.locator("#list .entry")
    assert entries.count() == 2
    entries.filter(has_text="supplier_scorecard").click()
    assert page.locator("h2").inner_text() == "supplier_scorecard"


def test_search_finds_table_by_action_name(open_page, tmp_path):
    page = open_page(write_events(tmp_path / "e.jsonl", make_event("Nightly_Load", ["a"], ["t"])))
    page.get_by_role("searchbox").fill("nightly")
    page.keyboard.press("Enter")
    assert get_box_names(page, ".box.selected") == {"p.d.t"}


def test_more_columns_row_expands_and_keeps_path(open_page, tmp_path):
    columns = ", ".join(f"amount + {index} AS c{index}" for index in range(15))
    file = write_graph(tmp_path / "g.json", make_table("wide", f"SELECT {columns} FROM p.d.raw"))
    page = open_page(file, "#table=p.d.raw&column=amount")
    page.locator(".row", has_text="7 more columns").click()
    assert locate_box(page, "wide").locator(".row").count() == 15
    assert page.locator(".row.start").text_content() == "amount"


def test_escape_moves_focus_from_panel_and_search_to_graph(open_page, chain_graph):
    page = open_page(chain_graph, "#table=p.d.b")
    for key in ("/", "d"):
        page.keyboard.press(key)
        page.keyboard.press("Escape")
        assert get_box_names(page, ".box:focus") == {"p.d.b"}
    assert page.locator("#details").is_hidden()
