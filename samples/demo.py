"""Train on normal traffic, start the service, post a second capture and print its odd flows."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from os import environ
from pathlib import Path

import httpx

from oddflow.cli.tables import show_results, show_summary

SAMPLES = Path(__file__).parent
ODDFLOW = [sys.executable, "-m", "oddflow"]
# The reader's own settings, such as a token or a Redis, are not the demo's.
ENVIRONMENT = {name: value for name, value in environ.items() if not name.startswith("ODDFLOW_")}
SHOWN = 10
# A short training is plenty for the sample's small network.
EFFORT = "0.1"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model")
        step(f"oddflow train samples/normal.pcap.gz --out model --effort {EFFORT}")
        train = [*ODDFLOW, "train", str(SAMPLES / "normal.pcap.gz"), "--out", str(model)]
        if subprocess.run([*train, "--effort", EFFORT], env=ENVIRONMENT).returncode:
            sys.exit("Training failed.")

        step("oddflow serve --model model")
        with service(model, Path(folder, "state")) as url:
            step(f"curl --data-binary @samples/suspect.pcap.gz {url}/score")
            capture = (SAMPLES / "suspect.pcap.gz").read_bytes()
            reply = httpx.post(f"{url}/score", content=capture, timeout=120, trust_env=False)

    scored = reply.raise_for_status().json()
    odd = [flow for flow in scored["flows"] if flow["anomalous"]]
    odd.sort(key=lambda flow: flow["score"], reverse=True)
    # A scan or a tunnel makes many flows that are odd in one way. Show the oddest of each kind.
    kinds: dict[tuple[str, ...], dict] = {}
    for flow in odd:
        kinds.setdefault(tuple(reason["field"] for reason in flow["reasons"][:1]), flow)
    shown = list(kinds.values())[:SHOWN]
    show_results(shown)
    if len(odd) > len(shown):
        print(f"... and {len(odd) - len(shown)} more odd flows", flush=True)
    show_summary(scored["summary"])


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
