import numpy as np
import pytest

from oddflow.models.encoding import grid
from oddflow.traffic.names.credentials import mask_credentials
from tests import openings as o
from tests.packets import heads_of
from tests.traffic.shorthand import connection, udp

SECRET, KEPT = b"Tr0ub4dor", b"kept"


def request(target=b"/", header=b"Accept: */*", body=b""):
    return [b"POST %b HTTP/1.1\r\n%b\r\nHost: kept\r\n\r\n%b" % (target, header, body)]


# A port, and what each side sends in turn.
OVER_TCP = {
    "basic": (80, request(header=b"Authorization: Basic " + SECRET)),
    "cookie": (80, request(header=b"cookie: a=1; b=" + SECRET)),
    "api key": (80, request(header=b"X-Api-Key: " + SECRET)),
    "url token": (80, request(b"/?token=" + SECRET + b"&page=2")),
    "url login": (80, request(b"http://ann:" + SECRET + b"@a.example/")),
    "form": (80, request(body=b"user=ann&password=" + SECRET)),
    "json": (80, request(body=b'{"password": "a \\" ' + SECRET + b'"}')),
    "set-cookie": (80, [*request(), b"HTTP/1.1 200 OK\r\nSet-Cookie: id=" + SECRET + b"\r\n"]),
    "redis": (6379, [b"*2\r\n$4\r\nAUTH\r\n$9\r\n" + SECRET + b"\r\n", b"+OK kept\r\n"]),
    "inline redis": (6379, [b"AUTH " + SECRET + b"\r\n", b"+OK kept\r\n"]),
    "ftp": (21, [b"USER kept\r\n", b"331 Go on\r\n", b"PASS " + SECRET + b"\r\n"]),
    "imap": (143, [b"a1 LOGIN ann " + SECRET + b"\r\n", b"a1 OK kept\r\n"]),
    "smtp": (25, [b"EHLO kept\r\n", b"334 UGFzc3dvcmQ6\r\n", SECRET + b"\r\n"]),
    "telnet": (23, [b"kept\r\n", b"Password: ", SECRET + b"\r\n"]),
    "mqtt": (1883, [b"\x10\x20\0\4MQTT\4\xc2\0\x3c\0\0\0\3ann\0\x09" + SECRET, KEPT]),
    "ldap": (389, [b"\x30\x19\2\1\1\x60\x14\2\1\3\4\4kept\x80\x09" + SECRET]),
    "postgres": (5432, [b"\0\0\0\x13\0\3\0\0user\0kept\0\0", b"R", b"p\0\0\0\x0e" + SECRET]),
    "ntlm": (445, [b"\0\0\0\x44\xfeSMBkeptNTLMSSP\0\3\0\0\0" + SECRET]),
}
FLOWS = {name: connection(talk, dport=port) for name, (port, talk) in OVER_TCP.items()}
FLOWS["snmp"] = [udp(b"\x30\x26\2\1\1\4\x09" + SECRET + b"\xa0\x19kept", dport=161)]


@pytest.mark.parametrize("name", FLOWS)
def test_a_credential_is_masked_and_no_score_changes(name):
    heads = heads_of(FLOWS[name])
    masked = mask_credentials(heads)
    assert SECRET in heads.data.tobytes() and len(masked.data) == len(heads.data)
    assert SECRET[:4] not in masked.data.tobytes() and SECRET[-4:] not in masked.data.tobytes()
    assert KEPT in masked.data.tobytes()
    np.testing.assert_array_equal(grid.encode(masked), grid.encode(heads))
    np.testing.assert_array_equal(mask_credentials(masked).data, masked.data)


@pytest.mark.parametrize("name", FLOWS)
def test_no_field_of_the_grid_depends_on_a_credentials_letters(name):
    other = [frame.replace(SECRET, b"zZ9qqXw1y") for frame in FLOWS[name]]
    np.testing.assert_array_equal(*(grid.measure(heads_of(each)) for each in (FLOWS[name], other)))


def test_a_cookie_is_masked_where_it_goes_on_in_the_next_segment():
    [stream] = request(header=b"Cookie: id=" + SECRET * 2)
    heads = heads_of(o.segments(o.cut(stream, [stream.index(SECRET) + 4]), dest_port=80))
    assert SECRET[4:] not in mask_credentials(heads).data.tobytes()


def test_other_traffic_is_stored_as_it_was():
    frames = [udp(o.dns_query(b"token.example")), *connection(request(b"/search?q=pass"))]
    heads = heads_of([*frames, *connection([o.client_hello(b"auth.example")], dport=443)])
    np.testing.assert_array_equal(mask_credentials(heads).data, heads.data)
