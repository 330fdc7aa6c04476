"""Loading the OpenLineage config, and applying its tags, filters and facets to events."""

import copy
import json
import os
from pathlib import Path

import pytest
from openlineage.client import OpenLineageClient

from bq_lineage import LineageEmitter
from bq_lineage.errors import LineageError
from tests.command import run_cli
from tests.delivery.backends import fail_first_requests, flush_outbox, get_tags, make_http_transport, send_events
from tests.delivery.sample import make_event, make_facet, make_run_events
from tests.fakes.backend import FakeBackend
from tests.fakes.http import FakeResponse
from tests.spec import parse_events


@pytest.fixture
def backend(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with FakeBackend() as server:
        yield server


def write_config(name, config):
    path = Path(name).expanduser()
    path.parent.mkdir(exist_ok=True)
    path.write_text(config if isinstance(config, str) else json.dumps(config))


def test_source_precedence_matches_openlineage_python(backend, monkeypatch):
    def make_tags_config(name):
        return {"tags": {"run": {"from": name, name: "1"}}}

    def assert_precedence(number, expected_source, config=None):
        send_events(make_event(number), backend.url, config=config)
        assert get_tags(backend.events[-1], "run") == OpenLineageClient(config=config).config.tags.run
        assert get_tags(backend.events[-1], "run")["from"] == expected_source

    monkeypatch.setenv("OPENLINEAGE__TAGS__RUN__FROM", "variable")
    monkeypatch.setenv("OPENLINEAGE__TAGS__RUN__STAGE", "prod")
    assert_precedence(1, "variable")
    write_config("~/.openlineage/openlineage.yml", make_tags_config("home"))
    assert_precedence(2, "home")
    write_config("openlineage.yml", make_tags_config("working_directory"))
    assert_precedence(3, "working_directory")
    write_config("custom.yml", make_tags_config("config_variable"))
    monkeypatch.setenv("OPENLINEAGE_CONFIG", "custom.yml")
    assert_precedence(4, "config_variable")
    assert_precedence(5, "argument", make_tags_config("argument"))


@pytest.mark.parametrize(
    "variables",
    [
        {"URL": "{url}", "API_KEY": "1234e56\n", "ENDPOINT": "v2/events"},
        {"URL": "{url}/v2", "API_KEY": "1234e56", "ENDPOINT": "events", "_TRANSPORT__TYPE": "async_http"},
        {"URL": "{url}/unused", "API_KEY": "1234e56", "ENDPOINT": "v2/events", "_TRANSPORT__TYPE": "composite"},
        {"_TRANSPORT": '{"type": "http", "url": "{url}/v2/events", "token": "1234e56"}'},
        {
            "_TRANSPORT__TYPE": "HTTP",
            "_TRANSPORT__URL": "{url}/v2/events",
            "_TRANSPORT__TIMEOUT": "2.50",
            "_TRANSPORT__AUTH__TYPE": "api_key",
            "_TRANSPORT__AUTH__APIKEY": "1234e56",
        },
    ],
)
def test_variables_configure_backend_and_are_not_modified(variables, monkeypatch):
    with FakeBackend("/v2/events", authorization="Bearer 1234e56") as backend:
        for name, value in variables.items():
            monkeypatch.setenv(f"OPENLINEAGE_{name}", value.replace("{url}", backend.url))
        original = dict(os.environ)
        assert send_events(make_run_events(1)).sent == 2
    assert backend.events == make_run_events(1)
    assert os.environ == original


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_file_is_read_in_common_encodings(backend, encoding):
    text = f"# café\ntransport:\n  type: http\n  url: {backend.url}\n  timeout:\n  token: 012345\n"
    text += "tags:\n  job: {v: 1.10}\n"
    Path("openlineage.yml").write_text(text, encoding, newline="\r\n")
    backend.authorization = "Bearer 012345"
    send_events(make_event(1))
    assert get_tags(backend.events[0], "job") == {"v": "1.10"}


@pytest.mark.parametrize("nested", [True, False])
@pytest.mark.parametrize("token", ["abc", "Bearer abc"])
def test_typescript_settings_can_be_nested_or_flat(backend, nested, token):
    backend.path = "/ingest"
    backend.authorization = "Bearer abc"
    settings = {"url": f"{backend.url}/ingest", "token": token, "options": {"headers": {"X-Team": 7}}}
    write_config("openlineage.yaml", {"transport": {"type": "http", **({"config": settings} if nested else settings)}})
    assert send_events(make_event(1)).sent == 1
    assert [request.headers["X-Team"] for request in backend.requests] == ["7"]


def test_typescript_retry_and_timeout_settings_apply(backend):
    retry = {"maxRetries": 2, "initialRetryDelay": 1, "maxRetryDelay": 5, "retryStatusCodes": [409]}
    config = {
        "transport": make_http_transport(
            backend, url=backend.url + backend.path, options={"retry": retry, "timeout": 300}
        )
    }
    backend.fault = fail_first_requests(3, FakeResponse(409))
    assert (send_events(make_event(1), config=config).waiting, len(backend.requests)) == (1, 3)
    backend.fault = fail_first_requests(1, FakeResponse(500))
    assert (flush_outbox(config=config).waiting, len(backend.requests)) == (1, 4)
    backend.latency_seconds = 0.6
    retry["maxRetries"] = 0
    assert "timed out" in flush_outbox(config=config).remedies[0]


def test_configured_token_is_sent_only_to_configured_url(backend, monkeypatch):
    write_config(
        "openlineage.yml",
        {"transport": make_http_transport(backend, token="hunter2", custom_headers={"X-Key": "hunter3"})},
    )
    monkeypatch.setenv("OPENLINEAGE_API_KEY", "hunter4")
    with FakeBackend() as other_backend:
        send_events(make_event(1), [other_backend.url, f"{backend.url}/elsewhere/v1/lineage"])
        assert (len(other_backend.events), len(backend.requests)) == (1, 1)
        assert not any("hunter" in str(request.headers) for request in other_backend.requests + backend.requests)
        flush_outbox()
        assert not any("hunter" in str(request.headers) for request in backend.requests)
    backend.authorization = "Bearer hunter2"
    assert send_events(make_event(1), backend.url + backend.path).sent == 1
    assert send_events(make_event(1)).already_sent == 1


def test_pending_tenant_events_are_not_flushed_without_tenant_header(backend):
    config = {"transport": make_http_transport(backend, custom_headers={"X-Tenant": "staging"})}
    backend.fault = fail_first_requests(1, FakeResponse(401))
    send_events(make_event(1), config=config)
    assert (flush_outbox().waiting, backend.events) == (1, [])
    assert flush_outbox(config=config).sent == 1


def test_config_tags_apply_to_all_destinations_and_event_user_tag_takes_precedence(backend, capsys):
    event_tags = [
        {"key": "Team", "value": "from-event", "source": "USER"},
        {"key": "env", "value": "?", "source": "AIRFLOW"},
    ]
    tagged_event = make_event(1)
    tagged_event["run"]["facets"] = {"tags": make_facet(tags=event_tags)}
    original = copy.deepcopy(tagged_event)
    write_config("openlineage.yml", "tags:\n  run: {team: from-config, ENV: prod, blank: }\n  job: {pii: true}")
    send_events(tagged_event, ["-", backend.url])
    assert parse_events(capsys.readouterr().out) == backend.events
    assert get_tags(backend.events[0], "run") == {"Team": "from-event", "ENV": "prod"}
    assert get_tags(backend.events[0], "job") == {"pii": "true"}
    assert tagged_event == original
    assert LineageEmitter().uses_default_destination


def test_filters_drop_matching_jobs(backend):
    filters = [{"type": "exact", "match": "job-1"}, {"type": "regex", "regex": "job-[23]"}]
    send_events([make_event(number) for number in (1, 10, 2, 30)], backend.url, config={"filters": filters})
    assert backend.events == [make_event(10)]


def test_listed_variables_are_added_with_credentials_masked(backend, monkeypatch):
    monkeypatch.setenv("STAGE", "prod")
    monkeypatch.setenv("DB_PASSWORD", "hunter2")
    send_events(
        make_event(1), backend.url, config={"facets": {"environment_variables": ["STAGE", "DB_PASSWORD", "UNSET"]}}
    )
    variables = backend.events[0]["run"]["facets"]["environmentVariables"]["environmentVariables"]
    assert variables == [{"name": "STAGE", "value": "prod"}, {"name": "DB_PASSWORD", "value": "?"}]


def test_openlineage_disabled_sends_nothing_and_logs_warning(backend, monkeypatch, capsys, caplog):
    backend.fault = fail_first_requests(1, FakeResponse(401))
    send_events(make_event(9), backend.url)
    monkeypatch.setenv("OPENLINEAGE_URL", backend.url)
    monkeypatch.setenv("OPENLINEAGE_DISABLED", " True")
    send_events(make_event(1))
    send_events(make_event(2), [backend.url, "events.jsonl"])
    assert (flush_outbox().waiting, backend.events, capsys.readouterr().out) == (1, [], "")
    assert parse_events(Path("events.jsonl").read_text()) == [make_event(2)]
    assert "OPENLINEAGE_DISABLED" in caplog.text


HTTP_CONFIG = "transport:\n  type: http\n  url: http://localhost\n"
ALIAS_BOMB = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(12))
INVALID_CONFIGS = [
    ("", "contains no OpenLineage settings"),
    ("- hunter2", "contains no OpenLineage settings"),
    ("transport:\n\ttoken: hunter2", "line 2: invalid YAML"),
    ("transport:\n  token: *hunter2", "line 2: invalid YAML"),
    ("transport: !!python/object/apply:os.getcwd []", "line 1: invalid YAML"),
    ("transport: \0", "not YAML text"),
    ("transprot: {type: http}", "defines no transport"),
    ("transport:\ntype: http", "defines no transport"),
    ("transport: http", "`transport` must be a mapping"),
    ("transport: {url: 'http://localhost'}", "has no `type`"),
    ("transport: {type: htpp}", "unknown transport `type`"),
    ("transport: {type: no.such.Transport}", "cannot be created"),
    ("transport: {type: http}", "`transport.url` is missing"),
    ("transport: {type: http, url: 'ann:hunter2@localhost'}", "invalid URL"),
    (HTTP_CONFIG + "  timeout: hunter2", "`transport.timeout`"),
    (HTTP_CONFIG + '  token: "hunter2\\r\\nX-Admin: 1"', "`transport.token` must be one line"),
    (HTTP_CONFIG + "  custom_headers: {'Authorization: hunter2': }", "`transport.custom_headers`"),
    (HTTP_CONFIG + "  auth: {apiKey: hunter2}", "`transport.auth.type` is missing"),
    (HTTP_CONFIG + "  auth: {type: api_key}", "`transport.auth.apiKey` is missing"),
    (HTTP_CONFIG + "  auth: {type: jwt, apiKey: hunter2}", "tokenEndpoint is required"),
    (HTTP_CONFIG + "filters: [{type: regex, regex: '('}]", "`filters.0.regex`"),
    (HTTP_CONFIG + "filters: [{type: exact}]", "requires `match`"),
    (HTTP_CONFIG + "tags: [a]", "`tags` must be a mapping"),
    ("transport: {type: composite, transports: []}", "`transport.transports`"),
    ("transport: {type: kafka, topic: t}", "`config` not passed"),
    ("transport: {type: gcplineage, credentials_path: none.json}", "credentials_path"),
    ("transport: {type: transform, transport: {type: console}, transformer_class: json.JSONDecoder}", "transformer"),
    ("transport: &t {type: composite, transports: [*t]}", "limit of 32 levels"),
    ("transport: " + "{a: " * 2000, "limit of 32 levels"),
    (ALIAS_BOMB, "20000 values"),
    ("#" * 2**18, "limit of 128 KiB"),
]


@pytest.mark.parametrize(
    ("text", "expected_message"), INVALID_CONFIGS, ids=[expected_message for _, expected_message in INVALID_CONFIGS]
)
def test_invalid_config_raises_error_without_quoting_values(text, expected_message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_config("openlineage.yml", text)
    with pytest.raises(LineageError, match=r"^openlineage\.yml") as caught:
        LineageEmitter()
    assert expected_message in str(caught.value)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "value", "expected_message"),
    [
        ("OPENLINEAGE_CONFIG", "no-such.yml", "no-such.yml: the OpenLineage config cannot be read"),
        ("OPENLINEAGE__TRANSPORT", "{'type': 'http'}", "OPENLINEAGE__TRANSPORT: invalid JSON"),
        pytest.param("OPENLINEAGE__TRANSPORT", '{"a":' * 500 + "1" + "}" * 500, "limit of 32 levels", id="deep"),
        ("OPENLINEAGE_URL", "localhost:5000", "OPENLINEAGE_URL: invalid URL"),
    ],
)
def test_invalid_variable_fails_command_without_output(name, value, expected_message):
    result = run_cli("replay", "-", input=json.dumps(make_event(1)), env={name: value})
    assert (result.exit_code, result.stdout) == (2, "")
    assert expected_message in result.stderr
