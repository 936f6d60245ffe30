import pynvml
import pytest

from schedd.devices import jetson


@pytest.fixture
def nvml(monkeypatch, tmp_path):
    """An NVML that answers only the calls given to it, on a machine that is no Jetson."""

    def unsupported(_name):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    def answer(**calls):
        for name, result in calls.items():
            function = result if callable(result) else lambda *_, result=result: result
            monkeypatch.setattr(pynvml, f"nvml{name}", function)

    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", unsupported)
    monkeypatch.setattr(jetson, "NVPMODEL_STATUS", tmp_path / "status")
    monkeypatch.setattr(jetson, "DEVFREQ", tmp_path / "devfreq")
    answer(Init=None, Shutdown=None, DeviceGetCount=1, DeviceGetHandleByIndex="gpu")
    return answer
