"""Giving flows what other lines of the logs say of them: names, rcodes and leases."""

from collections.abc import Iterator

import polars as pl

from oddflow.logs.columns import DETAILS, address

MAX_DETAILS = 1 << 19  # that wait for their flows to end; the oldest go first
MAX_ANSWERS = 1 << 18
ANSWER_LIFE_NS = 86_400 * 10**9
# Suricata may log a flow's last transaction only when the flow times out.
LATE_NS = 60 * 10**9

_DNS = "dns", "mdns", "llmnr"  # whose name is the question, or nothing
_LEASE = ["lease_ip", "lease_mac", "lease_name"]


class Namer:
    """Takes batches of flows in the order of their ends. `details` are in order of time too."""

    def __init__(self, details: Iterator[pl.DataFrame]) -> None:
        self._details = details
        self._read_to = -1
        nothing = DETAILS.to_frame()
        self._waiting, self._answers = nothing.drop("client", "answers"), _answers(nothing)

    def name(self, flows: pl.DataFrame) -> pl.DataFrame:
        found = [self._take_waiting(flows)]
        while self._read_to <= flows["time_ns"][-1] + LATE_NS:
            if (details := next(self._details, None)) is None:
                break
            self._read_to = details["time_ns"][-1]
            self._add(details)
            found.append(self._take_waiting(flows))
        if self._read_to < 0:
            return flows
        return self._with_resolved(_with_own(flows, pl.concat(found)))

    def _add(self, details: pl.DataFrame) -> None:
        waiting = pl.concat([self._waiting, details.drop("client", "answers")])
        self._waiting = waiting.tail(MAX_DETAILS)
        self._answers = pl.concat([self._answers, _answers(details)])
        if len(self._answers) > MAX_ANSWERS:
            latest = self._answers.unique("pair", keep="last", maintain_order=True)
            recent = self._answers.tail(MAX_ANSWERS // 2)
            older = latest.filter(pl.col("time_ns") < recent["time_ns"][0])
            self._answers = pl.concat([older.tail(MAX_ANSWERS // 4), recent])

    def _take_waiting(self, flows: pl.DataFrame) -> pl.DataFrame:
        theirs = self._waiting["flow_id"].is_in(flows["flow_id"].implode())
        taken, self._waiting = self._waiting.filter(theirs), self._waiting.filter(~theirs)
        return taken

    def _with_resolved(self, flows: pl.DataFrame) -> pl.DataFrame:
        """The name that the client last resolved to the address, or else that any client did."""
        unnamed = (
            flows.with_row_index()
            .filter(pl.col("name").is_null() & ~pl.col("app_proto").is_in(_DNS).fill_null(False))
            .select("index", time_ns="start_ns", **_keys("src_ip", "dest_ip"))
            .join(self._answers, "address", "semi")
            .sort("time_ns")
        )
        answers = self._answers.join(unnamed, "address", "semi", maintain_order="left")
        for key in ("pair", "address"):
            unnamed = unnamed.join_asof(
                answers.select("time_ns", key, pl.col("name").alias(f"by_{key}")),
                on="time_ns",
                by=key,
                tolerance=ANSWER_LIFE_NS,
                check_sortedness=False,
            )
        names = unnamed.select("index", resolved=pl.coalesce("by_pair", "by_address"))
        joined = flows.with_row_index().join(names, "index", "left", maintain_order="left")
        return joined.with_columns(name=pl.coalesce("name", "resolved"))


def _keys(client: str, server: str) -> dict[str, pl.Expr]:
    return {
        "address": pl.col(server).hash(),
        "pair": pl.col(server).hash() ^ pl.col(client).hash(1),
    }


def _answers(details: pl.DataFrame) -> pl.DataFrame:
    each = details.select("time_ns", "name", "client", "answers").drop_nulls(["name", "answers"])
    addresses = each.explode("answers").with_columns(address(pl.col("answers")))
    return addresses.drop_nulls("answers").select("time_ns", "name", **_keys("client", "answers"))


def _with_own(flows: pl.DataFrame, details: pl.DataFrame) -> pl.DataFrame:
    """A flow has the first name, JA4 and rcode that were logged for it, and the last lease."""
    for columns in ["name"], ["ja4"], ["dns_rcode"], _LEASE:
        known = details.filter(pl.any_horizontal(pl.col(columns).is_not_null()))
        one_each = known.select("flow_id", *columns).unique(
            "flow_id", keep="last" if columns is _LEASE else "first"
        )
        flows = flows.join(one_each, "flow_id", "left", maintain_order="left")
    return flows
