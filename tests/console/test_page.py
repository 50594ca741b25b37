"""The console in a real browser, on a gateway in this process whose scores a test controls."""

import json
import operator
import re
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from oddflow.service.bus.memory import MemoryBus
from tests.console.browser import (
    MARKUP,
    button,
    choose,
    column,
    exported,
    link,
    region,
    score,
    score_flows,
)
from tests.learning.sidecar import sidecar as learning_sidecar
from tests.packets import CLIENT, RAW, SERVER, connection, ethernet, icmp, ip, pcap, udp
from tests.service.doubles import (
    alerts_in,
    capture_from,
    gateway_on,
    heads_from,
    sample,
    scored_from,
    worker_on,
)
from tests.service.processes import wait_until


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
        button(page, "Roll back").click()  # and meanwhile, in another tab:
        assert service.post("rollback") == 200
        page.get_by_role("dialog").get_by_role("button", name="Roll back").click()
        expect(page.get_by_role("dialog")).to_be_hidden()
        expect(in_use).to_have_text(first)
        assert service.kept()[:2] == [first, second]


def test_figures_of_an_earlier_rate_or_model_are_marked_old(visit, state, tmp_path, write_model):
    given = write_model(tmp_path / "given", "given")
    write_model(tmp_path / "candidate", "candidate")
    some = {"flows": 9, "by_current": 2, "by_candidate": 1}
    with learning_sidecar(state, tmp_path / "given") as service:
        service.keeps_candidate(tmp_path / "candidate", given, some)
        monitor = service.front.gateway.monitor
        monitor.recent.add(replace(scored_from(heads_from([1090])), model=given))
        with visit(service.front.url, "#model") as page:
            expect(page.get_by_text("By the model in use")).to_be_visible()
            service.front.http.put("/thresholds", json={"false_alarm_rate": 0.01})
            expect(page.get_by_text("These figures are old")).to_be_visible()
            link(page, "Live").click()
            expect(column(page, "source")).to_have_count(1)
            old = page.get_by_text("Old: scored by the model before this one")
            expect(old).to_be_hidden()
            service.runs(write_model(tmp_path / "given", "another"))
            expect(old).to_be_visible()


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
        expect(page.get_by_text("Drop a capture or a log here")).to_be_visible()
        score_flows(page, (name, pcap(map(ethernet, packets))))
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
    first, second = capture_from(range(10_000, 13_200)), capture_from([20_099])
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
        expect(button(page, "Analyse again")).to_be_visible()
        link(page, "All flows").click()
        expect(page.get_by_text("3,200 rows")).to_be_visible()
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
        expect(page.get_by_text("Drop a capture or a log here")).to_be_visible()
        model.gate.clear()
        choose(page, ("held.pcap", capture_from(range(10_000, 13_200))))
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
    model.card = replace(model.card, calibrated=False)
    with visit(service().url, "#capture", [400]) as page:
        score_flows(page, ("first.pcap", capture_from([1010, 1090])))
        expect(page.get_by_label("Odd only")).to_be_disabled()
        column(page, "source").first.click()
        expect(page.get_by_label("Details")).to_contain_text("No verdict")
        expect(page.get_by_label("Details")).to_contain_text("trained on this network")
        choose(page, ("notes.txt", MARKUP.encode() * 4))
        expect(page.get_by_role("alert")).to_contain_text("notes.txt")
        choose(page, ("nothing.pcap", b""))
        expect(page.get_by_role("alert")).to_have_text("nothing.pcap is empty.")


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
        link(page, "Capture").click()
        expect(page.get_by_text("These figures are old")).to_be_visible()
        page.go_back()
        button(page, "Back to the settings").click()
        expect(figures.first).to_have_text("0.1%")


def test_an_upload_outlasts_an_outage_which_the_page_reports(visit, tmp_path):
    bus = MemoryBus()
    with gateway_on(bus, tmp_path) as front, visit(front.url, "#capture", [503]) as page:
        expect(page.locator("#outage")).to_contain_text("No scoring worker is ready")
        choose(page, ("late.pcap", capture_from([1010, 1090])))
        expect(page.get_by_text("Trying again: ")).to_be_visible()
        with worker_on(bus):
            link(page, "All flows").click()
            expect(page.get_by_text("2 rows")).to_be_visible()
            expect(page.locator("#outage")).to_be_hidden()


def test_all_that_can_be_read_is_shown_and_each_flow_names_its_file(visit, service):
    def part(ports, at):
        return pcap([(at, ip(CLIENT, SERVER, udp(port, 9))) for port in ports], RAW)

    # Flow 1001 is scored only when the next file has begun, and it goes on there.
    files = [
        ("1.pcap", part([1000, 1001], 0)),
        ("2.txt", b"Notes on these captures, which are long enough to tell."),
        ("3.pcap", part([1001, 1002], 1) + b"\xff" * 40),
        ("4.pcap", part([1003], 9)),
    ]
    with visit(service().url, "#capture") as page:
        score_flows(page, *files)
        for name in ("2.txt", "3.pcap"):
            expect(page.locator(".note", has_text=name)).to_be_visible()
        rows = exported(page)[1]
        in_files = {int(row["src_port"]): row["file"] for row in rows}
        assert in_files == {1000: "1.pcap", 1001: "1.pcap", 1002: "3.pcap", 1003: "4.pcap"}
        assert all(re.fullmatch(r"'\d+", row["flow_id"]) for row in rows)
        column(page, "source").filter(has_text=":1003").click()
        expect(page.locator(".copyable")).to_contain_text("udp.srcport == 1003")


def test_the_files_of_two_directions_are_merged(visit, service):
    packets = [
        (200 * number + step / 100, packet)
        for number in range(3)
        for step, packet in enumerate(connection(40_000, seq=9000 * number + 1))
    ]
    ways = [[one for one in packets if (one[1][15] == 5) == out] for out in (True, False)]
    with visit(service().url, "#capture") as page:
        score_flows(page, ("in.pcap", pcap(ways[1], RAW)), ("out.pcap", pcap(ways[0], RAW)))
        expect(column(page, "source")).to_have_text([f"{CLIENT}:40000"] * 3)
        column(page, "source").first.click()
        expect(page.locator(".copyable")).to_contain_text("frame.time_epoch <")


def test_a_log_gives_incidents_and_hosts_and_then_its_flows(visit, service):
    def flow(port):
        ends = {"src_ip": CLIENT, "src_port": 40_000, "dest_ip": SERVER, "dest_port": port}
        time = f"2027-01-02T07:00:00.{port:06}+0000"
        counts = {"pkts_toserver": 1, "pkts_toclient": 0, "bytes_toserver": 74, "bytes_toclient": 0}
        about = {"timestamp": time, "event_type": "flow", "flow_id": port, "proto": "TCP"}
        return json.dumps(
            about | ends | {"vlan": [42], "flow": counts | {"start": time, "end": time}}
        )

    with visit(service().url, "#capture") as page:
        score(page, ("eve.json", "\n".join(map(flow, range(3000, 3500))).encode()))
        expect(region(page, "Hosts").get_by_role("row").nth(1)).to_contain_text(CLIENT)
        page.locator(".incident").first.click()
        expect(region(page, "What happened")).to_contain_text("500")
        page.get_by_role("heading", level=1).get_by_role("link", name=CLIENT).click()
        expect(page.get_by_text("500 rows")).to_be_visible()
        expect(column(page, "vlan").first).to_have_text("42")
        page.go_back()
        expect(region(page, "What to check next")).to_be_visible()
        page.on("dialog", lambda dialog: dialog.dismiss())
        with page.expect_event("dialog"):
            page.evaluate("location.reload()")


def test_a_flow_that_no_model_can_judge_says_so(visit, service):
    front = service()
    [flow] = front.http.post("/score", content=capture_from([1010])).json()["flows"]
    with visit(front.url, "#capture") as page:
        page.evaluate(
            """async (flow) => {
              const { tapScope } = await import("./static/links.js");
              (await import("./static/flow.js")).openFlow(tapScope, flow);
            }""",
            flow | {"window": 1, "score": None, "anomalous": None},
        )
        expect(page.get_by_label("Details")).to_contain_text("Not judged")


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_badges_have_enough_contrast(visit, service, theme):
    def luminance(colour):
        linear = (v / 12.92 if v <= 0.04045 else ((v + 0.055) / 1.055) ** 2.4 for v in colour)
        return sum(map(operator.mul, (0.2126, 0.7152, 0.0722), linear)) + 0.05

    with visit(service().url, "#capture") as page:
        page.emulate_media(color_scheme=theme)
        pairs = page.evaluate(
            """async () => {
              const { badge } = await import("./static/widgets.js");
              const options = { willReadFrequently: true };
              const canvas = new OffscreenCanvas(1, 1).getContext("2d", options);
              const painted = (...colours) => {
                for (canvas.fillStyle of colours) canvas.fillRect(0, 0, 1, 1);
                return [...canvas.getImageData(0, 0, 1, 1).data.slice(0, 3)].map((v) => v / 255);
              };
              const behind = getComputedStyle(document.body).backgroundColor;
              return ["bad", "warn", "good", "info", "plain"].map((tone) => {
                const style = getComputedStyle(document.body.appendChild(badge("High", tone)));
                return [painted(style.color), painted(behind, style.backgroundColor)];
              });
            }"""
        )
    for pair in pairs:
        darker, lighter = sorted(map(luminance, pair))
        assert lighter / darker >= 4.5
