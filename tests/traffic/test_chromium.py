"""A real browser's connections to real servers, as a link of 1,500 bytes would carry them."""

import asyncio
import base64
import hashlib
import ssl
import subprocess
from collections import defaultdict
from contextlib import suppress
from itertools import count

import numpy as np
import pytest
from aioquic.asyncio import QuicConnectionProtocol
from aioquic.asyncio.server import QuicServer
from aioquic.h3.connection import H3_ALPN, H3Connection
from aioquic.h3.events import HeadersReceived
from aioquic.quic.configuration import QuicConfiguration
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from playwright.async_api import async_playwright

from oddflow.models.encoding import fields as f
from oddflow.models.encoding import grid
from tests import openings as o
from tests.console.browser import FLAGS
from tests.traffic.reading import read
from tests.traffic.shorthand import pcap, udp

CONNECTIONS, AT_ONCE, SEGMENT_BYTES = 200, 10, 1448
NAMES = {
    kind: [f"{kind}-{number:03}.oddflow.test" for number in range(CONNECTIONS)]
    for kind in ("tls", "quic")
}
LONG_HEADER = 0x80
LOOPBACK = "127.0.0.1"
FETCH = """urls => Promise.all(urls.map(url => fetch(url, {mode: "no-cors"}).then(() => 1)))"""


class Http3(QuicConnectionProtocol):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self._http = None

    def quic_event_received(self, event):
        self._http = self._http or H3Connection(self._quic)
        for request in self._http.handle_event(event):
            if isinstance(request, HeadersReceived):
                self._http.send_headers(request.stream_id, [(b":status", b"204")], end_stream=True)


class RecordingQuicServer(QuicServer):
    def __init__(self, certificate, key):
        configuration = QuicConfiguration(is_client=False, alpn_protocols=H3_ALPN)
        configuration.load_cert_chain(certificate, key)
        super().__init__(configuration=configuration, create_protocol=Http3)
        self.packets = defaultdict(list)  # by the client's port
        self.openers = set()

    def connection_made(self, transport):
        self._socket, self.get_extra_info = transport, transport.get_extra_info
        super().connection_made(self)

    def datagram_received(self, data, address):
        self.packets[address[1]].append(udp(data, address[1], 443))
        if data[0] & LONG_HEADER:
            self.openers.add(address[1])
        super().datagram_received(data, address)

    def sendto(self, data, address):
        self.packets[address[1]].append(udp(data, address[1], 443, reply=True))
        self._socket.sendto(data, address)


class RecordingTlsServer:
    def __init__(self, certificate, key):
        self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._context.load_cert_chain(certificate, key)
        self.packets, self._ports = {}, count(2000)  # the system may use a port twice

    async def answer(self, reader, writer):
        incoming, outgoing, hello, reply = ssl.MemoryBIO(), ssl.MemoryBIO(), b"", b""
        tls = self._context.wrap_bio(incoming, outgoing, server_side=True)
        port = next(self._ports)
        while data := await reader.read(1 << 16):
            incoming.write(data)
            with suppress(ssl.SSLWantReadError):
                tls.read()
                tls.write(b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n")
            writer.write(sent := outgoing.read())
            if not reply:
                hello, reply = hello + data, sent[:SEGMENT_BYTES]
                self.packets[port] = o.segments(o.cut(hello, SEGMENT_BYTES), reply, port)
        writer.close()


async def browse(chromium, certificate, key):
    """The packets of each connection, for each kind."""
    over_tls = RecordingTlsServer(certificate, key)
    listener = await asyncio.start_server(over_tls.answer, LOOPBACK, 0)
    socket, over_quic = await asyncio.get_running_loop().create_datagram_endpoint(
        lambda: RecordingQuicServer(certificate, key), (LOOPBACK, 0)
    )
    ports = listener.sockets[0].getsockname()[1], socket.get_extra_info("sockname")[1]
    tls, quic = (
        [f"{name}:{port}" for name in names]
        for names, port in zip(NAMES.values(), ports, strict=True)
    )
    public = x509.load_pem_x509_certificate(certificate.read_bytes()).public_key()
    pin = hashlib.sha256(public.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo))
    flags = [
        *(flag for flag in FLAGS if flag != "--disable-quic"),
        "--no-proxy-server",
        f"--host-resolver-rules=MAP *.oddflow.test {LOOPBACK}, MAP * ~NOTFOUND",
        f"--ignore-certificate-errors-spki-list={base64.b64encode(pin.digest()).decode()}",
        f"--origin-to-force-quic-on={','.join(quic)}",
        "--disable-features=LocalNetworkAccessChecks",
    ]
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=flags)
        page, urls = await browser.new_page(), [f"https://{origin}/" for origin in tls + quic]
        for start in range(0, len(urls), AT_ONCE):
            await page.evaluate(FETCH, urls[start : start + AT_ONCE])
        await browser.close()
    listener.close()
    socket.close()
    # When replies are slow, Chromium tries another port, which opens no connection.
    opened = {port: over_quic.packets[port] for port in over_quic.openers}
    return {"tls": over_tls.packets, "quic": opened}


@pytest.fixture(scope="module")
def connections(program, tmp_path_factory):
    """The certificate names none of the hosts, so no two of them share a connection."""
    folder = tmp_path_factory.mktemp("server")
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=server"
    command = [program("openssl"), *options.split(), "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    return asyncio.run(browse(program("chromium"), certificate, key))


@pytest.mark.parametrize("kind", NAMES)
def test_every_connection_has_its_name_and_the_browser_has_one_grid(connections, kind):
    result = read(pcap([packet for packets in connections[kind].values() for packet in packets]))
    assert set(result.last["name"]) == set(NAMES[kind])
    assert set(result.last["app_proto"]) == {kind}
    assert result.last["ja4"].n_unique() == 1 and result.last["ja4"][0].startswith(f"{kind[0]}13d")
    heads = result.heads.where(result.heads.flows["window"] == 0)
    tokens = grid.encode(heads)[:, np.array(f.NAMES) != "name"]
    assert len(heads) >= CONNECTIONS and len(np.unique(tokens, axis=0)) == 1
