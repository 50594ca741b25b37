"""The console in headless Chromium, against a real `oddflow serve`.

python -m benchmarks.console --model DIR                      times it on a large capture
python -m benchmarks.console --model DIR --picture FILE.png   draws an incident
"""

import argparse
import io
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from PIL import Image
from playwright.sync_api import expect

from benchmarks.traffic import short_flows
from tests.console.browser import button, choose, chromium, downloaded, link
from tests.console.intrusion import HOME_NET, LAPTOP, intrusion
from tests.service.processes import START_SECONDS, Role, wait_until

TOKEN = "benchmark"
WINDOW = {"width": 1440, "height": 900}
SETTLE_SECONDS = 8  # for the last flows to reach the incident and the flow log
REPEATS = 5
LOAD_MS = 3_600_000
# Each is timed in the page, from the event until the frame that shows its result has been drawn.
TIMER = """async ([selector, value]) => {
  const control = document.querySelector(selector);
  const start = performance.now();
  if (value === null) control.click();
  else if (typeof value === "number") control.scrollTop = value * control.scrollHeight;
  else (control.value = value), control.dispatchEvent(new Event("input", { bubbles: true }));
  await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  return performance.now() - start;
}"""


def sort_by(column):
    return f".flow-head .{column} button", None


def typed(label, text):
    return f'input[aria-label="{label}"]', text


# What is timed, and what undoes it.
STEPS = {
    "Sort by score": (sort_by("score"), sort_by("time")),
    "Sort by source": (sort_by("source"), sort_by("score")),
    "Filter by text": (typed("Search flows", "udp 100.7:"), typed("Search flows", "")),
    "Filter by subnet": (typed("Address or subnet", "10.0.8.0/21"), typed("Address or subnet", "")),
    "Filter by port": (typed("Port", "53"), typed("Port", "")),
    "Scroll far": ((".flow-table", 0.7), (".flow-table", 0.1)),
}


def milliseconds(work):
    start = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - start)


def time_page(page, http, capture, other):
    """`other` is a capture like it, of which the model has no score cached."""

    def report(step, first, later=None):
        print(f"| {step} | {first:,.0f} | {'' if later is None else f'{later:,.0f}'} |", flush=True)

    def post():
        http.post("/score", content=other, timeout=None).raise_for_status()

    print("| Step | First time, ms | Median of later times, ms |\n|---|---|---|")
    hosts = page.get_by_role("region", name="Incidents")
    hunted = milliseconds(lambda: (choose(page, capture), hosts.wait_for(timeout=LOAD_MS)))
    link(page, "All flows").click()
    rest = milliseconds(lambda: button(page, "Analyse again").wait_for(timeout=LOAD_MS))
    report("Incidents and hosts", hunted)
    report(f"Load {page.locator('.tally').inner_text()}", hunted + rest)
    page.evaluate(TIMER, sort_by("time"))
    for step, (do, undo) in STEPS.items():
        times = [page.evaluate(TIMER, step) for _ in range(REPEATS + 1) for step in (do, undo)][::2]
        report(step, times[0], statistics.median(times[1:]))
    report("Export CSV", milliseconds(lambda: downloaded(page, "Export CSV")))
    page.locator(".flow-table").press("End")
    report("Open a flow's bytes", milliseconds(page.locator(".dump").first.wait_for))
    report("For comparison, one `POST /score` with no page", milliseconds(post))


def draw_picture(page, http, tap, path):
    tap.write(intrusion())
    tap.flush()
    query = {"ip": LAPTOP, "detector": "beacon"}
    wait_until(lambda: http.get("/alerts", params=query).json()["total"], START_SECONDS, 0.5)
    time.sleep(SETTLE_SECONDS)
    [incident] = http.get("/alerts", params=query).json()["alerts"]
    page.goto(f"{http.base_url}/#/incidents/{incident['id']}")
    expect(page.locator(".rhythm .plot")).to_be_visible()
    # With a palette, the file is a third of the size.
    picture = Image.open(io.BytesIO(page.screenshot())).convert("RGB")
    picture.quantize(method=Image.Quantize.MAXCOVERAGE, kmeans=2).save(path, optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", required=True, help="trained on samples/normal.pcap.gz")
    parser.add_argument("--flows", type=int, default=100_000)
    parser.add_argument("--picture", type=Path)
    args = parser.parse_args()
    options = ["--model", args.model, "--home-net", ",".join(HOME_NET), "--port", 0]
    options += ["-"] if args.picture else []
    settings = {"stdin": subprocess.PIPE, "ODDFLOW_TOKEN": TOKEN}
    with (
        tempfile.TemporaryDirectory() as folder,
        Role("serve", *options, "--state", f"{folder}/state", **settings) as server,
        server.client() as http,
        chromium(shutil.which("chromium")) as browser,
    ):
        http.auth, http.headers["Authorization"] = None, f"Bearer {TOKEN}"
        wait_until(lambda: http.get("/readyz").is_success, START_SECONDS)
        page = browser.new_page(viewport=WINDOW)
        page.goto(f"{server.url}/#token={TOKEN}")
        if args.picture:
            draw_picture(page, http, server.process.stdin, args.picture)
        else:
            capture = Path(folder, "large.pcap")
            capture.write_bytes(b"".join(short_flows(args.flows)))
            link(page, "Capture").click()
            time_page(page, http, capture, b"".join(short_flows(args.flows, seed=1)))


if __name__ == "__main__":
    main()
