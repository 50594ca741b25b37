import polars as pl
import pytest

from oddflow.incidents.rules import Rule, first_matches, parse_rules
from oddflow.records import complete
from oddflow.settings import SettingsError

CLEAN = """\
# The scanner, and backups
src_ip=10.9.0.0/24 # our scanner
dest_ip=2001:db8::5 dest_port=8000-8099 proto=TCP expires=2030-01-01T18:00
ip=10.0.0.7
detector=fan_out dest_port=445
domain=xn--bcher-kva.example comment="ticket#12" dest_port=22
"""
AS_TYPED = """\r
  # The scanner, and backups\r
\tSRC = 10.9.0.77/24   #   our scanner \r
Dest-IP: "2001:DB8::5/128", Port: 8000:8099; protocol\u00a0tcp expires 2030-01-01 19:00+01:00\r
; src_ip=10.0.0.0/8\r
// port=53\r
10.0.0.7,\r
\r
--detector=Fan-Out port=445
Domain=*.B\u00fccher.example. comment=ticket#12 port=22"""
FLOWS = {
    "web": ("10.0.0.66", "203.0.113.9", 6, 443, "cdn.example.com"),
    "dns": ("10.0.0.66", "10.0.0.53", 17, 53, "example.com"),
    "ping": ("10.0.0.66", "10.0.0.20", 1, 0, None),
    "inbound": ("203.0.113.9", "10.0.0.66", 6, 22, "badexample.com"),
    "six": ("a00:42::", "a00:a::", 6, 443, None),  # its bytes begin as 10.0.0.66's do
    "scan": ("10.0.0.5", None, None, None, None),
}
_COLUMNS = "src_ip", "dest_ip", "proto", "dest_port", "name"
FRAME = complete(pl.DataFrame(list(FLOWS.values()), _COLUMNS, orient="row")).with_columns(
    detector=pl.lit("beacon")
)


def test_a_file_as_typed_reads_like_a_clean_one():
    rules = parse_rules(CLEAN)
    assert parse_rules(AS_TYPED) == rules and len(rules) == 5
    assert [Rule.of(rule.fields()) for rule in rules] == rules
    assert rules[1].fields() == {
        **dict.fromkeys(["ip", "src_ip", "domain", "detector"]),
        "dest_ip": "2001:db8::5",
        "dest_port": "8000-8099",
        "proto": "TCP",
        "comment": "",
        "expires": "2030-01-01T18:00:00+00:00",
    }
    assert (rules[0].comment, rules[2].fields()["ip"]) == ("our scanner", "10.0.0.7")


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("src=10.0.0.300", "not an address"),
        ("10.9.0.4/2", "all of 0.0.0.0/2"),
        ("10.9.0.4/0.0.0.0", "all of 0.0.0.0/0"),
        ("2001:db8::5/12", "all of 2000::/12"),
        ("port=80,443", "one value"),
        ("port=70000", "not a port"),
        ("10.0.0.1 10.0.0.2", "twice"),
        ("port=", "no value"),
        ("expires=2030-01-01 # all", "at least one"),
        ("port=1 expires=7d", "not a time"),
        ("port=1 expires=01/02/2030", "not a time"),
        ("proto=icmp port=8", "no ports"),
        ("detector=snort", "not one of"),
        ("domain=https://example.com/a", "not a domain"),
        ("domain=10.0.0.1", "not a domain"),
        ("domain=*", "not a domain"),
        ("src=10.9.0.4 comment=ticket #12 port=22", "hides the rest"),
        ("src=10.9.0.4\n    port=22 proto=tcp", "rule above"),
        ("src=10.9.0.4 port=80\n# and\n\n\tport=443", "rule above"),
        ("src=10.9.0.4, # scanner\nport=22", "rule above"),
        ("src = 10.9.0.4\nproto = tcp", "rule above"),
        ("proto = udp\nsrc = 10.9.0.4", "rule above"),
    ],
)
def test_a_line_that_is_wrong_or_unclear_is_named(lines, cause):
    with pytest.raises(SettingsError, match=f"line {3 + lines.count(chr(10))}: .*{cause}"):
        parse_rules(f"port=1\n\n{lines}\n")


def test_a_list_may_be_indented_unevenly_and_have_commas():
    assert len(parse_rules("10.0.0.1,\n   10.0.0.2,\n10.0.0.3\n\nproto=udp")) == 4


@pytest.mark.parametrize(
    ("fields", "hidden"),
    [
        ({"src_ip": "10.0.0.64/26"}, "web dns ping"),
        ({"dest_ip": "10.0.0.0/8"}, "dns ping inbound"),
        ({"ip": "203.0.113.0/24"}, "web inbound"),
        ({"ip": "0.0.0.0/0"}, "web dns ping inbound scan"),
        ({"ip": "a00::/8"}, "six"),
        ({"dest_port": "0-53"}, "dns inbound"),
        ({"proto": "icmp"}, "ping"),
        ({"domain": "Example.com"}, "web dns"),
        ({"src_ip": "10.0.0.66", "proto": "tcp", "dest_port": 443}, "web"),
        ({"detector": "beacon"}, "web dns ping inbound six scan"),
    ],
)
def test_a_rule_matches_what_has_all_its_fields(fields, hidden):
    rule, expected = Rule.of(fields), [name in hidden.split() for name in FLOWS]
    assert FRAME.select(rule.matches()).to_series().to_list() == expected
    assert first_matches([rule], FRAME).is_not_null().to_list() == expected


def test_a_row_goes_to_the_first_rule_for_its_detector():
    rules = parse_rules("port=443 detector=rate\nport=9\nport=53\ndomain=example.com")
    assert first_matches(rules, FRAME).to_list() == [rules[3].id, rules[2].id, *[None] * 4]
    assert first_matches([], FRAME).to_list() == [None] * 6
    assert first_matches(rules, FRAME.clear()).to_list() == []


@pytest.mark.parametrize(
    ("detector", "covered"), [("rate", [True, True, False]), ("guessing", [False, True, False])]
)
def test_a_rule_for_rate_covers_guessing_too(detector, covered):
    rows = FRAME.head(3).with_columns(detector=pl.Series(["rate", "guessing", "upload"]))
    assert first_matches([Rule.of({"detector": detector})], rows).is_not_null().to_list() == covered
