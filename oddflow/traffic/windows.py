"""Which packets of a long flow make its later windows.

A window is HEAD_PACKETS packets in a row that carry data. Bare ACKs and keep-alives are passed
over: they would fill half of it, in an order that the timing of the moment decides. Only a full
window comes out, so the end of a flow or of a capture never makes an odd one.
"""

from oddflow.traffic.conversation import is_keep_alive, protocol
from oddflow.traffic.jit import Record, inline
from oddflow.traffic.protocols import TCP

BEFORE_FIRST = 12  # packets: the head, and the rest of a handshake
FIRST_GAP, GAP_SHIFT = 48, 2  # packets between windows: 48, 192, 768 and so on
COUNTED_GAPS = 6  # after so many, time alone starts a window
NEVER = LAST_WINDOW = 0xFFFF
BEAT_SHIFT, MINUTE = 30, 55  # 55 beats of 2**30 ns are just under a minute


@inline
def begin(flow: Record, time_ns: int, wanted: bool) -> None:
    """At a flow's first packet."""
    flow.window, flow.gap = 0, BEFORE_FIRST - 1 if wanted else NEVER
    flow.phase = (time_ns >> BEAT_SHIFT) % MINUTE


@inline
def keeps(flow: Record, packet: Record) -> bool:
    """Whether a later packet belongs in the head or a window. The flow has not followed it yet."""
    if flow.first_cell and not flow.window:
        flow.gap -= flow.gap != NEVER
        return True
    beat, last_beat = packet.time_ns >> BEAT_SHIFT, flow.last_ns >> BEAT_SHIFT
    if beat > last_beat and flow.window and beat - (beat - flow.phase) % MINUTE > last_beat:
        flow.gap = 0  # the flow is another minute old
    if protocol(flow) == TCP and (
        packet.length == packet.payload_at or is_keep_alive(flow, packet)
    ):
        return False
    if flow.first_cell:
        return True
    if flow.gap:
        flow.gap -= flow.gap != NEVER
        return False
    flow.gap = FIRST_GAP << GAP_SHIFT * flow.window if flow.window < COUNTED_GAPS else NEVER
    # The numbers last for 44 days. Starting again keeps them apart, as stopping at the last cannot.
    flow.window = flow.window + 1 if flow.window < LAST_WINDOW else COUNTED_GAPS + 1
    flow.packets = 0
    return True
