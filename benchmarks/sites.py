"""Attacks caught and false alerts a day, on real networks, with default settings.

    python -m benchmarks.sites ../shared/sites [SITE]... [--models DIR] [--verbose]

A site is a folder with a `site.json` that names its home network, the traffic to learn from, a
quiet period, and files that each hold one labelled attack. Any alert in the quiet period is false.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from oddflow.hunting import HuntOptions, hunt_files

FIRST = 5  # with no model, the attack should be among so many incidents


def names_attack(incident, labels):
    """Both ends and the port of a label, in the incident's own fields or in an example."""
    flows = [incident.model_dump(), *incident.examples]
    for label in labels:
        wanted = {"src_ip": label["src"], "dest_ip": label["dst"], "dest_port": label["port"]}
        wanted["src_port"] = label.get("src_port")
        is_after = incident.last_seen.timestamp() >= (label["start"] or 0)
        if is_after and any(
            all(value in (None, flow.get(name)) for name, value in wanted.items()) for flow in flows
        ):
            return True
    return False


def train(traffic, home_net, model):
    if not (model / "model.json").exists():
        options = [word for subnet in home_net for word in ("--home-net", subnet)]
        command = [sys.executable, "-m", "oddflow", "train", traffic, "--out", model, *options]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def show(incidents):
    for each in incidents:
        print(f"      {each.severity_score:5.1f} {'*' if each.alerted else ' '} {each.summary}")


def run_site(folder, model, verbose):
    site = json.loads((folder / "site.json").read_text())
    options = HuntOptions(site["home_net"])
    train(folder / site["learn"]["file"], site["home_net"], model)
    quiet, _ = hunt_files([folder / site["quiet"]["file"]], model, options)
    false, days = len(quiet.alerts), site["quiet"]["recorded_hours"] / 24
    print(f"{folder.name}: {false} false alerts, {false / days:.1f} a day", flush=True)
    if verbose:
        show(each for place, each in enumerate(quiet.incidents) if each.alerted or place < FIRST)
    caught, places = [], []
    for name, attack in site.get("attacks", {}).items():
        path, labels = folder / attack["file"], attack["labels"]
        found = hunt_files([path], model, options)[0].incidents
        named = [each for each in found if names_attack(each, labels)]
        caught.append(any(each.alerted for each in named))
        line = f"  {name}: {'alerted' if caught[-1] else 'missed'}"
        if ".log" in path.name:
            alone = hunt_files([path], None, options)[0].incidents
            ranks = (n for n, each in enumerate(alone, 1) if names_attack(each, labels))
            places.append(next(ranks, None))
            line += f"; with no model, in place {places[-1]}"
        print(line, flush=True)
        if verbose:
            show(named[:2])
    return false, days, caught, places


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("sites", nargs="*")
    parser.add_argument("--models", type=Path, help="keeps the models, and uses those it has")
    parser.add_argument("--verbose", action="store_true")
    args = parser.parse_args()
    names = args.sites or sorted(path.parent.name for path in args.folder.glob("*/site.json"))
    with tempfile.TemporaryDirectory() as scratch:
        models = args.models or Path(scratch)
        results = [run_site(args.folder / name, models / name, args.verbose) for name in names]
    false, days, caught, places = zip(*results, strict=True)
    caught, places = ([each for site in lists for each in site] for lists in (caught, places))
    worst = max(count / length for count, length in zip(false, days, strict=True))
    first = sum(place is not None and place <= FIRST for place in places)
    print(f"Attacks alerted: {sum(caught)} of {len(caught)}")
    print(
        f"False alerts a day: {sum(false) / sum(days):.1f} over all, {worst:.1f} at the worst site"
    )
    print(f"With no model, in the first {FIRST}: {first} of {len(places)}")


if __name__ == "__main__":
    main()
