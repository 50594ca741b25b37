import re
from contextlib import contextmanager

import pytest

from tests.console.browser import PATIENCE_MS, chromium
from tests.learning.conftest import quick, state, trainer, write_model
from tests.service.conftest import model, service, shared_redis

__all__ = ["model", "quick", "service", "shared_redis", "state", "trainer", "write_model"]


@pytest.fixture(scope="module")
def browser(program):
    with chromium(program("chromium")) as running:
        yield running


@pytest.fixture
def visit(browser):
    """Any error in the browser's log, or request to elsewhere, fails the test."""

    @contextmanager
    def page_at(url, path, statuses=()):
        """Chromium logs each reply that is an error, so a test names those that it expects."""
        url, faults = str(url).rstrip("/"), []
        expected = re.compile(f"status of ({'|'.join(map(str, statuses))}) ")

        def check_log(message):
            if message.type in ("error", "warning") and not expected.search(message.text):
                faults.append(message.text)

        def check_request(request):
            if not request.url.startswith(f"{url}/") or "t0ken" in request.url.partition("#")[0]:
                faults.append(request.url)

        with browser.new_context(viewport={"width": 1280, "height": 900}) as context:
            context.set_default_timeout(PATIENCE_MS)
            context.on("console", check_log)
            context.on("request", check_request)
            context.on("weberror", lambda error: faults.append(error.error.stack))
            page = context.new_page()
            page.goto(f"{url}/{path}")
            try:
                yield page
            finally:
                assert not faults

    return page_at
