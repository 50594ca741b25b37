"""Reads the payloads of a window, which starts in the middle of a stream.

Nothing there is an opening, so no bytes are copied but a TLS record's header. DNS and HTTP
messages are read where they prove themselves by their form.
"""

from __future__ import annotations

from oddflow.models.encoding import applications as app
from oddflow.models.encoding import fields as f
from oddflow.models.encoding.sheet import MISSING, START, STOP, VALUE, Sheet, copy_bytes, put
from oddflow.traffic.jit import Bytes, inline
from oddflow.traffic.protocols import TCP, UDP


@inline
def _read_message(sheet: Sheet, packet: int, data: Bytes, at: int, proto: int, reply: bool) -> int:
    dns_at = at + 2 * (proto == TCP)
    if reply:
        if sheet[f.APPLICATION, VALUE] == app.DNS:
            return app.DNS if app.read_dns_reply(sheet, packet, data, dns_at) else app.UNKNOWN
        return app.HTTP if app.read_http_reply(sheet, packet, data, at) else app.UNKNOWN
    if proto in (TCP, UDP) and app.read_dns(sheet, packet, data, dns_at):
        return app.DNS
    return app.HTTP if app.read_http(sheet, packet, data, at) else app.UNKNOWN


@inline
def read_payload(sheet: Sheet, packet: int, data: Bytes, at: int, proto: int, first: bool) -> bool:
    """`first` is whether this side has had no message read. Returns whether it has now."""
    row, application = packet * f.COLUMNS, app.UNKNOWN
    if app.is_tls_record(data, at):
        application, content = app.TLS, app.DENSE
        copy_bytes(sheet, row + f.LEAD, f.LEAD_BYTES, packet, data, at)
    else:
        content = app.content(data, at)
        if first:
            reply = sheet[row + f.DIRECTION, VALUE] != 0
            application = _read_message(sheet, packet, data, at, proto, reply)
    put(sheet, row + f.CONTENT, content, packet, at, min(at + app.CONTENT_BYTES, len(data)))
    if application > sheet[f.APPLICATION, VALUE]:
        put(sheet, f.APPLICATION, application, packet, at, at)
    return application in (app.DNS, app.HTTP)


@inline
def summarise(sheet: Sheet, packets: int) -> None:
    """Fields that do not depend on where in an exchange the window happens to begin."""
    put(sheet, f.PACKETS, f.WINDOW_MARK, 0, 0, 0)
    total = 0
    for side in range(2):
        position, largest = f.SERVER_CONTENT if side else f.CLIENT_CONTENT, 0
        for packet in range(packets):
            row = packet * f.COLUMNS
            if sheet[row + f.DIRECTION, VALUE] == side:
                size, content = sheet[row + f.SIZE, VALUE], sheet[row + f.CONTENT]
                total += size
                if size > largest and content[VALUE] != MISSING:
                    largest = size
                    put(sheet, position, content[VALUE], packet, content[START], content[STOP])
    put(sheet, f.MEAN_SIZE, total // max(packets, 1), 0, 0, 0)
