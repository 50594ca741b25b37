"""Which addresses of a column lie in a subnet."""

from __future__ import annotations

from collections.abc import Sequence

import polars as pl

from oddflow.addresses import ON_THE_LINK, HomeNet, Network, address_key, key_range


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
        keys = pl.DataFrame({"key": list(map(address_key, distinct.to_list()))}, {"key": pl.Binary})
        found = keys.select(inside & ~excluded | always).to_series()
        return column.is_in(distinct.filter(found).implode()).fill_null(False)

    return addresses.map_batches(test, pl.Boolean, is_elementwise=True)
