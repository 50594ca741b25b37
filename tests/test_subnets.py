import polars as pl
import pytest

from oddflow.addresses import address_key
from oddflow.subnets import address_keys


@pytest.mark.parametrize(
    "texts", [[], ["0.0.0.0"], ["255.1.20.3", "::ffff:1.2.3.4", "2001:db8::1", "10.0.0.1"]]
)
def test_a_column_has_the_keys_of_its_addresses(texts):
    assert address_keys(pl.Series(texts, dtype=pl.String)).to_list() == [*map(address_key, texts)]
