"""The kernel that walks the flow table's events, reads each flow's opening and labels its outputs.

It goes event by event, so no cut of the input can change a label. Where it needs a library, to
decrypt or to hash, it stops and says so, and takes the same event again when it is called back.
"""

from typing import NamedTuple

import numpy as np

from oddflow.traffic.events import DNS_PORT, END, HEAD, OPEN, PAYLOAD, RECORD
from oddflow.traffic.jit import Bytes, Record, Records, inline, kernel, prefetch
from oddflow.traffic.names import dhcp, dns, http, ja4, quic, reassembly, resolutions, text, tls
from oddflow.traffic.names import protocols as app
from oddflow.traffic.names.openings import OPENING_BYTES, recognise
from oddflow.traffic.protocols import TCP

DONE, NEEDS_FRAMES, NEEDS_JA4, NEEDS_MORE = range(4)  # the last is for more of a stream
# The client's stream is being joined; is read a segment at a time; has said all that is wanted.
JOINING, WATCHING, FINISHED = range(3)
NO_RCODE = -1
LOOKAHEAD = 8  # events between a prefetch and its use
_LONGEST_QUESTION = 2 + dns.HEADER + dns.MAX_NAME + 4

SLOT = np.dtype(
    [
        ("serial", "i8"),  # of its reassembly buffer, or 0
        ("lease_mac", "i8"),
        ("lease_ip", "u4"),
        ("origin", "u4"),  # the sequence number at which the joined stream starts, from its first
        ("name", "i4"),  # a kept text
        ("client", "i4"),  # another: the JA4, or the host's name in DHCP
        ("app_proto", "i1"),
        ("own_name", "i1"),
        ("stage", "i1"),
        ("rcode", "i1"),
    ],
    align=True,
)
FINGERPRINT = np.dtype([("digest", "i8"), ("ja4", "u1", ja4.SIZE)], align=True)
# With each of these go two lines of text: the name, and the slot's `client`.
RECORD_LABEL = np.dtype(
    [("lease_mac", "i8"), ("lease_ip", "u4"), ("app_proto", "u1"), ("rcode", "i1")], align=True
)
_NUMBERS = (
    *("at", "records", "line_bytes"),  # how far the kernel has come, in events and in its outputs
    *("seed", "serial", "slots", "answers", "digest"),
    # The QUIC packet in hand: its places in the data, its buffer, and its frames' size or -1.
    *("packet_at", "number_at", "packet_end", "buffer", "frames_size"),
)
STATE = np.dtype([*[(name, "i8") for name in _NUMBERS], *text.POOL_FIELDS])


class Memory(NamedTuple):
    state: Records  # one STATE
    slots: Records
    cells: Records
    resolutions: Records
    buffers: Records
    streams: Bytes
    fingerprints: Records  # a cache, by digest
    hello: Records  # one tls.HELLO
    message: Bytes  # TLS's handshake without its records, or QUIC's decrypted frames
    scratch: Bytes  # for the text of a name


@inline
def _replace(memory: Memory, handle: int, new: Bytes) -> int:
    text.release(memory.state[0], memory.cells, handle)
    return text.keep(memory.state[0], memory.cells, new)


@inline
def _set_name(memory: Memory, flow: Record, name: Bytes) -> None:
    if len(name) and not flow.own_name:
        flow.name, flow.own_name = _replace(memory, flow.name, name), True


@inline
def _ends(event: Record) -> tuple[int, int]:
    return (
        resolutions.address_key(event.src_ip, event.ip_version),
        resolutions.address_key(event.dest_ip, event.ip_version),
    )


@inline
def _seconds(event: Record) -> int:
    return int(event.time_ns // 1_000_000_000 & 0xFFFFFFFF)


@inline
def _open(memory: Memory, flow: Record, event: Record) -> None:
    flow.serial = flow.lease_mac = flow.lease_ip = flow.origin = flow.name = flow.client = 0
    flow.app_proto, flow.own_name, flow.stage, flow.rcode = app.UNKNOWN, False, JOINING, NO_RCODE
    state = memory.state[0]
    state.slots = max(state.slots, event.slot + 1)
    if state.answers:
        client, server = _ends(event)
        name = resolutions.look_up(memory.resolutions, client, server, _seconds(event))
        flow.name = text.share(memory.cells, name)


@inline
def _buffer(memory: Memory, flow: Record) -> int:
    if not reassembly.is_held(memory.buffers, flow.serial):
        memory.state[0].serial += 1
        flow.serial = memory.state[0].serial
        reassembly.begin(memory.buffers, flow.serial)
    return int(flow.serial)


@inline
def _read_dns(memory: Memory, flow: Record, event: Record, message: Bytes) -> None:
    state, at = memory.state[0], dns.question_end(message)
    question = dns.question(message, memory.scratch)
    _set_name(memory, flow, question)
    if not dns.is_reply(message) or len(message) < dns.HEADER:
        return
    if flow.rcode == NO_RCODE:
        flow.rcode = dns.rcode(message)
    if not len(question) or dns.rcode(message):
        return
    # Whatever aliases lie between, the name that the program asked for is the question's.
    client, name = _ends(event)[0 if event.from_server else 1], 0
    for _ in range(dns.answers(message)):
        address, at = dns.answer(message, at)
        if len(address):
            name = name or text.keep(state, memory.cells, question)
            key = resolutions.address_key(address, 4 if len(address) == 4 else 6)
            now = _seconds(event)
            resolutions.remember(state, memory.cells, memory.resolutions, client, key, name, now)
            state.answers += 1
        if at >= len(message):
            break
    text.release(state, memory.cells, name)


@inline
def _read_dhcp(memory: Memory, flow: Record, message: Bytes) -> None:
    flow.lease_ip = dhcp.address(message, 0 + flow.lease_ip)
    flow.lease_mac = flow.lease_mac or dhcp.mac(message)
    if not flow.client:
        flow.client = _replace(memory, 0, text.dotted(memory.scratch, dhcp.host_name(message)))


@inline
def _read_hello(memory: Memory, flow: Record, message: Bytes) -> int:
    state, hello = memory.state[0], memory.hello[0]
    _set_name(memory, flow, text.dotted(memory.scratch, tls.read_client_hello(message, hello)))
    if not tls.is_whole(message):
        return NEEDS_MORE
    state.digest = tls.digest(hello, state.seed + (flow.app_proto == app.QUIC))
    if state.digest:
        known = memory.fingerprints[(state.digest >> 1) % len(memory.fingerprints)]
        if known.digest != state.digest:
            return NEEDS_JA4
        flow.client = _replace(memory, flow.client, known.ja4[:])
    flow.stage = FINISHED
    return DONE


@inline
def _join_initials(memory: Memory, flow: Record, event: Record, data: Bytes) -> tuple[int, Bytes]:
    """Takes each Initial of a datagram. Returns the handshake so far, once all are decrypted."""
    state, stop = memory.state[0], event.at + event.size
    state.packet_at = max(state.packet_at, event.at)
    while True:
        number_at, end = quic.initial(data[state.packet_at : stop])
        if not end:
            return DONE, reassembly.joined(memory.buffers, memory.streams, flow.serial)
        serial = _buffer(memory, flow)
        if state.frames_size < 0:
            state.number_at, state.packet_end = number_at, state.packet_at + end
            state.buffer = serial % reassembly.MAX_BUFFERS
            return NEEDS_FRAMES, memory.streams[:0]
        frames, at = memory.message[: state.frames_size], 0
        while at < len(frames):
            offset, piece, at = quic.next_crypto(frames, at)
            reassembly.add(memory.buffers, memory.streams, serial, offset, piece)
        state.packet_at, state.frames_size = state.packet_end, -1


@inline
def _read(
    memory: Memory, flow: Record, event: Record, data: Bytes, stream: Bytes, size: int
) -> int:
    """`stream` is a payload or the joined start of a stream, and `size` its size on the wire."""
    over_tcp = event.proto == TCP
    if not flow.app_proto:
        ports = 0 + event.src_port, 0 + event.dest_port
        flow.app_proto = recognise(stream, size, 0 + event.proto, ports)
        if flow.app_proto in app.DNS_FORMAT or flow.app_proto == app.DHCP:
            flow.name = _replace(memory, flow.name, memory.scratch[:0])  # not the server's name
    if flow.app_proto in app.DNS_FORMAT:
        _read_dns(memory, flow, event, dns.in_stream(stream) if over_tcp else stream)
    elif flow.app_proto == app.DHCP:
        _read_dhcp(memory, flow, stream)
    elif flow.stage != FINISHED:
        message = memory.message[:0]
        if flow.app_proto == app.QUIC and not event.from_server:
            need, message = _join_initials(memory, flow, event, data)
            if need:
                return need
        elif over_tcp and tls.is_hello(stream, tls.CLIENT_HELLO):
            message = tls.handshake(stream, memory.message)
        elif flow.app_proto == app.HTTP and http.is_request(stream):
            host, is_cut = http.host(stream)
            _set_name(memory, flow, text.dotted(memory.scratch, host))
            flow.stage = FINISHED if flow.own_name else flow.stage
            return NEEDS_MORE if is_cut else DONE
        if len(message) and message[0] == tls.CLIENT_HELLO:
            return _read_hello(memory, flow, message)
    return DONE


@inline
def _is_too_short(flow: Record, event: Record, stream: Bytes) -> bool:
    awaits_question = event.dest_port == DNS_PORT and not flow.own_name
    return len(stream) < (_LONGEST_QUESTION if awaits_question else OPENING_BYTES)


@inline
def _take_payload(memory: Memory, flow: Record, event: Record, data: Bytes) -> int:
    """Most openings come whole, and are read where they lie."""
    stream = payload = data[event.at : event.at + event.size]
    size, offset = 0 + event.length, 0
    joins = event.proto == TCP and not event.from_server and flow.stage != FINISHED
    if joins:
        place = (0 + event.sequence - (0 if event.midstream else event.start)) & 0xFFFFFFFF
        if event.midstream and not flow.serial:
            flow.stage = WATCHING
        # A hello may also follow a proxy's greeting, or STARTTLS.
        if flow.stage == WATCHING or (
            place != flow.origin and tls.is_hello(payload, tls.CLIENT_HELLO)
        ):
            flow.origin, flow.serial = place, 0
        offset = (place - flow.origin) & 0xFFFFFFFF
        if offset >= reassembly.MAX_BYTES:
            return DONE
    is_joined = joins and (offset > 0 or reassembly.is_held(memory.buffers, flow.serial))
    if is_joined:
        reassembly.add(memory.buffers, memory.streams, _buffer(memory, flow), offset, payload)
        stream = reassembly.joined(memory.buffers, memory.streams, flow.serial)
        size = len(stream)
    need = _read(memory, flow, event, data, stream, size)
    if need in (NEEDS_FRAMES, NEEDS_JA4):
        return need
    if joins and flow.stage != FINISHED:
        waits = need == NEEDS_MORE or (flow.stage == JOINING and _is_too_short(flow, event, stream))
        flow.stage = JOINING if waits else WATCHING
        if waits and not is_joined:
            reassembly.add(memory.buffers, memory.streams, _buffer(memory, flow), 0, payload)
    return DONE


@inline
def _label_head(cells: Records, flow: Record, head: Record) -> None:
    head.app_proto, head.own_name = flow.app_proto, flow.own_name
    text.write(cells, flow.name, head.name, 0)
    text.write(cells, 0 if flow.app_proto == app.DHCP else flow.client, head.ja4, 0)


@inline
def _label_record(memory: Memory, flow: Record, records: Records, lines: Bytes) -> None:
    state = memory.state[0]
    record = records[state.records]
    record.app_proto, record.rcode = flow.app_proto, flow.rcode
    record.lease_ip, record.lease_mac = flow.lease_ip, flow.lease_mac
    state.records += 1
    for handle in (flow.name, flow.client):
        end = text.write(memory.cells, handle, lines, state.line_bytes)
        lines[end], state.line_bytes = text.LF, end + 1


@kernel
def label(
    memory: Memory, events: Records, data: Bytes, heads: Records, records: Records, lines: Bytes
) -> int:
    """Takes the events from `state.at`. Returns DONE, or what the event there needs."""
    state = memory.state[0]
    while state.at < len(events):
        event, ahead = events[state.at], events[min(state.at + LOOKAHEAD, len(events) - 1)]
        prefetch(memory.slots, 0 + ahead.slot)
        if ahead.kind == OPEN and state.answers:
            client, server = _ends(ahead)
            resolutions.expect(memory.resolutions, client, server)
        flow = memory.slots[event.slot]
        if event.kind == OPEN:
            _open(memory, flow, event)
        elif event.kind == PAYLOAD and flow.stage != FINISHED:
            need = _take_payload(memory, flow, event, data)
            if need:
                return need
            state.packet_at = 0
        elif event.kind == HEAD:
            _label_head(memory.cells, flow, heads[event.row])
        elif event.kind == RECORD:
            _label_record(memory, flow, records, lines)
        elif event.kind == END:
            text.release(state, memory.cells, flow.name)
            text.release(state, memory.cells, flow.client)
        state.at += 1
    return DONE
