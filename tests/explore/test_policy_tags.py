"""Tests for policy tags in events, and for the `untagged` findings of `check` and `diff`."""

from tests.command import run_cli
from tests.explore.samples import make_declaration, make_operation, make_table, run_json_command, write_graph
from tests.spec import parse_events

TAG = "projects/p/locations/us/taxonomies/1/policyTags/2"


def describe_tags(*paths):
    return {"actionDescriptor": {"columns": [{"path": path.split("."), "bigqueryPolicyTags": [TAG]} for path in paths]}}


USERS = make_table(
    "users", "SELECT id, email, STRUCT(city, zip) AS home FROM p.d.raw", **describe_tags("Email", "home.zip")
)


def list_untagged_paths(tmp_path, *actions):
    findings = run_json_command("check", write_graph(tmp_path / "g.json", *actions))["findings"]
    messages = (finding["message"] for finding in findings if finding["kind"] == "untagged")
    return [message.partition(": ")[2].partition(". ")[0] for message in messages]


def test_policy_tags_are_column_tags_in_events(tmp_path):
    events = tmp_path / "events.jsonl"
    run_cli("dataform", write_graph(tmp_path / "g.json", USERS), "--declared", "--to", events)
    [facets] = [
        output["facets"]
        for event in parse_events(events.read_text())
        for output in event["outputs"]
        if "facets" in output
    ]
    assert facets["tags"]["tags"] == [
        {"key": "bigqueryPolicyTag", "value": TAG, "source": "USER", "field": field} for field in ("Email", "home.zip")
    ]


def test_only_unmasked_values_in_untagged_tables_and_exports_are_listed(tmp_path):
    export = "EXPORT DATA OPTIONS (uri = 'gs://b/out/*.csv', format = 'CSV') AS SELECT address FROM p.d.copy"
    assert list_untagged_paths(
        tmp_path,
        USERS,
        make_table(
            "safe", "SELECT SHA256(email) AS h, COUNT(email) AS n FROM p.d.users WHERE email > '' GROUP BY 1", "users"
        ),
        make_table("tagged", "SELECT email, home.city FROM p.d.users", "users", **describe_tags("email")),
        make_table("v", "SELECT * FROM p.d.users", "users", type="view", enumType="VIEW"),
        make_table("copy", "SELECT LOWER(email) AS address, home FROM p.d.v", "v"),
        make_operation("export", export, "copy"),
    ) == [
        "d.users.email → d.v.email → d.copy.address",
        "d.users.home.zip → d.v.home.zip → d.copy.home.zip",
        "d.users.email → d.v.email → d.copy.address → gs://b/out.address",
    ]


def test_tag_on_declaration_is_followed_through_star(tmp_path):
    declaration = "declarations", make_declaration("raw")[1] | describe_tags("email")
    actions = declaration, make_table("copy", "SELECT * FROM p.d.raw", "raw")
    assert list_untagged_paths(tmp_path, *actions) == ["d.raw.email → d.copy.email"]


def test_long_path_keeps_its_first_and_last_columns(tmp_path):
    tables = ["users", *(f"t{index:02}" for index in range(30))]
    chain = [
        make_table(name, f"SELECT email FROM p.d.{tables[index]}", tables[index])
        for index, name in enumerate(tables[1:])
    ]
    labels = list_untagged_paths(tmp_path, USERS, *chain)[-1].split(" → ")
    assert (labels[:2], labels[-1], len(labels)) == (["d.users.email", "…"], "d.t29.email", 13)


def test_diff_reports_only_new_untagged_columns(tmp_path):
    known = make_table("known", "SELECT email FROM p.d.users", "users")
    old = write_graph(tmp_path / "old.json", USERS, known, make_table("t", "SELECT MD5(email) AS e FROM p.d.users"))
    new = write_graph(tmp_path / "new.json", USERS, known, make_table("t", "SELECT UPPER(email) AS e FROM p.d.users"))
    changes = run_json_command("diff", old, new)["changes"]
    assert [change["after"] for change in changes if change["what"] == "untagged"] == ["d.users.email → d.t.e"]
    assert run_cli("check", new, "--fail-on", "untagged").exit_code == 1
