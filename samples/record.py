"""Remake the two demo captures on a private network with no route out. Needs Linux and root."""

import gzip
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from record_servers import DNS, SERVERS, ipv4, ipv6

SAMPLES = Path(__file__).resolve().parent
CLIENTS = (101, 102, 103, 104, 105)
ODD_HOST = 66
SNAP_LENGTH = 600
TIME_LIMIT_S = 180
SETTLE_S = 2
PROGRAMS = "curl dnsmasq ethtool ip openssl ping redis-cli redis-server tcpdump unshare"
# Leaves out ARP, neighbour discovery and multicast reports: they are the bridge's own chatter.
FILTER = "tcp or udp or icmp or (icmp6 and (ip6[40] == 128 or ip6[40] == 129))"


def main() -> None:
    if missing := [name for name in PROGRAMS.split() if not shutil.which(name)]:
        sys.exit(f"Install these programs first: {', '.join(missing)}")
    if os.geteuid():
        sys.exit("Run this as root: it makes network namespaces.")
    # When the first process of a PID namespace ends, the kernel ends the others, and the private
    # mounts and networks go with them. The bare environment keeps proxy settings from curl.
    isolate = "unshare --net --mount --pid --fork --kill-child --mount-proc"
    command = [*isolate.split(), sys.executable, "-B", "-c", "import record; record.record()"]
    environment = {"PATH": os.environ["PATH"], "PYTHONPATH": str(SAMPLES), "HOME": "/run"}
    sys.exit(subprocess.run(command, env=environment, timeout=TIME_LIMIT_S).returncode)


def record() -> None:
    if os.getpid() != 1:
        sys.exit("The recording runs only inside its own namespaces.")
    run("mount -t tmpfs tmpfs /run")
    os.chdir("/run")
    Path("resolv.conf").write_text(f"nameserver {ipv4(DNS)}\n")
    run("mount --bind resolv.conf /etc/resolv.conf")
    run("ip link add name switch up type bridge")
    add_host("servers", *SERVERS.values())
    for host in (*CLIENTS, ODD_HOST):
        add_host(f"host{host}", host)

    servers = start("servers", "record_servers.py")
    time.sleep(2 * SETTLE_S)
    if servers.poll() is not None:
        sys.exit("The servers did not start.")
    capture("normal", seed=1, errands=320, odd=False)
    capture("suspect", seed=2, errands=26, odd=True)


def add_host(name: str, *numbers: int) -> None:
    run(f"ip netns add {name}")
    run(f"ip link add name {name} up master switch type veth peer name eth0 netns {name}")
    run(f"ip -n {name} link set eth0 address 02:00:00:00:00:{numbers[0]:02x} up")
    run(f"ip -n {name} link set lo up")
    # Without offloads, packets have the sizes and checksums that a tap would see.
    run(f"ip netns exec {name} ethtool -K eth0 tx off tso off gso off")
    for number in numbers:
        run(f"ip -n {name} address add {ipv4(number)}/24 dev eth0")
        run(f"ip -n {name} address add {ipv6(number)}/64 dev eth0 nodad")


def capture(name: str, seed: int, errands: int, odd: bool) -> None:
    """Records while each client runs `errands` errands, of one or two flows each."""
    raw = Path(f"{name}.pcap")
    command = ["tcpdump", "-i", "switch", "-s", str(SNAP_LENGTH), "-w", "-", FILTER]
    with raw.open("wb") as file:
        tcpdump = subprocess.Popen(command, stdout=file)
    time.sleep(SETTLE_S)
    clients = [
        start(f"host{host}", "record_clients.py", "normal", f"{seed}-{host}", str(errands))
        for host in CLIENTS
    ]
    if odd:
        clients.append(start(f"host{ODD_HOST}", "record_clients.py", "odd"))
    if any(client.wait() for client in clients):
        sys.exit("A client failed.")
    time.sleep(SETTLE_S)
    tcpdump.terminate()
    if tcpdump.wait():
        sys.exit("tcpdump failed.")
    (SAMPLES / f"{name}.pcap.gz").write_bytes(gzip.compress(raw.read_bytes(), mtime=0))


def start(host: str, script: str, *arguments: str) -> subprocess.Popen[bytes]:
    python = [sys.executable, "-B", str(SAMPLES / script)]
    return subprocess.Popen(["ip", "netns", "exec", host, *python, *arguments])


def run(command: str) -> None:
    subprocess.run(command.split(), check=True, stdout=subprocess.DEVNULL)


if __name__ == "__main__":
    main()
