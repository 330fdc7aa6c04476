"""A key in the path of a backend URL."""

import logging
import shutil
from pathlib import Path

import pytest

from bq_lineage.delivery.state.store import StateStore
from bq_lineage.runtime.options import format_cli_options
from tests.command import run_cli
from tests.delivery.backends import assert_received_once_in_order, dump_state_directory, send_events
from tests.delivery.sample import flush_outbox, make_run_events
from tests.fakes.backend import FakeBackend, FakeProxy
from tests.fakes.http import FakeResponse

KEY = "opensesame"
PATH = f"/ingest/{KEY}/api/v1/lineage"
LEGACY_STATE_FIXTURE = Path(__file__).parents[2] / "fixtures" / "state-url-key"
LEGACY_URL = f"http://127.0.0.1:18472{PATH}"


@pytest.mark.parametrize("status", [302, 400, 401, 404, 503])
@pytest.mark.parametrize("is_from_config", [False, True])
def test_key_in_path_is_sent_but_never_logged_or_stored(tmp_path, caplog, status, is_from_config):
    def echo_path(request):
        return FakeResponse(status, {"message": f"cannot post to {request.path}"}, {"Location": request.path})

    caplog.set_level(logging.DEBUG)
    with FakeBackend(PATH, fault=echo_path) as backend:
        url = f"{backend.url}/ingest/{KEY}"
        options = {"config": {"transport": {"type": "http", "url": url}}} if is_from_config else {"to": url}
        reports = [send_events(make_run_events(1), state=tmp_path, timeout=0.3, **options)]
        reports += [flush_outbox(tmp_path, rejected=True), flush_outbox(tmp_path, to="http://127.0.0.1:1")]
        assert KEY not in f"{reports} {caplog.text} {dump_state_directory(tmp_path)}"
        assert "/ingest/HIDDEN" in reports[1].remedies[0]
        backend.fault = None
        assert flush_outbox(tmp_path, rejected=True, **options).sent == 2
    assert_received_once_in_order(backend, make_run_events(1))


def test_recovery_command_hides_key_in_path():
    options = format_cli_options({"to": [LEGACY_URL, f"./{KEY}"], "endpoints": [], "sql": None, "tags": ()})
    assert options == ["--to", LEGACY_URL.replace(KEY, "HIDDEN"), "--to", f"./{KEY}"]


def test_urls_that_differ_only_in_hidden_segment_have_separate_receipts():
    with FakeBackend(PATH) as backend:
        assert send_events(make_run_events(1), backend.url + PATH).sent == 2
        backend.path = PATH.replace(KEY, "other-tenant")
        assert send_events(make_run_events(1), backend.url + backend.path).sent == 2


@pytest.fixture
def legacy_state(tmp_path):
    """Release 0.1.0 wrote this state for `LEGACY_URL`. Run 0 is accepted, run 1 is rejected and run 2 is pending."""
    return shutil.copytree(LEGACY_STATE_FIXTURE, tmp_path / "state")


@pytest.fixture
def backend(monkeypatch):
    """A backend that receives the requests to `LEGACY_URL` through a proxy, because that port may be in use."""
    with FakeBackend(LEGACY_URL) as backend, FakeProxy(backend, "ann:pass") as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.replace("://", "://ann:pass@"))
        monkeypatch.setenv("no_proxy", "none.test")
        backend.path = PATH
        yield backend


@pytest.mark.parametrize("flush_options", [(), ("--to", LEGACY_URL)])
def test_flush_migrates_released_state(legacy_state, backend, flush_options):
    dry_result = run_cli("flush", "--state", legacy_state, "--dry-run", *flush_options)
    assert "2 waiting" in dry_result.stderr
    result = run_cli("flush", "--rejected", "--state", legacy_state, *flush_options)
    assert (result.exit_code, len(backend.events)) == (0, 4)
    assert KEY not in dry_result.stderr + result.stderr + dump_state_directory(legacy_state)
    assert send_events(make_run_events(3), LEGACY_URL, state=legacy_state).already_sent == 6
    assert_received_once_in_order(backend, make_run_events(2, start=1))


@pytest.mark.parametrize("delete_count", range(4))
def test_interrupted_migration_loses_and_repeats_nothing(legacy_state, backend, monkeypatch, delete_count):
    delete_files = StateStore.delete_files
    remaining_deletes = iter(range(delete_count))

    def delete_or_exit(store, paths):
        if next(remaining_deletes, None) is None:
            raise SystemExit
        delete_files(store, paths)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(StateStore, "delete_files", delete_or_exit)
        send_events([], LEGACY_URL, state=legacy_state)
    send_events(make_run_events(1), LEGACY_URL, state=legacy_state)
    assert KEY not in dump_state_directory(legacy_state)
    flush_outbox(legacy_state, to=LEGACY_URL, rejected=True)
    assert_received_once_in_order(backend, make_run_events(2, start=1))
