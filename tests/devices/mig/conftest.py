from contextlib import ExitStack

import pytest

from tests.devices.mig.rig import rigged


@pytest.fixture
def rig_for():
    """Call it with a record's name."""
    with ExitStack() as stack:
        yield lambda record_name: stack.enter_context(rigged(record_name))


@pytest.fixture
def h100(rig_for):
    return rig_for("h100")


@pytest.fixture(params=["nvml", "nvidia-smi"])
def thor(rig_for, request):
    rig = rig_for("thor")
    if request.param == "nvidia-smi":
        rig.use_smi_only()
    return rig


@pytest.fixture(autouse=True)
def profiles_apart(tmp_path_factory, monkeypatch):
    """What is measured on a fake H100 would count in other tests' plans for its record."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "fake-card-cache"))
