"""A real browser, which can reach only loopback."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright


@contextmanager
def chromium_page():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"
        browser = playwright.chromium.launch(executable_path=chromium, args=[only_loopback])
        opened, faults = browser.new_page(), []
        opened.on("pageerror", faults.append)
        opened.on("dialog", faults.append)
        expect.set_options(timeout=60_000)
        yield opened
        browser.close()
    assert not faults
