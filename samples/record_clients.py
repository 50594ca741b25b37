"""The clients of the demo network. record.py runs each in a namespace of its own."""

import base64
import json
import socket
import struct
import subprocess
import sys
import time
from contextlib import suppress
from random import Random
from urllib.request import Request, urlopen

from record_servers import (
    CERTIFICATE,
    DNS,
    NTP_PORT,
    SERVERS,
    SHELL_PORT,
    SHELL_REPLIES,
    WORDS,
    ipv4,
    ipv6,
    ntp_now,
)

TIMEOUT_S = 5
MEAN_PAUSE_S = 0.12
ODD_PAUSE_S = 0.15
IPV6_SHARE = 0.25
CLOSED_PORTS = (21, 23, 445, 3389, 5900)
DATA_QUERIES = 6
LABEL_LENGTH = 56


def run(*command: str) -> None:
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=TIMEOUT_S)


def family(rng: Random) -> str:
    return "-6" if rng.random() < IPV6_SHARE else "-4"


def ask(host: int, port: int, query: bytes) -> None:
    with socket.socket(type=socket.SOCK_DGRAM) as channel:
        channel.settimeout(TIMEOUT_S)
        channel.sendto(query, (ipv4(host), port))
        channel.recv(4096)


def look_up(rng: Random) -> None:
    kind = rng.choice([socket.AF_INET, socket.AF_INET6, socket.AF_UNSPEC])
    socket.getaddrinfo(f"{rng.choice(list(SERVERS))}.example", None, kind)


def browse(rng: Random, scheme: str = "http") -> None:
    site = f"{scheme}://{rng.choice(['www', 'wiki', 'shop'])}.example"
    word = rng.choice(WORDS)
    paths = ["/", f"/{word}", f"/{word}/{rng.randint(1, 40)}", f"/search?q={word}", "/favicon.ico"]
    urls = [site + path for path in rng.sample(paths, rng.choice([1, 1, 1, 2]))]
    run("curl", "-qsS", family(rng), "--cacert", CERTIFICATE, *urls)


def browse_securely(rng: Random) -> None:
    browse(rng, "https")


def call_api(rng: Random) -> None:
    request = Request(f"http://api.example/v1/{rng.choice(WORDS)}/{rng.randint(1, 99)}")
    if rng.random() < 1 / 3:
        request.data = json.dumps({rng.choice(WORDS): rng.randint(1, 500)}).encode()
        request.add_header("Content-Type", "application/json")
    with urlopen(request, timeout=TIMEOUT_S) as reply:
        reply.read()


def use_cache(rng: Random) -> None:
    key = f"{rng.choice(WORDS)}:{rng.randint(1, 9)}"
    commands = [f"GET {key}", f"SET {key} {rng.randint(1, 9999)}", f"INCR {key}", "PING"]
    run("redis-cli", "-h", "cache.example", *rng.choice(commands).split())


def poll_clock(_: Random) -> None:
    # Version 4, client mode; the last field is the send time.
    ask(SERVERS["time"], NTP_PORT, b"\x23".ljust(40, b"\0") + ntp_now())


def ping(rng: Random) -> None:
    address = ipv6 if rng.random() < IPV6_SHARE else ipv4
    host = rng.choice(list(SERVERS.values()))
    # Four fill a flow's head. Fewer would join the next ping's flow, unless the capture ends first.
    run("ping", "-n", "-c", "4", "-i", "0.03", address(host))


WEIGHTS = {
    look_up: 14,
    browse: 20,
    browse_securely: 6,
    call_api: 14,
    use_cache: 16,
    poll_clock: 20,
    ping: 10,
}


def normal(seed: str, errands: int) -> None:
    rng = Random(seed)
    for errand in rng.choices(list(WEIGHTS), list(WEIGHTS.values()), k=errands):
        time.sleep(rng.expovariate(1 / MEAN_PAUSE_S))
        errand(rng)


def data_query(rng: Random) -> bytes:
    """A DNS query for a TXT record, whose name carries random bytes in base 32."""
    labels = [base64.b32encode(rng.randbytes(LABEL_LENGTH * 5 // 8)).lower() for _ in range(3)]
    name = b"".join(bytes([len(label)]) + label for label in [*labels, b"drop", b"example", b""])
    header = struct.pack("!6H", rng.getrandbits(16), 0x0100, 1, 0, 0, 0)
    return header + name + struct.pack("!2H", 16, 1)


def odd() -> None:
    rng = Random(0)
    target = ipv4(SERVERS["www"])
    for port in CLOSED_PORTS:
        time.sleep(ODD_PAUSE_S)
        with suppress(ConnectionRefusedError):
            socket.create_connection((target, port), TIMEOUT_S).close()
    with socket.create_connection((target, SHELL_PORT), TIMEOUT_S) as shell:
        for line in SHELL_REPLIES:
            time.sleep(ODD_PAUSE_S)
            shell.sendall(line)
            shell.recv(4096)
    for _ in range(DATA_QUERIES):
        time.sleep(ODD_PAUSE_S)
        ask(DNS, 53, data_query(rng))


if __name__ == "__main__":
    if sys.argv[1] == "odd":
        odd()
    else:
        normal(sys.argv[2], int(sys.argv[3]))
