"""A column of addresses: their keys, and which of them lie in a subnet."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from oddflow.addresses import ON_THE_LINK, HomeNet, Network, address_key, key_range

KEY_BYTES = 17


def key_bytes(addresses: pl.Series) -> NDArray[np.uint8]:
    """A row for each `address_key`. Polars reads IPv4, so other threads can run meanwhile."""
    octets = addresses.str.split_exact(".", 3).struct.unnest().cast(pl.UInt8, strict=False)
    keys = np.zeros((len(addresses), KEY_BYTES), np.uint8)
    keys[:, 0], keys[:, 1:5] = 4, octets.fill_null(0).to_numpy()
    long = addresses.str.contains(":", literal=True).arg_true()
    packed = b"".join(map(address_key, addresses[long].to_list()))
    keys[long.to_numpy()] = np.frombuffer(packed, np.uint8).reshape(-1, KEY_BYTES)
    return keys


def address_keys(addresses: pl.Series) -> pl.Series:
    return pl.Series("key", key_bytes(addresses)).cast(pl.List(pl.UInt8)).cast(pl.Binary)


def in_networks(addresses: pl.Expr, networks: Sequence[Network]) -> pl.Expr:
    """False for a null."""
    return _test(addresses, networks, (), ())


def at_home(addresses: pl.Expr, home: HomeNet) -> pl.Expr:
    return _test(addresses, home.inside, home.outside, ON_THE_LINK)


def _test(addresses: pl.Expr, *lists: Sequence[Network]) -> pl.Expr:
    """In the first list and not in the second, or else in the third."""
    key = pl.col("key")
    inside, excluded, always = (
        pl.any_horizontal(
            key.is_null(),
            *(key.is_between(pl.lit(low), pl.lit(high)) for low, high in map(key_range, networks)),
        )
        for networks in lists
    )

    def test(column: pl.Series) -> pl.Series:
        distinct = column.drop_nulls().unique()
        found = address_keys(distinct).to_frame().select(inside & ~excluded | always).to_series()
        return column.is_in(distinct.filter(found).implode()).fill_null(False)

    return addresses.map_batches(test, pl.Boolean, is_elementwise=True)
