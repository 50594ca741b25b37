from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from oddflow.models.cuda_graphs import GraphRunner
from tests.disenmamba.cases import MASKED, batch, network, results, small, state

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
EXAMPLES = [np.zeros(3, np.float32), np.zeros((), np.int16)]


@pytest.fixture(
    params=[
        ("cpu", False),
        pytest.param(("cuda", False), marks=[pytest.mark.gpu, needs_cuda]),
        pytest.param(("cuda", True), marks=[pytest.mark.gpu, needs_cuda]),
    ],
    ids=["cpu", "eager", "graphs"],
)
def runner(request):
    return GraphRunner(lambda x, k: (x * k[:, None], k + 1), EXAMPLES, (8, 2), *request.param)


def test_any_number_of_rows_from_several_threads(runner):
    def check(rows):
        x = np.random.default_rng(rows).random((rows, 3), np.float32)
        k = np.arange(rows, dtype=np.int16)[::-1]
        scaled, following = runner(x, k)
        np.testing.assert_array_equal(scaled, x * k[:, None], strict=True)
        np.testing.assert_array_equal(following, k + 1, strict=True)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check, [0, 1, 2, 3, 8, 9, 16, 17, 43, 1]))


@pytest.mark.parametrize("x", [np.zeros((2, 3)), np.zeros((2, 1), "f"), np.zeros((1, 3), "f")])
def test_other_shapes_and_types_are_refused(runner, x):
    with pytest.raises(ValueError, match="expected arrays of"):
        runner(x, np.zeros(2, np.int16))


@pytest.mark.gpu
@needs_cuda
def test_the_engine_runs_in_a_graph_and_padding_changes_no_result():
    from oddflow.models.disenmamba.gpu.engine import GpuEngine

    model = network(small(**MASKED))
    inputs = batch(model.config, 21)
    engine, arrays = GpuEngine(state(model), model.config), [x.numpy() for x in inputs]
    runner = GraphRunner(engine.surprise, [x[0] for x in arrays], (8,))
    expected = results(engine, [x.cuda() for x in inputs])
    np.testing.assert_array_equal(np.stack(runner(*arrays), axis=1), expected)
