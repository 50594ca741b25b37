"""What holds for any mix of packets, pauses and limits."""

from hypothesis import given, settings
from hypothesis import strategies as st

from oddflow.traffic.heads import PROVISIONAL, first_seen
from tests.traffic.reading import read, read_on_tap
from tests.traffic.shorthand import START, pcap, tcp, udp

FLAGS = ["S", "SA", "A", "PA", "FA", "R", None]  # None stands for UDP


def packet(flags, port, reply, size):
    if flags is None:
        return udp(bytes(size), sport=port, reply=reply)
    return tcp(flags, bytes(size * (flags == "PA")), sport=port, reply=reply)


packets = st.builds(
    packet,
    st.sampled_from(FLAGS),
    st.integers(2000, 2002),
    st.booleans(),
    st.sampled_from([1, 200]),
)
pauses = st.sampled_from([0, 0, 0.001, 0.7, 2.1, 59, 125])
bursts = st.lists(st.tuples(pauses, packets, st.sampled_from([1, 1, 3, 21])), max_size=25)
limits = st.fixed_dictionaries(
    {"max_flows": st.sampled_from([1, 3, 99]), "pool_bytes": st.sampled_from([1, 2000, 10**6])}
)


def timed(bursts):
    now, frames = 0, []
    for pause, frame, count in bursts:
        now = round(now + pause, 3)
        frames += [(now, frame)] * count
    return frames


@settings(max_examples=150)
@given(bursts, limits, st.integers(1, 500))
def test_neither_cuts_nor_provisional_heads_change_a_final_one(bursts, limits, size):
    capture = pcap(timed(bursts))
    early = read(capture, provisional_seconds=2, **limits)
    assert early.finals() == read(capture, **limits).finals()
    chunks = [capture[at : at + size] for at in range(0, len(capture), size)]
    assert early == read(*chunks, provisional_seconds=2, batch_flows=2, **limits)


@settings(max_examples=150)
@given(bursts, st.sampled_from([0.5, 7, 1000]))
def test_a_tap_gives_the_final_heads_that_a_file_gives(bursts, period):
    frames, events, now = timed(bursts), [], 0
    for seconds, frame in frames:
        for _ in range(min(int((seconds - now) / period), 30)):
            now += period
            events.append((now, None))
        events.append((seconds, frame))
        now = seconds
    assert read_on_tap(events).finals() == read(pcap(frames)).finals()


@settings(max_examples=150)
@given(bursts)
def test_the_first_head_of_a_flow_has_the_packets_of_its_first_two_seconds(bursts):
    result = read(pcap(timed(bursts)), provisional_seconds=2)
    flows, times = result.heads.flows, result.heads.packets["time_ns"]
    assert ((times.max(1, initial=0) - flows["start_ns"])[first_seen(flows)] < 2e9).all()
    for row in (flows["stage"] == PROVISIONAL).nonzero()[0]:
        same = (flows["flow_id"] == flows["flow_id"][row]) & (flows["window"] == 0)
        first, final = same.nonzero()[0]
        assert first == row
        in_time = [at for at in result.column("time_ns", final) if at < times[row, 0] + 2 * 10**9]
        assert result.column("time_ns", row) == in_time


@settings(max_examples=100)
@given(st.lists(st.tuples(st.integers(0, 400), st.none() | packets), max_size=60), limits)
def test_the_books_balance_whatever_the_clock_does(events, limits):
    result = read_on_tap(events, **limits)
    assert result.summary.packets == sum(frame is not None for _, frame in events)
    assert (result.heads.flows["start_ns"] >= START * 10**9).all()
