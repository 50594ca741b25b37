"""The console in a real browser, behind a token and a proxy that adds a path.

The gateway has Redis, two workers with a trained model, and a tap that saw an intrusion and has
been silent since.
"""

import re
import subprocess
import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from oddflow.incidents.signatures import SIGNATURES
from oddflow.service.bus.redis import RedisBus
from oddflow.service.monitor.options import AlertOptions
from tests.console.browser import (
    MARKUP,
    button,
    column,
    downloaded,
    exported,
    link,
    region,
    score,
    sign_in,
)
from tests.console.intrusion import CALLS, HOME_NET, INTRUDER, LAPTOP, SITE, SUSPECT, intrusion
from tests.console.proxy import proxy_for
from tests.learning.sidecar import real_worker
from tests.service.doubles import gateway_on
from tests.service.processes import START_SECONDS, Role, wait_until

TOKEN = "t0ken &?#"
LAPTOP_NAME, HOSTILE_NAME = "reception-laptop", b'=1+1,"<img>".example'
WORKSTATION, WEB_SERVER = "192.0.2.101", "192.0.2.10"


@pytest.fixture(scope="module")
def site(trained_model, shared_redis, tmp_path_factory):
    shared_redis.client().flushall()
    url, state, gate = shared_redis.url, tmp_path_factory.mktemp("state"), threading.Event()
    gate.set()
    with ExitStack() as stack:
        tap = stack.enter_context(
            Role("capture", "-", "--live", "--redis", url, stdin=subprocess.PIPE)
        )
        alerting = AlertOptions(HOME_NET)
        front = stack.enter_context(gateway_on(RedisBus(url), state, TOKEN, alerting))
        for _ in range(2):
            stack.enter_context(real_worker(RedisBus(url), trained_model))
        front.http.headers["Authorization"] = f"Bearer {TOKEN}"

        def get(path, **query):
            return front.http.get(path, params=query).raise_for_status().json()

        wait_until(lambda: front.http.get("/learning").json().get("current"), START_SECONDS, 0.2)
        tap.process.stdin.write(intrusion(LAPTOP_NAME, HOSTILE_NAME))
        tap.process.stdin.flush()
        wait_until(lambda: get("/flows", name=SITE)["total"] == CALLS, START_SECONDS, 0.5)
        wait_until(lambda: get("/alerts", detector="beacon", ip=LAPTOP)["total"], 60, 0.5)
        proxy = stack.enter_context(proxy_for(front.url, gate))
        yield SimpleNamespace(url=proxy, http=front.http, get=get, gate=gate)


@pytest.fixture
def page(visit, site):
    """As the link that oddflow prints opens it."""
    with visit(site.url, f"#token={quote(TOKEN, safe='')}", [404, 409, 422]) as page:
        expect(region(page, "Taps")).to_contain_text("standard input")
        assert "t0ken" not in page.url
        yield page


@contextmanager
def frozen(site):
    site.gate.clear()
    try:
        yield
    finally:
        site.gate.set()


def test_hosts_are_ranked_and_described(site):
    hosts = site.get("/hosts")["hosts"]
    assert {host["ip"] for host in hosts[:2]} == {INTRUDER, LAPTOP}
    assert [host["risk"] for host in hosts] == sorted((h["risk"] for h in hosts), reverse=True)
    for text, ip in [(WEB_SERVER, WEB_SERVER), ("RECEPTION", LAPTOP), ("192.0.2.64/29", INTRUDER)]:
        assert [host["ip"] for host in site.get("/hosts", q=text)["hosts"]] == [ip]

    laptop = site.get(f"/hosts/{LAPTOP}")
    assert laptop["names"] == [LAPTOP_NAME] and not laptop["profile"]["known"]
    assert (laptop["new"][0]["name"], laptop["new"][0]["flows"]) == ("cdn-updates.example", CALLS)
    assert sum(step["flows"] for step in laptop["traffic"]) == laptop["flows"]
    assert laptop["risk"] == laptop["incidents"][0]["severity_score"]
    usual = site.get(f"/hosts/{WORKSTATION}")
    assert usual["profile"]["usual"] and usual["peers"] and not usual["new"]
    assert "www.example" in site.get(f"/hosts/{WEB_SERVER}")["names"]
    assert site.get("/hosts/2001:DB8:0::101")["ip"] == "2001:db8::101"
    stranger = site.get("/hosts/198.51.100.200")
    assert (stranger["flows"], stranger["peers"], stranger["incidents"]) == (0, [], [])
    for path in ("/hosts/laptop", "/hosts?ip=1", f"/hosts/{LAPTOP}?hours=0"):
        assert site.http.get(path).status_code == 422


def test_an_analyst_goes_from_an_alert_to_its_host_and_its_flows(visit, site):
    [incident] = site.get("/alerts", detector="beacon", ip=LAPTOP)["alerts"]
    with visit(site.url, f"#/incidents/{incident['id']}", [401]) as page:
        sign_in(page, "wrong")
        expect(page.get_by_role("dialog")).to_contain_text("not this gateway's token")
        sign_in(page, TOKEN)
        rhythm = page.get_by_role("img", name="Pause before each connection")
        expect(rhythm.locator("[data-some]")).to_have_count(CALLS - 1)
        expect(region(page, "What happened")).to_contain_text("No host here had used")
        expect(region(page, "What to check next")).to_contain_text(incident["next_steps"][0])
        unlinked = page.locator("main").evaluate(
            """(main) => {
              const copy = main.cloneNode(true);
              for (const link of copy.querySelectorAll("a")) link.remove();
              return copy.textContent;
            }"""
        )
        assert not re.findall(r"\d+\.\d+\.\d+\.\d+|\.example|reception", unlinked)

        link(page, LAPTOP_NAME).first.click()
        expect(page.get_by_role("heading", level=1)).to_have_text(f"{LAPTOP_NAME} ({LAPTOP})")
        expect(region(page, "Traffic").get_by_role("img")).to_have_count(3)
        link(region(page, "What is new"), "cdn-updates.example").click()
        expect(page.get_by_text(f"1 to {CALLS} of {CALLS}")).to_be_visible()
        page.reload()
        expect(page.get_by_label("Domain")).to_have_value("cdn-updates.example")
        expect(column(page, "time").first).to_be_visible()
        rows = exported(page)[1]
        assert len(rows) == CALLS and all(row["name"] == SITE and row["score"] for row in rows)

        button(page, "Sign out").click()
        expect(page.get_by_label("Token")).to_be_visible()


def test_a_name_from_the_wire_stays_text(page, site):
    [flow] = site.get("/flows", ip=LAPTOP, port=53)["flows"]
    link(page, "Flows").click()
    page.get_by_label("Domain").fill(flow["name"])
    expect(column(page, "name")).to_have_text([flow["name"]])
    [row] = exported(page)[1]
    assert row["name"].lstrip("'") == flow["name"] and not row["name"].startswith("=")
    column(page, "name").click()
    link(page.get_by_label("Details"), flow["name"]).click()
    expect(page.get_by_label("Domain")).to_have_value(flow["name"])
    assert page.locator("main img, aside img").count() == 0


def test_an_incident_is_found_opened_marked_and_suppressed(page, site):
    [incident] = site.get("/alerts", ip=INTRUDER, port=4444)["alerts"]
    path, rows = f"/alerts/{incident['id']}", page.locator(".incident")
    column(page, "source").first.click()
    panel = page.get_by_label("Details")
    expect(panel.locator(".chip").first).to_be_visible()

    page.keyboard.press("2")
    options = page.get_by_label("Detector").locator("option")
    assert set(options.evaluate_all("all => all.map((one) => one.value)")) == {"", *SIGNATURES}
    for label, text, found in [
        ("Search incidents", MARKUP, False),
        ("Search incidents", str(incident["id"]), True),
        ("Search incidents", "192.0.2.6", False),
        ("Destination port", "3389", True),
        ("Until", "2001-01-01", False),
    ]:
        page.get_by_label(label).fill(text)
        expect(page.get_by_text("No incident matches")).to_have_count(int(not found))
        expect(rows).to_have_text([re.compile(INTRUDER)] * found)
        page.get_by_label(label).fill("")
    page.get_by_label("Destination port").fill("ssh")
    expect(page.get_by_role("alert")).to_have_text("That is not a port.")
    page.get_by_label("Destination port").fill("4444")
    rows.click()
    button(page, "Details").first.click()
    expect(panel.locator(".digits [data-heat]").first).to_be_visible()
    page.keyboard.press("Escape")
    assert downloaded(page, "Download pcap")[1] == site.http.get(f"{path}/pcap").content
    for label, verdict in [("Mark normal", "normal"), ("Confirm", "confirmed")]:
        button(page, label).click()
        expect(button(page, label)).to_have_attribute("aria-pressed", "true")
        assert site.get(path)["verdict"] == verdict

    dialog = page.get_by_role("dialog")
    for attempt in ("first", "again"):
        button(page, "Suppress…").click()
        expect(dialog).to_contain_text("It would cover 0 other incidents")
        if attempt == "first":
            expect(dialog).to_contain_text("only a part of this incident")
            button(page, "Widen it").click()
            expect(dialog).to_contain_text("all of this incident")
        else:
            for label in ("Destination address", "Destination port", "Protocol"):
                dialog.get_by_label(label).fill("")
            expect(dialog).to_contain_text("This rule exists already")
        dialog.get_by_label("Comment").fill(MARKUP)
        button(page, "Suppress").click()
        expect(dialog).to_be_hidden()
    page.go_back()
    expect(page.get_by_label("Destination port")).to_have_value("4444")
    expect(rows).to_contain_text("Suppressed")
    [rule] = site.get("/suppressions")["suppressions"]
    assert rule["src_ip"].startswith(INTRUDER) and rule["expires"]
    link(page, "Tuning").click()
    expect(page.get_by_role("cell", name=MARKUP)).to_be_visible()
    button(page, "Delete").click()
    expect(page.get_by_text("No suppressions")).to_be_visible()
    page.goto(f"{site.url}/#/incidents/7")
    expect(page.get_by_role("alert")).to_have_text("There is no incident with this ID.")


def test_a_button_takes_a_click_or_says_that_it_cannot_while_the_gateway_is_slow(page, site):
    [incident] = site.get("/alerts", ip=INTRUDER, port=4444)["alerts"]
    page.goto(f"{site.url}/#/incidents/{incident['id']}")
    download = button(page, "Download pcap")
    expect(download).to_be_enabled()
    with frozen(site):
        for _ in range(2):
            button(page, "Suppress…").click()
            button(page, "Cancel").click()
        download.click()
        expect(download).to_be_disabled()
    expect(download).to_be_enabled()


def test_a_dropped_capture_has_incidents_first_and_explained_flows_behind_them(page, site):
    flows = site.http.post("/score", content=SUSPECT.read_bytes()).json()["flows"]
    link(page, "Capture").click()
    score(page, SUSPECT)
    expect(page.locator(".incident").first).to_contain_text(INTRUDER)
    link(page, "All flows").click()
    expect(column(page, "source").first).to_contain_text(INTRUDER)
    name, rows = exported(page)
    assert name == "suspect-flows.csv"
    assert {int(row["flow_id"][1:]) for row in rows} == {flow["flow_id"] for flow in flows}

    page.locator(".flow-row", has_text="drop.example").first.click()
    panel = page.get_by_label("Details")
    expect(panel.locator(".reasons")).to_contain_text("DNS name")
    expect(column(page, "time").first).to_be_visible()
    panel.locator('.digits [data-heat="4"]').first.hover()
    expect(panel.locator(".readout")).to_contain_text(re.compile(r"Byte \d+: .*name"))
    page.evaluate("delete Navigator.prototype.clipboard")  # as on plain http
    button(page, "Copy the Wireshark filter").click()
    search = page.get_by_label("Search flows")
    search.press("ControlOrMeta+v")
    expect(search).to_have_value(re.compile(rf"== {INTRUDER} && .*udp.srcport"))


def test_every_view_fits_a_phone(page, site):
    [incident] = site.get("/alerts", detector="beacon", ip=LAPTOP)["alerts"]
    views = "live", "incidents", "hosts", "flows", "capture", "tuning", "model"
    page.set_viewport_size({"width": 360, "height": 640})
    for view in (f"incidents/{incident['id']}", f"hosts/{WORKSTATION}", *views):
        page.goto(f"{site.url}/#/{view}")
        expect(page).to_have_title(re.compile(view[:4], re.IGNORECASE))
        expect(page.locator("main .loading")).to_have_count(0)
        assert page.evaluate("document.querySelector('main').scrollWidth") <= 360, view
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
    expect(region(page, "Workers").locator("tbody tr")).to_have_count(2)


def test_a_silent_tap_and_a_frozen_gateway_are_shown(page, site):
    expect(page.locator(".state")).to_contain_text("No packets since")
    expect(region(page, "Taps")).to_contain_text("Silent")
    with frozen(site):
        expect(page.locator("#outage")).to_contain_text("does not answer")
    expect(page.locator("#outage")).to_be_hidden()
