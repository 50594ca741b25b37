"""Which addresses of a column lie in a subnet."""

from __future__ import annotations

from collections.abc import Sequence

import polars as pl

from oddflow.addresses import Network, address_key, key_range


def in_networks(addresses: pl.Expr, networks: Sequence[Network]) -> pl.Expr:
    """False for a null."""
    ranges = [key_range(network) for network in networks]

    def inside(column: pl.Series) -> pl.Series:
        distinct = column.drop_nulls().unique()
        keys = pl.Series([address_key(text) for text in distinct.to_list()], dtype=pl.Binary)
        within = [pl.lit(keys).is_between(pl.lit(low), pl.lit(high)) for low, high in ranges]
        found = pl.select(pl.any_horizontal(False, *within)).to_series()
        return column.is_in(distinct.filter(found).implode()).fill_null(False)

    return addresses.map_batches(inside, pl.Boolean, is_elementwise=True)
