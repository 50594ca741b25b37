"""JA4, FoxIO's fingerprint of a TLS client. Its specification is under the BSD 3-Clause licence."""

from hashlib import sha256

from oddflow.traffic.jit import Record
from oddflow.traffic.names.tls import ALPN, SERVER_NAME

SIZE = 36
_VERSIONS = {0x304: "13", 0x303: "12", 0x302: "11", 0x301: "10", 0x300: "s3", 0x002: "s2"}


def ja4(hello: Record, over_quic: bool) -> bytes:
    """The fingerprint of a `tls.HELLO`."""
    ciphers, extensions, signatures = (
        values[:count].tolist()
        for values, count in zip(hello["lists"], hello["counts"], strict=True)
    )
    hashed = _listed(sorted(kind for kind in extensions if kind not in (SERVER_NAME, ALPN)))
    if hashed and signatures:
        hashed += f"_{_listed(signatures)}"
    return (
        f"{'q' if over_quic else 't'}{_VERSIONS.get(int(hello['version']), '00')}"
        f"{'d' if SERVER_NAME in extensions else 'i'}"
        f"{min(len(ciphers), 99):02}{min(len(extensions), 99):02}{_alpn(int(hello['alpn']))}"
        f"_{_hash(_listed(sorted(ciphers)))}_{_hash(hashed)}"
    ).encode()


def _listed(values: list[int]) -> str:
    return ",".join(f"{value:04x}" for value in values)


def _hash(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:12] if text else "0" * 12


def _alpn(ends: int) -> str:
    if ends < 0:
        return "00"
    pair = ends.to_bytes(2)
    return pair.decode() if pair.isalnum() else pair.hex()[::3]
