import pytest

from oddflow.service.http import Listener
from oddflow.settings import SettingsError

GUARDED = ["/score", "/thresholds", "/model", "/metrics", "/openapi.json", "/absent"]
GUARDED += ["/recent", "/explain/recent", "/alerts", "/docs/", "/static/a/b.js"]


def test_a_token_guards_all_but_the_probes_and_pages(service, caplog):
    http = service(token="t0ken").http
    for shown in ["", "Bearer", "Bearer t0ke", "Bearer t0ken2", "Basic t0ken", b"Bearer \xff"]:
        for path in GUARDED:
            reply = http.get(path, headers={"Authorization": shown})
            assert (reply.status_code, reply.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert http.get("/healthz").is_success and http.get("/readyz").is_success
    headers = {"Authorization": "bearer t0ken", "Host": "oddflow.example"}
    assert http.get("/model", headers=headers).is_success
    assert "t0ken" not in caplog.text


def test_every_reply_tells_browsers_to_load_and_frame_nothing_else(service):
    http = service(token="t0ken").http
    for path in ("/", "/healthz", "/model", "/static/absent.js"):
        headers = http.get(path).headers
        policy = headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy
        assert headers["X-Content-Type-Options"] == "nosniff"
        assert headers["Cache-Control"] == "no-store"


@pytest.mark.parametrize("token", ["t0ken", None])
def test_openapi_says_which_routes_need_the_token(service, token):
    reply = service(token=token).http.get(
        "/openapi.json", headers={"Authorization": "Bearer t0ken"}
    )
    openapi = reply.json()
    assert openapi["components"]["securitySchemes"]["token"]["scheme"] == "bearer"
    model, probe = (openapi["paths"][path]["get"] for path in ("/model", "/healthz"))
    assert (model["security"], probe["security"]) == ([{"token": []}] if token else [], [])
    assert ("401" if token else "403") in model["responses"]


def test_without_a_token_only_local_pages_and_programs_are_answered(service):
    front = service()
    for headers in [
        {"Host": "rebound.example"},
        {"Host": "127.0.0.1.example"},
        {"Host": "localhost.example:8000"},
        {"Host": "[::1"},
        {"Origin": "https://site.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ]:
        assert front.http.post("/score", headers=headers).status_code == 403, headers
    for headers in [{}, {"Host": "LocalHost:9"}, {"Host": "[::1]:9"}, {"Origin": front.url}]:
        assert front.http.post("/score", headers=headers).status_code == 200, headers


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "oddflow.example"])
@pytest.mark.parametrize("token", [None, " \n"])
def test_any_address_but_loopback_needs_a_token(host, token):
    with pytest.raises(SettingsError, match="needs a token"):
        Listener.bind(host, 0, token)


def test_a_port_in_use_is_named(service):
    port = int(service().url.rpartition(":")[2])
    with pytest.raises(SettingsError, match=f"port {port}: Address already in use"):
        Listener.bind("127.0.0.1", port, None)
