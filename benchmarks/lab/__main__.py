"""Records the lab, unless FOLDER has a recording, then trains on its first part and hunts the rest.

    sudo python -m benchmarks.lab FOLDER [--seed N]

Recording takes 18 minutes, and Debian's busybox, curl, dnsmasq-base, iproute2, nginx-light,
openssh-client, openssh-server, samba, smbclient, sshpass and tcpdump.
"""

import argparse
import json
from pathlib import Path

from benchmarks.lab.network import HOME
from benchmarks.lab.scenario import record
from benchmarks.sites import names_attack, show, train
from oddflow.hunting import HuntOptions, hunt_files
from oddflow.incidents.engine import Alert


def evaluate(found, labels):
    """An attack counts if an alert has its ends and the right detector. Other alerts are false."""
    alerts = [each.incident for each in found.alerts if isinstance(each, Alert)]
    caught, true = 0, set()
    for name, label in labels.items():
        own = [each for each in alerts if names_attack(each, [label])]
        is_named = any(set(label["detectors"]) & set(each.detectors) for each in own)
        print(f"{name}: {'alerted and named' if is_named else 'alerted' if own else 'missed'}")
        caught += is_named
        true |= {each.id for each in own}
    false = sum(each.id not in true for each in alerts)
    print(f"Attacks alerted and named: {caught} of {len(labels)}. False alerts: {false}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    folder = args.folder
    if not (folder / "labels.json").exists():
        record(folder, args.seed)
    train(folder / "learn.pcap", [HOME], folder / "model")
    found, _ = hunt_files([folder / "test.pcap"], folder / "model", HuntOptions())
    show(found.incidents)
    evaluate(found, json.loads((folder / "labels.json").read_text()))


if __name__ == "__main__":
    main()
