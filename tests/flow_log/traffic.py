"""Batches for the flow log, and a log whose clock a test moves."""

import polars as pl

from oddflow.records import complete
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.bus.messages import Origin, RecordBatch
from oddflow.service.metrics import Metrics
from oddflow.service.monitor.flow_log.log import FlowLog
from oddflow.service.monitor.flow_log.options import FlowLogOptions
from oddflow.service.monitor.flow_log.search import Filter, search

START = 1_800_000_000
_USUAL = {
    "part": 0,
    "state": "closed",
    "proto": 6,
    "src_ip": "10.0.0.1",
    "src_port": 40_000,
    "dest_ip": "198.51.100.1",
    "dest_port": 443,
    "answered": True,
    "midstream": False,
    "pkts_toserver": 5,
    "pkts_toclient": 4,
    "bytes_toserver": 500,
    "bytes_toclient": 4000,
    "at": 0,
    "lasts": 1,
}


def records(origin=Origin.TAP, **columns):
    """Each column is a list or one value. `at` and `lasts` are seconds, from START."""
    rows = pl.DataFrame(_USUAL | columns)
    start = (START + pl.col("at").cast(pl.Int64)) * 10**9
    end = start + pl.col("lasts").cast(pl.Int64) * 10**9
    return RecordBatch(
        "", origin, "eth1", complete(rows.with_columns(start_ns=start, end_ns=end, time_ns=end))
    )


class Log(FlowLog):
    def __init__(self, state, now=START, **options):
        self.now, self.metrics = now, Metrics(MemoryBus())
        super().__init__(state, self.metrics, FlowLogOptions(**options), lambda: self.now)
        self.open()

    def write(self, seconds=2, **columns):
        self.add_records(records(**columns))
        self.flush()
        self.now += seconds

    def find(self, limit=1000, offset=0, **wanted):
        return self.read(lambda segments: search(segments, Filter(**wanted), limit, offset))

    def ids(self, **wanted):
        flows, total = self.find(**wanted)
        assert total == len(flows)
        return sorted(flows["flow_id"])

    def files(self):
        return sorted(self.folder.iterdir())
