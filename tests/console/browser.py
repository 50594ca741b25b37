"""Driving the console in headless Chromium."""

import csv
import io
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

# Without these, Chromium keeps calling its maker's servers.
FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]
PATIENCE_MS = 90_000
MARKUP = "<img src=x onerror=alert(1)>"


@contextmanager
def chromium(path):
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    button(page, "Sign in").click()


def choose(page, *captures):
    """Each is a path, or a file's name and its bytes."""
    files = [
        {"name": one[0], "mimeType": "", "buffer": one[1]} if isinstance(one, tuple) else one
        for one in captures
    ]
    page.locator("input[type=file]").set_input_files(files)


def score(page, *captures):
    choose(page, *captures)
    expect(button(page, "Analyse again")).to_be_visible()


def downloaded(page, name):
    """Presses the button, and returns the file's name and bytes."""
    with page.expect_download() as download:
        button(page, name).click()
    return download.value.suggested_filename, download.value.path().read_bytes()


def column(page, name):
    return page.locator(f".flow-row .{name}")


def exported(page):
    name, content = downloaded(page, "Export CSV")
    return name, list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"), newline="")))


def link(page, name):
    return page.get_by_role("link", name=name, exact=True)


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def score_flows(page, *captures):
    score(page, *captures)
    link(page, "All flows").click()
