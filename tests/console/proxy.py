"""A reverse proxy that adds a path, in front of a gateway of the tests."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

PREFIX = "/tools/oddflow"


@contextmanager
def proxy_for(url, gate=None):
    """While `gate` is cleared, requests hang, as they do when the gateway is frozen."""

    class Forward(BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith(f"{PREFIX}/"):
                self.send_error(404)
                return
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            target = url + self.path.removeprefix(PREFIX)
            if gate:
                gate.wait(60)
            reply = http.request(self.command, target, headers=self.headers.items(), content=body)
            with suppress(ConnectionError):  # the page has moved on
                self.send_response_only(reply.status_code)
                for header in reply.headers.items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(reply.content)

        do_POST = do_PUT = do_DELETE = do_GET

    with httpx.Client(timeout=60) as http, ThreadingHTTPServer(("127.0.0.1", 0), Forward) as proxy:
        threading.Thread(target=proxy.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}{PREFIX}"
        finally:
            proxy.shutdown()
