import numpy as np

from oddflow.models.cache import ScoreCache, fingerprints


def test_rows_that_differ_anywhere_have_different_keys():
    tokens = np.concatenate([np.eye(256), 2 * np.eye(256), np.zeros((2, 256))]).astype(np.int16)
    keys = fingerprints(tokens)
    assert len(set(keys.tolist())) == 513
    assert keys[-1] == keys[-2]


def test_each_distinct_key_is_computed_once():
    cache, asked = ScoreCache(1), []

    def fetch(*keys):
        keys = np.array(keys, np.uint64)

        def compute(rows):
            asked.extend(keys[rows].tolist())
            return keys[rows, None].astype(np.float32)

        return cache.fetch(keys, compute)[:, 0].tolist()

    assert fetch(5, 3, 5, 5) == [5, 3, 5, 5]
    assert fetch(7, 3) == [7, 3]
    assert asked == [3, 5, 7]


def test_a_cache_far_too_small_still_answers_rightly():
    cache, rng = ScoreCache(1, slots=4), np.random.default_rng(0)
    for keys in 2 * rng.integers(0, 20, (50, 10), np.uint64) + 1:
        scores = cache.fetch(keys, lambda rows, keys=keys: keys[rows, None].astype(np.float32))
        assert scores[:, 0].tolist() == keys.tolist()
