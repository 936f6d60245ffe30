import numpy as np
import pytest

from tests import models
from tests.support import assert_pauses, connect, critical, external, model, serving

pytestmark = pytest.mark.gpu
SHAPE, HEAVY = (1024, 1024), {"width": 1024, "rounds": 1000}


def probe(partition, size):
    """With more than one input value it cannot be captured, and so runs eagerly."""
    return {**model("", (size,), partition=partition), "model": "python:tests.gpu.kernels:sm_ids"}


@pytest.fixture(scope="module")
def daemon(mosquitto):
    workloads = {
        f"{partition}-{launch}": probe(partition, size)
        for partition in ("small", "rest")
        for launch, size in (("graph", 1), ("eager", 2))
    }
    workloads["heavy"] = model("heavy", SHAPE, args=HEAVY, partition="rest")
    workloads["quick"] = model("mlp", partition="small", **critical(1e6))
    workloads["holder"] = external(5000, 1e5, partition="small")
    partitions = {"small": {"sms": 8}, "rest": {}}
    device = {"id": "cuda:0", "split": "green"}
    with serving(mosquitto, workloads, device=device, partitions=partitions) as daemon:
        yield daemon


@pytest.mark.parametrize("launch", ["graph", "eager"])
async def test_partitions_run_on_disjoint_sms(daemon, launch):
    import torch

    seen = {}
    async with connect(daemon) as client:
        for name, partition in client.status.partitions.items():
            workload = client.status.workloads[f"{name}-{launch}"]
            x = np.zeros(workload.inputs["x"].shape, np.float32)
            ids = (await client.infer(f"{name}-{launch}", x=x))["output"]
            seen[name] = set((np.flatnonzero(ids) if launch == "graph" else ids).tolist())
            print(name, sorted(seen[name]))
            assert workload.execution.launch == launch
            assert len(seen[name]) == partition.sms
            assert partition.isolates == ("sms",)
    assert seen["small"].isdisjoint(seen["rest"])
    assert (
        len(seen["small"] | seen["rest"])
        == torch.cuda.get_device_properties().multi_processor_count
    )


async def test_a_hold_pauses_the_other_partition_too(daemon):
    async with connect(daemon) as client:
        assert client.status.workloads["heavy"].execution.pausing == "gates"
        x = client.shared_array(SHAPE, "float32")
        x[...] = np.random.default_rng(0).random(SHAPE)
        expected = models.run_directly(models.heavy(**HEAVY), "cuda", x=x)
        await assert_pauses(client, "heavy", {"x": x}, expected, tolerance=1e-3)
