"""A made-up network with long and slow flows. Each flow is a list of (seconds, IP packet)."""

import random
import struct
from itertools import count

from tests.openings import client_hello, dns_query
from tests.packets import RAW, ip, pcap, read, tcp, udp

MSS = 1448
SYN_OPTIONS = bytes.fromhex("020405b4 0402 01 030307")
NAMES = [b"%s.example.org" % name for name in (b"www", b"mail", b"files", b"wiki", b"chat")]
WORDS = b"the of a network packet flow <p> </p> <div> </div> report monday table value".split()


class Office:
    def __init__(self, seed):
        self.random, self._ports = random.Random(seed), count(20000)

    def text(self, size):
        return b" ".join(self.random.choices(WORDS, k=size // 2 + 1))[:size]

    def records(self, size):
        sizes = [min(size - at, 16384) for at in range(0, size, 16384)]
        return b"".join(struct.pack(">BHH", 23, 0x303, n) + self.random.randbytes(n) for n in sizes)

    def tcp_flow(self, service, messages, lag=0.0):
        """`messages` are (side, bytes). After one of the first few packets come `lag` seconds."""
        steps = [(0, "S", b""), (1, "SA", b""), (0, "A", b"")]
        for side, message in messages:
            for at in range(0, len(message), MSS):
                last = at + MSS >= len(message)
                steps.append((side, "PA" if last else "A", message[at : at + MSS]))
                if self.random.random() < 0.5:
                    steps.append((1 - side, "A", b""))
        steps += [(0, "FA", b""), (1, "FA", b""), (0, "A", b"")]
        hosts, ports = self._hosts(), (next(self._ports), service)
        now, stall, sequence, packets = 0.0, self.random.randrange(6), [1000, 5000], []
        for number, (side, flags, data) in enumerate(steps):
            way, options = -1 if side else 1, SYN_OPTIONS if "S" in flags else b""
            fields = {"seq": sequence[side], "ack": sequence[1 - side], "options": options}
            packets.append((now, ip(*hosts[::way], tcp(*ports[::way], flags, data, **fields))))
            sequence[side] += len(data) + (flags[0] in "SF")
            now += self.random.expovariate(200) + lag * (number == stall)
        return packets

    def tls(self, later=None, lag=0.0):
        """`later` makes the messages that follow the first exchange."""
        hello = client_hello(self.random.choice(NAMES), [0x1301, 0x1302, 0xC02B])
        answer = b"\x16\3\3\0\x5a\2\0\0\x56\3\3" + bytes(32) + b"\0\x13\1" + self.records(2900)
        opening = [(0, hello), (1, answer), (0, self.records(58))]
        rest = self._exchanges(
            lambda: self.records(self.random.randint(200, 700)), self.records, later
        )
        return self.tcp_flow(443, opening + rest, lag)

    def http(self, later=None, lag=0.0):
        host = self.random.choice(NAMES)

        def request():
            path = b"a" * self.random.randint(5, 40)
            return b"GET /%s HTTP/1.1\r\nHost: %s\r\nUser-Agent: office\r\n\r\n" % (path, host)

        def reply(size):
            return b"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\n\r\n" + self.text(size)

        return self.tcp_flow(80, self._exchanges(request, reply, later), lag)

    def dns(self, name=None, kind=1):
        query = dns_query(name or self.random.choice(NAMES), kind)
        answer = query[:2] + b"\x81\x80\0\1\0\1" + query[8:] + bytes(16)
        hosts, port = self._hosts(), next(self._ports)
        there, back = ip(*hosts, udp(port, 53, query)), ip(*hosts[::-1], udp(53, port, answer))
        return [(0, there), (self.random.expovariate(100), back)]

    def normal(self, flows, slow_share=0.1):
        def one():
            if self.random.random() < 0.4:
                return self.dns()
            lag = self.random.uniform(2, 9) * (self.random.random() < slow_share)
            return self.random.choice([self.tls, self.http])(lag=lag)

        return [one() for _ in range(flows)]

    def _exchanges(self, request, reply, later):
        messages = [(0, request()), (1, reply(self.random.randint(6000, 9000)))]
        if later:
            return messages + later()
        for _ in range(self.random.choice([0, 2, 4, 8, 16])):
            messages += [(0, request()), (1, reply(int(300 * 100 ** self.random.random())))]
        return messages

    def _hosts(self):
        return f"10.0.0.{self.random.randint(10, 60)}", "10.0.1.1"


def capture(flows):
    """One flow begins every tenth of a second."""
    timed = [(number / 10 + at, packet) for number, flow in enumerate(flows) for at, packet in flow]
    return pcap(sorted(timed, key=lambda pair: pair[0]), RAW)


def heads(flows, **options):
    return read(capture(flows), **{"snap_bytes": 1600} | options)[0]
