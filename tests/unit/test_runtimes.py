"""What each runtime counts, and how it refuses."""

import pytest

from schedd.errors import ScheddError
from schedd.runtimes import onnx, pytorch
from schedd.runtimes.base import Source, Target
from schedd.tensors import TensorSpec, sample
from tests.exports import save_onnx, save_pt2

CPU = Target(None, 1)


def footprint(runtime, source):
    model = runtime.load(source, CPU)
    inputs, outputs = sample(model.inputs, 0), sample(model.outputs, 0)
    model.bind(*({name: a.ctypes.data for name, a in part.items()} for part in (inputs, outputs)))
    accesses, flops = model.footprint()
    return sum(size for _, size in accesses), flops


def test_bytes_and_flops_of_a_layer():
    inputs, args = {"x": TensorSpec("float32", (2, 512))}, {"width": 512, "depth": 1}
    nbytes, flops = footprint(pytorch, Source("python:tests.models:mlp", ".", inputs, args))
    row = 512 * 4  # the weights, the bias, and two rows in and out of the layer, tanh and the copy
    assert (nbytes, flops) == (512 * row + row + 3 * 4 * row, 2 * 2 * 512 * 512)


def test_onnx_and_pytorch_count_one_model_alike(tmp_path):
    by_torch = footprint(pytorch, Source(save_pt2(tmp_path).name, str(tmp_path)))
    by_onnx = footprint(onnx, Source(save_onnx(tmp_path).name, str(tmp_path)))
    assert by_onnx[1] == by_torch[1] == 2 * 2 * 4 * 3
    assert by_onnx[0] == pytest.approx(by_torch[0], rel=0.25)


@pytest.mark.parametrize(("runtime", "save"), [(pytorch, save_pt2), (onnx, save_onnx)])
def test_declared_inputs_must_agree_with_the_file(tmp_path, runtime, save):
    name = save(tmp_path, dynamic=True).name
    for inputs, message in [
        ({}, r"is float32\[\?, 4\], so give its shape"),
        ({"lft": TensorSpec("float32", (1, 4))}, "did you mean 'left'"),
        ({"left": TensorSpec("float32", (1, 5))}, r"says float32\[1, 5\], but the model takes"),
    ]:
        with pytest.raises(ScheddError, match=message):
            runtime.load(Source(name, str(tmp_path), inputs), CPU)


def test_onnx_meant_for_a_gpu_does_not_run_on_the_cpu(tmp_path):
    if "CUDAExecutionProvider" in onnx.ort.get_available_providers():
        pytest.skip("this ONNX Runtime can use the GPU")
    with pytest.raises(ScheddError, match="would run the model on the CPU"):
        onnx.load(Source("any.onnx", str(tmp_path)), Target(stream=1, threads=1))
