"""From a config to bound workers and budgets, as `schedd serve` and `schedd exec` go about it."""

import pytest

from schedd.config import load_config
from schedd.daemon.control import discovery
from schedd.devices import load_record
from schedd.devices.partitions.acquire import claim_device, find_partitions
from schedd.devices.partitions.layout import cuda_environment
from schedd.errors import ScheddError
from tests.support import ROOT

THOR = load_config(ROOT / "configs/thor.toml")


def with_split(split):
    return THOR.model_copy(update={"device": THOR.device.model_copy(update={"split": split})})


def test_serve_applies_the_layout_and_budgets_by_what_cuda_sees(thor, monkeypatch):
    with pytest.raises(ScheddError, match="not in place"):
        find_partitions(THOR)
    with claim_device(THOR) as partitions:
        with pytest.raises(ScheddError, match="is held by"), claim_device(THOR):
            pass
        with thor.unchanged():
            assert find_partitions(THOR) == partitions
    uuids = [cuda_environment(THOR, p)["CUDA_VISIBLE_DEVICES"] for p in partitions.values()]
    assert [uuid[:4] for uuid in set(uuids)] == ["MIG-", "MIG-"]

    def probe_gpu(environment, measure):
        sms = {uuids[0]: 12, uuids[1]: 8}[environment["CUDA_VISIBLE_DEVICES"]]
        return load_record("thor").model_copy(update={"sm_count": sms})

    monkeypatch.setattr(discovery, "probe_gpu", probe_gpu)
    supply = discovery.discover(THOR, partitions, measure=True)
    assert [capacity.threads for capacity in supply.capacities.values()] == [12 * 1536, 8 * 1536]
    assert supply.neighbours("control") == ["display"]


@pytest.mark.parametrize("split", ["none", "green"])
def test_no_other_split_changes_mig(thor, split):
    with thor.unchanged(), claim_device(with_split(split)) as partitions:
        assert not any(partition.instance for partition in partitions.values())
    with claim_device(THOR):
        pass
    in_mig_mode = pytest.raises(ScheddError, match="it is in MIG mode")
    with thor.unchanged(), in_mig_mode, claim_device(with_split(split)):
        pass
