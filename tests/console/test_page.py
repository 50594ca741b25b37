"""The console in a real browser. Any error in its log, or request to elsewhere, fails a test.

One real `oddflow serve` has a token, a trained model and a tap. What needs known scores, or a
worker that can be held, uses a gateway in this process.
"""

import csv
import gzip
import io
import re
import subprocess
from contextlib import contextmanager

import httpx
import pytest
from playwright.sync_api import expect

from oddflow.service.bus.memory import MemoryBus
from tests.conftest import ROOT
from tests.console.browser import PATIENCE_MS, button, choose, chromium, downloaded, score, sign_in
from tests.learning.sidecar import sidecar as learning_sidecar
from tests.packets import ethernet, icmp, ip, pcap, udp
from tests.service.doubles import (
    Card,
    alerts_in,
    capture_from,
    gateway_on,
    heads_from,
    sample,
    scored_from,
    worker_on,
)
from tests.service.processes import START_SECONDS, Role, wait_until

SUSPECT = ROOT / "samples" / "suspect.pcap.gz"
INTRUDER = "192.0.2.66"
TUNNEL = f"/alerts?ip={INTRUDER}&port=53"
TOKEN = "t0ken &?#"
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser(program):
    with chromium(program("chromium")) as running:
        yield running


@pytest.fixture(scope="module")
def sidecar(trained_model, tmp_path_factory):
    """A client of a server whose tap has seen the suspect sample."""
    options = ["--model", trained_model, "--port", 0, "--state", tmp_path_factory.mktemp("state")]
    with Role("serve", *options, "-", stdin=subprocess.PIPE, ODDFLOW_TOKEN=TOKEN) as server:
        headers = {"Authorization": f"Bearer {TOKEN}"}
        with httpx.Client(base_url=server.url, headers=headers, timeout=60) as http:
            wait_until(lambda: http.get("/readyz").is_success, START_SECONDS)
            server.process.stdin.write(gzip.decompress(SUSPECT.read_bytes()))
            server.process.stdin.flush()
            wait_until(lambda: http.get(TUNNEL).json()["total"], 120)
            yield http


@pytest.fixture
def visit(browser):
    @contextmanager
    def page_at(url, path, statuses=()):
        """Chromium logs each reply that is an error, so a test names those that it expects."""
        url, faults = str(url).rstrip("/"), []
        expected = re.compile(f"status of ({'|'.join(map(str, statuses))}) ")

        def check_log(message):
            if message.type in ("error", "warning") and not expected.search(message.text):
                faults.append(message.text)

        def check_request(request):
            if not request.url.startswith(f"{url}/") or "t0ken" in request.url:
                faults.append(request.url)

        with browser.new_context(viewport={"width": 1600, "height": 900}) as context:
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


def column(page, name):
    return page.locator(f".flow-row .{name}")


def exported(page):
    name, content = downloaded(page, "Export CSV")
    return name, list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"), newline="")))


def test_a_capture_is_ranked_and_explained_behind_a_token(visit, sidecar):
    flows = sidecar.post("/score", content=SUSPECT.read_bytes()).json()["flows"]
    with visit(sidecar.base_url, "#capture", [401]) as page:
        sign_in(page, "wrong")
        expect(page.get_by_role("alert")).to_contain_text("not this gateway's token")
        sign_in(page, TOKEN)
        expect(page.get_by_role("dialog")).to_be_hidden()
        score(page, SUSPECT)
        expect(column(page, "source").first).to_contain_text(INTRUDER)
        name, rows = exported(page)
        scores = [(bool(row["anomalous"]), float(row["score"])) for row in rows]
        assert name == "suspect-flows.csv" and scores == sorted(scores, reverse=True)
        assert {int(row["flow_id"]) for row in rows} == {flow["flow_id"] for flow in flows}

        page.locator(".flow-row", has_text="DNS name").first.click()
        panel = page.get_by_label("Details")
        expect(panel.locator(".reasons")).to_contain_text("DNS name")
        expect(panel.locator(".verdict")).to_contain_text("gives no odds")
        panel.locator('.digits [data-heat="4"]').first.hover()
        expect(panel.locator(".readout")).to_contain_text(re.compile(r"Byte \d+: name"))
        page.evaluate("delete Navigator.prototype.clipboard")  # as on plain http
        button(page, "Copy the Wireshark filter").click()
        search = page.get_by_label("Search flows")
        search.press("ControlOrMeta+v")
        expect(search).to_have_value(re.compile(rf"^\(ip.src == {INTRUDER} && udp.srcport"))
        page.keyboard.press("Escape")
        expect(panel).to_be_hidden()

        page.get_by_role("link", name="API").click()
        page.locator("summary", has_text="/explain/recent").click()
        expect(page.locator("details[open]")).to_contain_text("flow_id")
        button(page, "Sign out").click()
        expect(page.get_by_label("Token")).to_be_visible()


def test_an_incident_is_found_opened_marked_and_suppressed(visit, sidecar):
    with visit(sidecar.base_url, "", [401, 409]) as page:
        sign_in(page, TOKEN)
        expect(
            page.get_by_role("img", name="Anomaly rate").locator("[data-some]")
        ).not_to_have_count(0)
        expect(page.get_by_role("region", name="Taps")).to_contain_text("Up")
        column(page, "source").first.click()
        panel = page.get_by_label("Details")
        expect(panel.locator(".chip").first).to_be_visible()

        page.keyboard.press("2")
        page.get_by_label("Search incidents").fill(MARKUP)
        expect(page.get_by_text("No incident matches")).to_be_visible()
        page.get_by_label("Search incidents").fill("")
        page.get_by_label("Address or subnet").fill(f"{INTRUDER}/32")
        page.get_by_label("Destination port").fill("53")
        expect(page.locator(".incident")).to_have_count(1)
        [incident] = sidecar.get(TUNNEL).json()["alerts"]
        page.locator(".incident").click()
        panel.locator(".example").first.click()
        expect(panel.locator('.digits [data-heat="4"]').first).to_be_visible()
        button(page, "Back to the incident").click()
        path = f"/alerts/{incident['id']}"
        assert downloaded(page, "Download pcap")[1] == sidecar.get(f"{path}/pcap").content
        for label, verdict in [("Confirm", "confirmed"), ("Mark normal", "normal")]:
            button(page, label).click()
            expect(button(page, label)).to_have_attribute("aria-pressed", "true")
            assert sidecar.get(path).json()["verdict"] == verdict

        button(page, "Suppress…").click()
        page.get_by_label("Comment").fill(MARKUP)
        button(page, "Suppress").click()
        expect(page.get_by_role("dialog")).to_be_hidden()
        [rule] = sidecar.get("/suppressions").json()["suppressions"]
        assert (rule["src_ip"].split("/")[0], rule["dest_port"]) == (INTRUDER, 53)
        assert rule["expires"]
        page.get_by_role("link", name="Tuning").click()
        expect(page.get_by_role("cell", name=MARKUP)).to_be_visible()
        button(page, "Delete").click()
        expect(page.get_by_text("No suppressions")).to_be_visible()
        assert not sidecar.get("/suppressions").json()["suppressions"]

        page.get_by_role("link", name="Model", exact=True).click()
        in_use = page.get_by_role("region", name="Model in use")
        expect(in_use).to_contain_text(sidecar.get("/model").json()["id"])
        button(page, "Train a candidate").click()
        page.get_by_role("dialog").get_by_role("button", name="Train a candidate").click()
        expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("flows")  # too few
        button(page, "Cancel").click()

        page.set_viewport_size({"width": 360, "height": 640})
        for tab in page.get_by_role("navigation").get_by_role("link").all():
            tab.click()
            expect(tab).to_have_attribute("aria-current", "page")
            expect(page.locator("main .loading")).to_have_count(0)
            assert page.evaluate("document.querySelector('main').scrollWidth") <= 360
            for table in page.locator("main table").all():
                assert table.evaluate("table => table.offsetWidth") <= 360


def test_a_model_is_learned_retrained_activated_and_rolled_back(visit, state, trainer):
    def confirm(label):
        button(page, label).click()
        page.get_by_role("dialog").get_by_role("button", name=label).click()
        expect(page.get_by_role("dialog")).to_be_hidden()

    with (
        learning_sidecar(state, learn_flows=400) as service,
        visit(service.front.url, "#model") as page,
    ):
        in_use = page.get_by_role("region", name="Model in use").locator("dd").first
        service.sees(200)
        expect(page.get_by_role("progressbar")).to_have_attribute("value", "0.5")
        trainer.fails("out of memory")
        service.sees(200, hour=1)
        expect(page.get_by_role("alert")).to_contain_text("Out of memory")
        expect(in_use).to_have_text(first := trainer.gives("first"))
        confirm("Train a candidate")
        second = trainer.gives("second")
        confirm("Activate")
        expect(in_use).to_have_text(second)
        confirm("Roll back")
        expect(in_use).to_have_text(first)


def test_flows_are_sorted_filtered_and_exported_as_text(visit, service):
    packets = [
        ip("10.0.0.9", "192.0.2.1", udp(1050, 53, MARKUP.encode())),
        ip("10.0.0.10", "192.0.2.1", udp(1020, 8080)),
        ip("2001:db8::a", "2001:db8:1::1", udp(1090, 53)),
        ip("9.0.0.1", "10.0.1.1", icmp(8)),
    ]
    sources = ["10.0.0.9:1050", "10.0.0.10:1020", "[2001:db8::a]:1090", "9.0.0.1"]
    name = f'=1+1;@A1,"{MARKUP}"\n-é.pcap'
    with visit(service().url, "") as page:
        expect(page.get_by_text("Drop a capture here")).to_be_visible()
        score(page, (name, pcap(map(ethernet, packets))))
        expect(page.get_by_role("heading", level=1)).to_contain_text(MARKUP)

        def shows(*rows):
            expect(column(page, "source")).to_have_text([sources[row] for row in rows])

        shows(2, 0, 1, 3)
        button(page, "Source").click()
        shows(3, 0, 1, 2)
        for label, text, rows in [
            ("Address or subnet", "10.0.0.77/24", [0, 1]),
            ("Address or subnet", " 10.0.1.1, 2001:DB8:0:0::/63 ", [3, 2]),
            ("Address or subnet", "::/0", [2]),
            ("Port", "53", [0, 2]),
            ("Port", "1000 - 1020, 9", [1]),
            ("Search flows", "udp 192.0", [0, 1]),
            ("Search flows", MARKUP, []),
        ]:
            page.get_by_label(label, exact=True).fill(text)
            shows(*rows)
            page.get_by_label(label, exact=True).fill("")
        page.get_by_label("Address or subnet").fill("10.0.0.0/33")
        expect(page.get_by_role("alert")).to_contain_text('"10.0.0.0/33" is not an address')
        page.get_by_label("Protocol").select_option("UDP")
        page.get_by_label("Odd only").check()
        shows(0, 2)

        rows = exported(page)[1]
        assert [(row["src_ip"], row["score"], row["reasons"]) for row in rows] == [
            ("10.0.0.9", "5", "port 1050"),
            ("2001:db8::a", "9", "port 1090"),
        ]
        assert rows[0]["file"] == f"'=1+1;'@A1,\"{MARKUP}\"\n'-é.pcap"
        page.get_by_role("grid").press("ArrowDown")
        expect(page.locator(".letters").nth(2)).to_have_text(MARKUP[4:20])
        assert page.locator("main img, aside img").count() == 0


def test_dropped_files_are_one_capture_and_only_rows_in_view_are_made(visit, service):
    first, second = capture_from(range(10_000, 16_000), 200), capture_from([20_099])
    with visit(service().url, "#tuning") as page:
        page.evaluate(
            """(files) => {
              const dataTransfer = new DataTransfer();
              for (const [name, hex] of files) {
                const bytes = Uint8Array.from(hex.match(/../g), (pair) => parseInt(pair, 16));
                dataTransfer.items.add(new File([bytes], name));
              }
              dispatchEvent(new DragEvent("drop", { dataTransfer }));
            }""",
            [["part10", second.hex()], ["part9", first[:-3].hex()]],
        )
        expect(button(page, "Score again")).to_be_visible()
        expect(page.get_by_text("6,000 rows")).to_be_visible()
        expect(page.get_by_text("part9 is cut off")).to_be_visible()
        assert page.locator(".flow-row").count() < 50
        button(page, "Source").click()
        for key, port in [("End", 20_099), ("Home", 10_000), ("j", 10_001)]:
            page.get_by_role("grid").press(key)
            expect(page.get_by_role("row", selected=True)).to_be_in_viewport()
            expect(page.locator(".copyable")).to_contain_text(f"udp.srcport == {port}")


def test_the_last_of_a_million_rows_can_be_reached(visit, service):
    front = service()
    [flow] = front.http.post("/score", content=capture_from([1010])).json()["flows"]
    with visit(front.url, "#capture") as page:
        page.evaluate(
            """async (flow) => {
              const { flowTable } = await import("./static/table.js");
              const table = flowTable({ id: "many", label: "Many", onOpen() {} });
              document.querySelector(".dropzone").replaceWith(table.element);
              table.show(Array(1_000_000).fill(flow));
              table.element.scrollTop = table.element.scrollHeight;
            }""",
            flow,
        )
        expect(page.locator('[aria-rowindex="1000001"]')).to_be_in_viewport(ratio=0.9)


@pytest.mark.parametrize("leaves", [False, True], ids=["cancel", "close"])
def test_an_upload_that_is_given_up_raises_no_alerts(visit, service, model, tmp_path, leaves):
    front = service()
    with visit(front.url, "#capture") as page:
        expect(page.get_by_text("Drop a capture here")).to_be_visible()
        model.gate.clear()
        choose(page, ("held.pcap", capture_from(range(10_000, 16_000), 200)))
        wait_until(lambda: model.calls, 60)
        assert sample(front.metrics, "streams_open") == 1
        if leaves:
            page.close(run_before_unload=True)
        else:
            expect(page.get_by_role("progressbar")).to_be_visible()
            button(page, "Cancel").click()
            expect(page.get_by_text("Cancelled.")).to_be_visible()
        wait_until(lambda: not sample(front.metrics, "streams_open"), 60)
        model.gate.set()
    front.gateway.streams.flush(everything=True)
    assert not sample(front.metrics, "streams_flushed_total") and not alerts_in(tmp_path)


def test_the_starter_ranks_without_verdicts_and_a_bad_file_is_named(visit, service, model):
    model.card = Card(calibrated=False)
    with visit(service().url, "#capture", [400]) as page:
        score(page, ("first.pcap", capture_from([1010, 1090])))
        expect(page.get_by_label("Odd only")).to_be_disabled()
        column(page, "source").first.click()
        expect(page.get_by_label("Details")).to_contain_text("No verdict")
        expect(page.get_by_label("Details")).to_contain_text("trained on this network")
        choose(page, ("notes.txt", MARKUP.encode() * 4))
        expect(page.get_by_role("alert")).to_contain_text("notes.txt: ")
        expect(page.get_by_text("No flows")).to_be_visible()


def test_moving_the_rate_shows_what_it_would_flag_before_it_is_applied(visit, service):
    front = service()
    front.gateway.monitor.recent.add(scored_from(heads_from(range(1000, 1100))))
    with visit(front.url, "#capture") as page:
        score(page, ("three.pcap", capture_from([1010, 1035, 1090])))
        page.get_by_role("link", name="Tuning").click()
        figures = page.locator(".stat strong")
        expect(figures).to_have_text(["0.1%", "69 flows", "2 flows"])
        expect(button(page, "Apply")).to_be_disabled()
        for _ in range(5):
            page.get_by_role("slider").press("ArrowLeft")
        expect(figures).to_have_text(["0.01%", "59 flows", "1 flow"])
        assert front.http.get("/thresholds").json()["false_alarm_rate"] == 0.001
        button(page, "Apply").click()
        expect(page.get_by_text("In use: 0.01%")).to_be_visible()
        assert front.http.get("/thresholds").json()["false_alarm_rate"] == 0.0001
        button(page, "Back to the settings").click()
        expect(figures.first).to_have_text("0.1%")


def test_an_upload_outlasts_an_outage_which_the_page_reports(visit, tmp_path):
    bus = MemoryBus()
    with gateway_on(bus, tmp_path) as front, visit(front.url, "#capture", [503]) as page:
        expect(page.locator("#outage")).to_contain_text("No scoring worker is ready")
        choose(page, ("late.pcap", capture_from([1010, 1090])))
        expect(page.get_by_text("Trying again: ")).to_be_visible()
        with worker_on(bus):
            expect(page.get_by_text("2 rows")).to_be_visible()
            expect(page.locator("#outage")).to_be_hidden()
