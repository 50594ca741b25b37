"""The servers of the demo network. record.py runs them in a namespace of their own."""

import json
import random
import socket
import ssl
import struct
import subprocess
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import BaseRequestHandler, StreamRequestHandler, TCPServer, UDPServer
from threading import Thread

DNS = 53
# Each name, less its ".example", with the last part of its addresses.
SERVERS = {"www": 10, "wiki": 11, "api": 12, "shop": 13, "cache": 20, "time": 30, "ns": DNS}
WORDS = ("orders", "news", "team", "prices", "help", "stock", "reports", "calendar", "status")
CERTIFICATE = "certificate.pem"
NTP_PORT = 123
NTP_EPOCH_OFFSET_S = 2_208_988_800
SHELL_PORT = 4444
# Canned text: nothing that arrives on the shell port is ever run.
SHELL_REPLIES = {
    b"id\n": b"uid=33(www-data) gid=33(www-data) groups=33(www-data)\n",
    b"uname -sn\n": b"Linux www.example\n",
    b"ls\n": b"backup.tar\ncustomers.csv\nindex.html\n",
    b"head -2 customers.csv\n": b"id,email\n1,first@shop.example\n",
}


def ipv4(number: int) -> str:
    return f"192.0.2.{number}"


def ipv6(number: int) -> str:
    return f"2001:db8::{number}"


def ntp_now() -> bytes:
    return struct.pack("!Q", int((time.time() + NTP_EPOCH_OFFSET_S) * 2**32) % 2**64)


class Web(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def do_GET(self) -> None:
        rng = random.Random(self.path)
        word = rng.choice(WORDS)
        if self.path == "/favicon.ico":
            self.reply(404, "text/plain", "Not found\n")
        elif self.path.startswith("/v1/"):
            rows = [{"id": row, "kind": word} for row in range(rng.randint(1, 12))]
            self.reply(200, "application/json", json.dumps(rows))
        else:
            text = f"<p>The latest on {word}.</p>\n" * rng.randint(2, 90)
            self.reply(200, "text/html", f"<!doctype html>\n<title>{word}</title>\n{text}")

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.reply(201, "application/json", '{"saved": true}')

    def reply(self, status: int, kind: str, body: str) -> None:
        self.send_response_only(status)
        self.send_header("Date", self.date_time_string())
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())


class WebServer(ThreadingHTTPServer):
    address_family = socket.AF_INET6  # Takes IPv4 as well.


class Clock(BaseRequestHandler):
    def handle(self) -> None:
        query, channel = self.request
        # Version 4, server mode, stratum 1; the client's send time comes back as the origin.
        header = struct.pack("!BBbbII4s", 0x24, 1, 6, -20, 0, 16, b"GPS")
        now = ntp_now()
        channel.sendto(header + now + query[40:48] + now + ntp_now(), self.client_address)


class Shell(StreamRequestHandler):
    def handle(self) -> None:
        for line in self.rfile:
            self.wfile.write(SHELL_REPLIES.get(line, b"not found\n") + b"$ ")


def tls_server() -> WebServer:
    names = ",".join(f"DNS:{name}.example" for name in SERVERS)
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 "
        f"-subj /CN=shop.example -addext subjectAltName={names} -keyout key.pem -out {CERTIFICATE}"
    )
    subprocess.run(command.split(), check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(CERTIFICATE, "key.pem")
    context.num_tickets = 0  # Tickets do not compress, and no client here resumes.
    server = WebServer(("::", 443), Web)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    return server


def main() -> None:
    dnsmasq = "dnsmasq --no-daemon --conf-file=/dev/null --no-resolv --no-hosts --local=/example/"
    records = [f"--host-record={name}.example,{ipv4(n)},{ipv6(n)}" for name, n in SERVERS.items()]
    subprocess.Popen([*dnsmasq.split(), "--local-ttl=300", *records], stderr=subprocess.DEVNULL)
    redis = ["redis-server", "--save", "", "--protected-mode", "no"]
    subprocess.Popen(redis, stdout=subprocess.DEVNULL)
    for server in (
        WebServer(("::", 80), Web),
        tls_server(),
        UDPServer((ipv4(SERVERS["time"]), NTP_PORT), Clock),
        TCPServer((ipv4(SERVERS["www"]), SHELL_PORT), Shell),
    ):
        Thread(target=server.serve_forever).start()


if __name__ == "__main__":
    main()
