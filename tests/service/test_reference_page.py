"""/docs in a real browser, behind a proxy that adds a path."""

from playwright.sync_api import expect

from tests.console.browser import PATIENCE_MS, button, chromium, sign_in
from tests.console.proxy import proxy_for
from tests.service.doubles import capture_from


def test_the_reference_explains_chunks_and_scores_a_capture_within_the_policy(service, program):
    front, faults, requests = service(token="t0ken"), [], []
    policies = {front.http.get(path).headers["Content-Security-Policy"] for path in ("/", "/docs")}
    assert len(policies) == 1
    with proxy_for(front.url) as url, chromium(program("chromium")) as browser:
        page = browser.new_page()
        page.set_default_timeout(PATIENCE_MS)
        page.on("console", lambda line: line.type == "error" and faults.append(line.text))
        page.on("pageerror", faults.append)
        page.on("request", lambda request: requests.append(request.url))
        page.goto(f"{url}/docs")
        sign_in(page, "wrong")
        expect(page.get_by_role("alert")).to_contain_text("not this gateway's token")
        sign_in(page, "t0ken")
        expect(page.locator(".info")).to_contain_text("send the same chunk again")

        page.locator(".opblock-post [data-path='/score']").click()
        button(page, "Try it out").click()
        capture = {"name": "two.pcap", "mimeType": "", "buffer": capture_from([4321, 4322])}
        page.locator("input[type=file]").set_input_files(capture)
        button(page, "Execute").click()
        expect(page.locator(".live-responses-table")).to_contain_text('"src_port": 4322')
    assert [fault for fault in faults if "status of 401" not in str(fault)] == []
    assert all(request.startswith(f"{url}/") for request in requests)
