"""Runs bytes through a FlowStream, and checks on the way what must hold for every input."""

from dataclasses import dataclass

import numpy as np

from oddflow.traffic.heads import FINAL, HEAD_PACKETS, PROVISIONAL, REVISED, Heads, first_seen
from oddflow.traffic.options import TrafficOptions
from oddflow.traffic.records import flow_records
from oddflow.traffic.stream import FlowStream, Summary
from tests.packets import RAW, START, pcap
from tests.packets import read as read_heads


@dataclass
class Result:
    heads: Heads
    summary: Summary

    @property
    def records(self):
        return flow_records(self.heads.flows)

    @property
    def sizes(self):
        return self.heads.flows["packets"].tolist()

    @property
    def data(self):
        return self.heads.data.tobytes()

    def column(self, name, flow=0):
        return self.heads.packets[name][flow, : self.sizes[flow]].tolist()

    def finals(self):
        """Every byte of each final head and window, in an order that does not depend on time."""
        heads = self.heads.where(self.heads.flows["stage"] != PROVISIONAL)
        heads = heads.take(np.lexsort([heads.flows["window"], heads.flows["flow_id"]]))
        heads.flows["stage"] = FINAL
        columns = [heads.flows[name].tolist() for name in heads.flows.dtype.names]
        return columns, heads.packets.tolist(), heads.data.tobytes()

    def __eq__(self, other):
        return (
            np.array_equal(self.heads.flows, other.heads.flows)
            and np.array_equal(self.heads.packets, other.heads.packets)
            and (self.data, self.summary) == (other.data, other.summary)
        )


def read(*chunks, **options):
    return checked(*read_heads(*chunks, **options))


def read_on_tap(events, link_type=RAW, **options):
    """Events are pairs of seconds and a frame, or of seconds and None where only time passes."""
    stream = FlowStream(TrafficOptions(provisional_seconds=2, **options))
    batches = list(stream.feed(pcap([], link_type)))
    for seconds, frame in events:
        if frame is None:
            batches += stream.advance(START * 10**9 + round(seconds * 10**9))
        else:
            batches += stream.feed(pcap([(seconds, frame)])[24:])
    return checked(Heads.concat([*batches, *stream.finish()]), stream.summary())


def checked(heads, summary):
    assert summary.packets == summary.packets_in_flows + sum(summary.skipped.values())
    flows = heads.flows
    assert summary.flows + summary.windows + summary.provisional_heads == len(heads)
    assert summary.flows == summary.opened_flows == len(set(flows["flow_id"].tolist()))
    assert summary.flows == first_seen(flows).sum()
    assert len(set(flows[["flow_id", "window", "stage"]].tolist())) == len(heads)
    early, revised = (flows["flow_id"][flows["stage"] == stage] for stage in (PROVISIONAL, REVISED))
    assert sorted(early.tolist()) == sorted(revised.tolist())
    assert (flows["packets"][flows["window"] > 0] == HEAD_PACKETS).all()
    assert (heads.flows["flow_id"] < 2**53).all()
    packets = heads.packets
    assert heads.offsets[-1] == len(heads.data)
    assert ((packets["length"] > 0).sum(axis=1) == heads.flows["packets"]).all()
    assert (packets["stored"] <= packets["length"]).all()
    assert (packets["transport_at"] <= packets["payload_at"]).all()
    assert (packets["payload_at"].astype(int) + packets["payload"] == packets["length"]).all()
    return Result(heads, summary)
