"""A module's own memory on the GPU, in a graph where it is tensors of fixed shapes."""

import pytest

from tests import stateful_models
from tests.stateful_models import STATEFUL, STATELESS
from tests.support import assert_same, connect, random, serving
from tests.worker.test_inner_state import assert_apart, workload

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def daemon(mosquitto):
    workloads = {name: workload(name, group="all") for name in [*STATEFUL, *STATELESS]}
    varying = {"inputs": {"x": {"dtype": "float32", "shape": ["n", 4]}}, "sizes": {"n": [1, 2, 3]}}
    workloads["grids"] = workload("cached_grid", group="all") | varying
    with serving(mosquitto, workloads, device={"id": "cuda:0"}) as daemon:
        yield daemon


@pytest.mark.parametrize("name", [*STATEFUL, *STATELESS])
async def test_each_client_meets_the_module_as_it_was_saved(daemon, name):
    status = await assert_apart(daemon, name, getattr(stateful_models, name), "cuda")
    captured = name in STATELESS or STATEFUL[name][1]
    assert (status.execution.launch == "graph") == captured, status.execution


async def test_a_cache_that_another_shape_replaces_stays_with_its_graph(daemon):
    async with connect(daemon) as client:
        assert client.status.workloads["grids"].execution.launch == "graph"
        for rows in (3, 1, 2, 3):
            x = random((rows, 4), rows)
            expected = x + [[4 * row + column for column in range(4)] for row in range(rows)]
            assert_same(await client.infer("grids", x=x), {"output": expected.astype(x.dtype)})
