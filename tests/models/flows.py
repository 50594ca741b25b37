"""Flows for the models' tests."""

from functools import cache, partial

from oddflow.captures import CaptureReader
from oddflow.traffic.heads import Heads
from oddflow.traffic.options import TrafficOptions
from tests import packets
from tests.conftest import ROOT

NORMAL, SUSPECT = (ROOT / "samples" / f"{name}.pcap.gz" for name in ("normal", "suspect"))
ODD_HOST = "192.0.2.66"
OPTIONS = TrafficOptions(snap_bytes=1600, windows=False)


heads_of = partial(packets.heads_of, snap_bytes=OPTIONS.snap_bytes)


@cache
def read(path):
    return Heads.concat(list(CaptureReader([path], OPTIONS)))
