"""Launch the browser at the path in the CHROMIUM variable, with background network traffic disabled."""

import os
from contextlib import contextmanager

LAUNCH_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def launch_chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=os.environ["CHROMIUM"], args=LAUNCH_FLAGS)
