"""Train on normal traffic, start the service, and tell the incidents of a second capture."""

import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from os import environ
from pathlib import Path

import httpx

from oddflow.cli.terminal import printable
from oddflow.incidents.incident import Incident

SAMPLES = Path(__file__).parent
ODDFLOW = [sys.executable, "-m", "oddflow"]
# The reader's own settings, such as a token or a Redis, are not the demo's.
ENVIRONMENT = {name: value for name, value in environ.items() if not name.startswith("ODDFLOW_")}
HOME_NET = "192.0.2.0/24,2001:db8::/64"
MAX_EVIDENCE, MAX_STEPS, MAX_WIDTH = 8, 3, 100
# A short training is plenty for the sample's small network.
EFFORT = "0.1"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model")
        options = ["--home-net", HOME_NET, "--effort", EFFORT]
        step(f"oddflow train samples/normal.pcap.gz --out model {' '.join(options)}")
        train = [*ODDFLOW, "train", str(SAMPLES / "normal.pcap.gz"), "--out", str(model)]
        if subprocess.run([*train, *options], env=ENVIRONMENT).returncode:
            sys.exit("Training failed.")

        step("oddflow serve --model model")
        with service(model, Path(folder, "state")) as url:
            step(f"curl --data-binary @samples/suspect.pcap.gz {url}/hunt")
            capture = (SAMPLES / "suspect.pcap.gz").read_bytes()
            reply = httpx.post(f"{url}/hunt", content=capture, timeout=120, trust_env=False)

    hunt = reply.raise_for_status().json()
    incidents = [Incident.model_validate(each) for each in hunt["incidents"]]
    alerts = [incident for incident in incidents if incident.alerted]
    print(f"\n{hunt['summary']['flows']:,} flows gave {len(incidents)} incidents.", end=" ")
    print(f"Worth an alert: {len(alerts)}.")
    for incident in alerts:
        tell(incident)


def tell(incident: Incident) -> None:
    print(f"\nRank {incident.severity_score:.1f}, first seen {incident.first_seen:%F %T} UTC")
    say("", f"{incident.summary}.")
    strongest = {}  # of each kind, since a scan has evidence for every port
    for evidence in incident.evidence:
        strongest.setdefault((evidence.kind, evidence.peer), evidence)
    print("\n  What it did")
    for evidence in sorted(list(strongest.values())[:MAX_EVIDENCE], key=lambda e: e.first_seen):
        say(f"    {evidence.first_seen:%T}  ", evidence.text)
        if evidence.usual:
            say(" " * 16, f"({evidence.usual})")
    print("\n  What to check next")
    for text in incident.next_steps[:MAX_STEPS]:
        say("    - ", text)


def say(margin: str, text: str) -> None:
    width = min(shutil.get_terminal_size().columns, MAX_WIDTH)
    indents = {"initial_indent": margin, "subsequent_indent": " " * len(margin)}
    print(textwrap.fill(printable(text), width, break_on_hyphens=False, **indents))


def step(command: str) -> None:
    print(f"\n$ {command}", flush=True)


@contextmanager
def service(model: Path, state: Path) -> Iterator[str]:
    """Yields the URL of a service that is ready."""
    command = [*ODDFLOW, "serve", "--model", str(model), "--state", str(state), "--port", "0"]
    with subprocess.Popen(command, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            for line in process.stderr:
                print(line, end="", flush=True)
                if listening := re.search(r"listening on (\S+)", line):
                    yield listening[1]
                    return
            sys.exit("The service did not start.")
        finally:
            process.terminate()
            print(process.stderr.read(), end="", flush=True)


if __name__ == "__main__":
    main()
