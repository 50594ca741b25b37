"""The registered domain of a name, by the Public Suffix List."""

from __future__ import annotations

from functools import cache

import polars as pl
from publicsuffixlist import PSLFILE

_NOT_DELEGATED = ("arpa",)  # reverse lookups and home.arpa name no party on the Internet


@cache
def _rules() -> tuple[pl.Series, pl.Series, pl.Series]:
    """The list's suffixes, those below which any label is a suffix, and the exceptions to that."""
    with open(PSLFILE, encoding="utf-8") as lines:  # noqa: PTH123
        words = [line.split()[0] for line in lines if line.strip() and not line.startswith("//")]
    rules = pl.Series([word if word.isascii() else _ascii(word) for word in words])
    rules = rules.filter(~rules.str.split(".").list.last().is_in(_NOT_DELEGATED))
    wild, exceptions = (rules.filter(rules.str.starts_with(mark)) for mark in ("*.", "!"))
    return rules, wild.str.slice(2), exceptions.str.slice(1)


def _ascii(name: str) -> str:
    labels = name.split(".")
    return ".".join(p if p.isascii() else f"xn--{p.encode('punycode').decode()}" for p in labels)


def registered_domains(names: pl.Series) -> pl.Series:
    """`a.b.example.co.uk` gives `example.co.uk`. A name under an unlisted suffix, such as
    `a.corp.internal`, gives its last two labels. A single label, a reverse lookup and an address
    give null.
    """
    suffixes, wild, exceptions = (rules.implode() for rules in _rules())
    distinct = names.drop_nulls().unique().alias("name").to_frame()
    labels = pl.col("labels")
    # tails[n] has a name's last n + 1 labels. The list's longest rule has 7.
    dots = distinct.select(pl.col("name").str.count_matches(".", literal=True).max()).item() or 0
    tails = [pl.col(f"tail{count}") for count in range(min(dots, 7) + 2)]
    table = distinct.with_columns(labels=pl.col("name").str.split(".")).with_columns(
        pl.when(labels.list.len() > count)
        .then(labels.list.tail(count + 1).list.join("."))
        .alias(f"tail{count}")
        for count in range(len(tails))
    )
    domain = tails[1]
    for shorter, tail, longer in zip(tails, tails[1:], tails[2:], strict=False):
        is_suffix = tail.is_in(suffixes) | shorter.is_in(wild)
        domain = pl.when(is_suffix).then(pl.coalesce(longer, tail)).otherwise(domain)
        domain = pl.when(tail.is_in(exceptions)).then(tail).otherwise(domain)
    nameless = tails[0].is_in(_NOT_DELEGATED) | tails[0].str.contains(r"^\d+$|:")
    found = table.select(pl.when(~nameless).then(domain)).to_series()
    return names.replace_strict(distinct["name"], found, default=None, return_dtype=pl.String)
