"""Residency and profiles, against the real card."""

import json

import pytest
import tomli_w

from tests.support import critical, model, schedd

pytestmark = pytest.mark.gpu


def real_model(name):
    import torch
    import transformers

    from schedd.trials import models

    if name == "bert":
        with torch.device("cuda"):
            return transformers.BertModel(transformers.BertConfig()), torch.randint(999, (4, 128))
    images = torch.randint(256, (8, 224, 224, 3), dtype=torch.uint8)
    return getattr(models, name)(half=True), images


@pytest.mark.parametrize("name", ["resnet50", "vit", "bert"])
def test_residency_equals_cudas_calculator_for_every_kernel(name):
    import torch

    from schedd.admission.residency import blocks_per_sm
    from schedd.devices.probe import probe_gpu
    from schedd.system.cuda_driver import call, cu
    from schedd.worker.cuda.context import open_context
    from schedd.worker.cuda.graph import Graph

    device, stream = probe_gpu({}, measure=False), torch.cuda.Stream()
    with torch.cuda.stream(stream), torch.inference_mode():
        network, x = real_model(name)
        network, x = network.cuda().eval(), x.cuda()
        network(x)
        with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
            graph = Graph(open_context({}, "device"), stream.cuda_stream, lambda: network(x))
    launches = graph.launches().values()
    print(name, len(launches), "kernels of", len({kernel for *_, kernel in launches}), "shapes")
    assert len(launches) > 50
    calculator = cu.cuOccupancyMaxActiveBlocksPerMultiprocessor
    assert {(k, blocks_per_sm(device, k)) for *_, k in launches} == {
        (k, call(calculator, function, k.threads_per_block, dynamic_bytes))
        for function, dynamic_bytes, k in launches
    }
    del pool


def test_plan_profiles_on_the_card_and_then_plans_for_thor_from_that(tmp_path):
    workloads = {
        "a": model("heavy", (512, 512), args={"width": 512, "rounds": 20}, **critical(500, 2, 1)),
        "burn": {"model": "aggressor:compute"},
    }
    settings = {"device": {"split": "green"}, "partitions": {"p": {"sms": 8}, "q": {}}}
    (config := tmp_path / "robot.toml").write_text(
        tomli_w.dumps({**settings, "workloads": workloads})
    )
    done = schedd("plan", config, "--json")
    assert done.returncode == 0, done.stderr
    profile = json.loads(done.stdout)["workloads"]["a"]["profile"]
    print(profile, schedd("plan", config, "--record", "thor").stdout)
    assert (profile["origin"], profile["flops"]) == ("measured", 20 * 2 * 512**3)
    assert profile["contended"]["typical_ms"] > 0
    assert profile["memory_bytes"] > 3 * 4 * 512**2
    assert len(profile["kernels"]) >= 2
    assert 0 < profile["blocking_ms"] < profile["back_to_back"]["typical_ms"]
    on_thor = json.loads(schedd("plan", config, "--record", "thor", "--json").stdout)
    assert on_thor["workloads"]["a"]["profile"]["origin"] == "estimate"
