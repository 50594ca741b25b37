"""Which device has an address, by its DHCP leases, so that a new lease is no news.

A device is called by the first address that it was seen with. It is then the same before and after
its first lease is seen, and a host that never asks for a lease is simply its address.
"""

from __future__ import annotations

import polars as pl
from cachetools import LRUCache

MAX_DEVICES = 1 << 16
SCHEMA = pl.Schema(dict.fromkeys(("mac", "device", "ip", "name"), pl.String()))


class Devices:
    def __init__(self, leases: pl.DataFrame | None = None) -> None:
        """`leases` is what `to_frame` gave."""
        self._leases: LRUCache[str, tuple[str, str]] = LRUCache(MAX_DEVICES)  # MAC: device, address
        self._names: LRUCache[str, str | None] = LRUCache(MAX_DEVICES)  # of every leased device
        self._holders: LRUCache[str, str] = LRUCache(MAX_DEVICES)  # address: another device
        for mac, device, ip, name in () if leases is None else leases.iter_rows():
            self._assign(mac, device, ip, name)

    def to_frame(self) -> pl.DataFrame:
        rows = [(mac, *held, self._names.get(held[0])) for mac, held in self._leases.items()]
        return pl.DataFrame(rows, SCHEMA, orient="row")

    def name(self, device: str) -> str | None:
        return self._names.get(device)

    def at(self, ip: str) -> str:
        return self._holders.get(ip, ip)

    def identify(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Adds `client` and `server`, the devices at a flow's two ends at its time."""
        changes = [(-1, ip, device) for ip, device in self._holders.items()]
        rows = rows.with_row_index("row").cast({"row": pl.Int64})
        leases = rows.select("row", "lease_mac", "lease_ip", "lease_name")
        for row, mac, ip, name in leases.drop_nulls(["lease_mac", "lease_ip"]).iter_rows():
            device = self._leases[mac][0] if mac in self._leases else ip
            if mac not in self._leases and ip in self._names:  # another device is called that
                device = mac
            if self.at(ip) != device:
                changes.append((row, ip, device))
            self._assign(mac, device, ip, name or self._names.get(device))
        for role, end in (("client", "src_ip"), ("server", "dest_ip")):
            if changes:
                holders = pl.DataFrame(changes, ["row", end, role], orient="row")
                rows = rows.join_asof(holders, on="row", by=end, check_sortedness=False)
            rows = rows.with_columns(pl.coalesce(role if changes else end, end).alias(role))
        return rows.drop("row")

    def _assign(self, mac: str, device: str, ip: str, name: str | None) -> None:
        self._leases[mac], self._names[device] = (device, ip), name
        if device == ip:
            self._holders.pop(ip, None)
        else:
            self._holders[ip] = device
