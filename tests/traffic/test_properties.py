"""What holds for any mix of packets, pauses and limits."""

from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.packets import read as read_heads
from tests.traffic.reading import read, read_on_tap
from tests.traffic.shorthand import START, pcap, tcp, udp

# Shrinking a failure of these takes minutes.
QUICK = settings(max_examples=60, phases=[Phase.generate])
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
pauses = st.sampled_from([0, 0, 0.001, 0.7, 2.1, 6, 59, 125, 8000])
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


@QUICK
@given(bursts, limits, st.integers(1, 500))
def test_no_cut_changes_a_head_or_a_record(bursts, limits, size):
    capture = pcap(timed(bursts))
    chunks = [capture[at : at + size] for at in range(0, len(capture), size)]
    whole = read(capture, **limits)
    assert whole == read(*chunks, batch_flows=2, **limits)
    heads, _ = read_heads(capture, **limits)  # without records
    assert sorted(heads.flows["packets"].tolist()) == sorted(whole.sizes)


@QUICK
@given(bursts, st.sampled_from([0.5, 7, 1000]))
def test_a_tap_gives_the_heads_and_records_that_a_file_gives(bursts, period):
    frames, events, now = timed(bursts), [], 0
    for seconds, frame in frames:
        for _ in range(min(int((seconds - now) / period), 30)):
            now += period
            events.append((now, None))
        events.append((seconds, frame))
        now = seconds
    assert read_on_tap(events) == read(pcap(frames))


@QUICK
@given(bursts)
def test_a_head_has_only_packets_of_its_first_two_seconds(bursts):
    heads = read(pcap(timed(bursts))).heads
    age_ns = heads.packets["time_ns"].max(1, initial=0) - heads.flows["start_ns"]
    assert (age_ns[heads.flows["window"] == 0] < 2e9).all()


@QUICK
@given(st.lists(st.tuples(st.integers(0, 400), st.none() | packets), max_size=60), limits)
def test_every_packet_is_counted_once_whatever_the_clock_does(events, limits):
    result = read_on_tap(events, **limits)
    assert result.summary.packets == sum(frame is not None for _, frame in events)
    assert (result.heads.flows["start_ns"] >= START * 10**9).all()
