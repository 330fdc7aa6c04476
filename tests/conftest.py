"""Isolate every test from the network and from the user's credentials, settings and state."""

import ipaddress
import os
import sys

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

_ENVIRONMENT_PREFIXES = ("BQ_LINEAGE_", "OPENLINEAGE_", "CLOUD_RUN_", "GOOGLE_", "GCLOUD_", "CLOUDSDK_")


def _block_external_hosts(event, args):
    if event == "socket.getaddrinfo" and args[0] not in (None, "", "localhost"):
        host = args[0]
    elif event == "socket.connect" and isinstance(args[1], tuple) and args[1][0] != "localhost":
        host = args[1][0]
    else:
        return
    try:
        if ipaddress.ip_address(host).is_loopback:
            return
    except ValueError:
        pass
    raise AssertionError(f"a test tried to connect to the non-loopback host {host}")


sys.addaudithook(_block_external_hosts)


@pytest.fixture(autouse=True)
def _isolated_environment(monkeypatch, tmp_path_factory):
    for name in list(os.environ):
        if name.startswith(_ENVIRONMENT_PREFIXES) and name != "OPENLINEAGE_SPEC_DIR":
            monkeypatch.delenv(name)
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("XDG_STATE_HOME", str(home / "state"))
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    # Some releases of google-api-core emit this warning after a fixed date, and tests expect empty stderr.
    monkeypatch.setenv("PYTHONWARNINGS", "ignore:You are using a Python version")
    # A missing credentials file makes google-auth fail before it searches any other source.
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(home / "no-credentials.json"))
