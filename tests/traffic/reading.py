"""Runs bytes through a FlowStream, and checks on the way what must hold for every input."""

from dataclasses import dataclass

import numpy as np

from oddflow.traffic.heads import HEAD_PACKETS, Heads, first_seen
from oddflow.traffic.records import flow_records
from oddflow.traffic.stream import Summary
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

    def __eq__(self, other):
        return (
            np.array_equal(self.heads.flows, other.heads.flows)
            and np.array_equal(self.heads.packets, other.heads.packets)
            and (self.data, self.summary) == (other.data, other.summary)
        )


def read(*chunks, **options):
    heads, summary = read_heads(*chunks, **options)
    assert summary.packets == summary.packets_in_flows + sum(summary.skipped.values())
    flows = heads.flows
    assert summary.flows + summary.windows + summary.provisional_heads == len(heads)
    assert summary.flows == summary.opened_flows == len(set(flows["flow_id"].tolist()))
    assert summary.flows == first_seen(flows).sum()
    assert len(set(flows[["flow_id", "window", "stage"]].tolist())) == len(heads)
    assert (flows["packets"][flows["window"] > 0] == HEAD_PACKETS).all()
    assert (heads.flows["flow_id"] < 2**53).all()
    packets = heads.packets
    assert heads.offsets[-1] == len(heads.data)
    assert ((packets["length"] > 0).sum(axis=1) == heads.flows["packets"]).all()
    assert (packets["stored"] <= packets["length"]).all()
    assert (packets["transport_at"] <= packets["payload_at"]).all()
    assert (packets["payload_at"].astype(int) + packets["payload"] == packets["length"]).all()
    return Result(heads, summary)
