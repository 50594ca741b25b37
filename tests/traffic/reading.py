"""Runs bytes through a FlowStream, and checks on the way what must hold for every input."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from oddflow.records import SCHEMA
from oddflow.traffic.heads import HEAD_PACKETS, Heads
from oddflow.traffic.options import TrafficOptions
from oddflow.traffic.records import flow_records
from oddflow.traffic.stream import FlowStream, Summary
from tests.packets import RAW, START, pcap


@dataclass
class Result:
    heads: Heads
    summary: Summary
    frame: pl.DataFrame  # of flow records

    @property
    def last(self):
        """The last record of each flow, in the order of their first packets."""
        return self.frame.filter(pl.col("state") != "open").sort("start_ns", maintain_order=True)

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
        """Every byte of each head and window, in an order that does not depend on time."""
        heads = self.heads.take(
            np.lexsort([self.heads.flows["window"], self.heads.flows["flow_id"]])
        )
        columns = [heads.flows[name].tolist() for name in heads.flows.dtype.names]
        return columns, heads.packets.tolist(), heads.data.tobytes()

    def __eq__(self, other):
        return (
            np.array_equal(self.heads.flows, other.heads.flows)
            and np.array_equal(self.heads.packets, other.heads.packets)
            and (self.data, self.summary) == (other.data, other.summary)
            and self.frame.equals(other.frame)
        )


def stream_for(**options):
    """A packet that is given twice counts twice, unless the options say otherwise."""
    return FlowStream(TrafficOptions(**{"records": True, "deduplicate": False} | options))


def read(*chunks, **options):
    stream = stream_for(**options)
    return _finished(stream, [heads for chunk in chunks for heads in stream.feed(chunk)])


def read_on_tap(events, link_type=RAW, **options):
    """Events are pairs of seconds and a frame, or of seconds and None where only time passes."""
    stream = stream_for(**options)
    batches = list(stream.feed(pcap([], link_type)))
    for seconds, frame in events:
        if frame is None:
            batches += stream.advance(START * 10**9 + round(seconds * 10**9))
        else:
            batches += stream.feed(pcap([(seconds, frame)])[24:])
    return _finished(stream, batches)


def _finished(stream, batches):
    heads = Heads.concat([*batches, *stream.finish()])
    result = Result(heads, stream.summary(), stream.take_records())
    _check_heads(heads, result.summary)
    _check_records(result)
    return result


def _check_records(result):
    frame, flows = result.frame, result.heads.flows
    assert frame.schema == SCHEMA
    assert frame["time_ns"].is_sorted()
    parts, ended, packets = {}, set(), 0
    columns = "flow_id", "part", "state", "pkts_toserver", "pkts_toclient"
    for flow_id, part, state, *counts in zip(*(frame[name] for name in columns), strict=True):
        assert flow_id not in ended
        assert part == parts.get(flow_id, 0)
        parts[flow_id] = part + 1
        if state != "open":
            ended.add(flow_id)
            packets += sum(counts)
    assert ended == set(flows["flow_id"].tolist())
    assert packets == result.summary.packets_in_flows


def _check_heads(heads, summary):
    assert summary.packets == summary.packets_in_flows + sum(summary.skipped.values())
    flows = heads.flows
    assert summary.flows + summary.windows == len(heads)
    assert summary.flows == summary.opened_flows == (flows["window"] == 0).sum()
    assert len(set(flows[["flow_id", "window"]].tolist())) == len(heads)
    assert (flows["packets"][flows["window"] > 0] == HEAD_PACKETS).all()
    assert (heads.flows["flow_id"] < 2**53).all()
    packets = heads.packets
    assert heads.offsets[-1] == len(heads.data)
    assert ((packets["length"] > 0).sum(axis=1) == heads.flows["packets"]).all()
    assert (packets["stored"] <= packets["length"]).all()
    assert (packets["transport_at"] <= packets["payload_at"]).all()
    assert (packets["payload_at"].astype(int) + packets["payload"] == packets["length"]).all()
