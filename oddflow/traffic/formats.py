"""What a file is, by its first bytes once it is unpacked."""

import codecs
import re

from oddflow.errors import CaptureError

NOT_A_CAPTURE = "not a capture: expected pcap or pcapng, either plain, gzip, zstd, bzip2 or xz"
NEEDS_PACKETS = "this is a log, and the networks need packets; `oddflow hunt` reads logs"

_ARCHIVES = {
    "zip": re.compile(b"PK\3\4"),
    "tar": re.compile(b".{257}ustar", re.DOTALL),
    "7z": re.compile(b"7z\xbc\xaf"),
    "RAR": re.compile(b"Rar!"),
    "LZ4": re.compile(b"\x04\x22\x4d\x18"),
}
# Zeek's header, the row of names that `zeek-cut -m` writes, or a JSON line of Zeek's or Suricata's.
_LOG = re.compile(
    r"""^\#(separator|fields)\W | (^|[\t,;|])[ "]*(?i:id[._]orig_h)[ "]*[\t,;|]
    | ^[ \t]*\{.*"(ts|event_type)"\s*:""",
    re.MULTILINE | re.VERBOSE,
)
_JSON_DOCUMENT = re.compile(r'\s*[\[{].*"(ts|event_type)"\s*:', re.DOTALL)
_LOOK_BYTES = 1 << 14


class NotACaptureError(CaptureError):
    """The input does not even start like a capture."""


def text_encoding(start: bytes | memoryview) -> str:
    """PowerShell's `>` writes UTF-16, with a byte order mark."""
    return "utf-16" if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"


def archive_format(start: bytes | memoryview) -> str | None:
    return next((name for name, magic in _ARCHIVES.items() if magic.match(start)), None)


def is_log(start: bytes | memoryview) -> bool:
    """A capture of a log's download may pass too, so ask whether it is a capture first."""
    return not archive_format(start) and _LOG.search(_text(start)) is not None


def _text(start: bytes | memoryview) -> str:
    return str(start[:_LOOK_BYTES], text_encoding(start), "replace")


def not_a_capture(start: bytes | memoryview) -> NotACaptureError:
    if name := archive_format(start):
        return NotACaptureError(f"not a capture, but an archive ({name}): unpack it first")
    if is_log(start):
        return NotACaptureError(NEEDS_PACKETS)
    if _JSON_DOCUMENT.match(_text(start)):
        how = "jq -c '.[]'" if _text(start).lstrip().startswith("[") else "jq -c ."
        return NotACaptureError(f"a JSON log needs one record on each line: convert it with {how}")
    return NotACaptureError(NOT_A_CAPTURE)
