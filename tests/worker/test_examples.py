"""Trial runs take real values from `example`, and a failure on made-up ones says what to write."""

import json
import re
import tomllib
import wave

import numpy as np
import onnx
import onnx.parser
import pytest
from PIL import Image

from schedd.config import Config
from schedd.config.load import check_document
from schedd.daemon.control.profile_cache import model_key
from schedd.daemon.workers.specs import source_of
from schedd.errors import DeviceError, ScheddError
from schedd.example import Example
from schedd.protocol.status import Status, WorkloadStatus
from schedd.runtimes.base import Source, Target
from schedd.samples import Samples
from schedd.signature import Signature, Size
from schedd.tensors import TensorSpec, decode_text
from schedd.trials.verify import streams_of
from schedd.worker.cpu import CpuRunner
from schedd.worker.inference import Inference
from schedd.worker.loading import load_model
from schedd.worker.messages import Load, WorkerSetup
from schedd.worker.proof import prove
from schedd.worker.shapes import signature_of
from schedd.worker.slot import ControlWords, new_slot_file
from tests.support import critical
from tests.worker.test_proof import Scaling, variant_of

RESIZE = """g (float[1,1,8,8] x, float[2] size) => (float[1,1,h,w] y) <int64[2] lead = {1,1}> {
    whole = Cast<to=7>(size)
    shape = Concat<axis=0>(lead, whole)
    y = Resize<mode="linear">(x, , , shape)}"""
NEEDY = {
    "size": RESIZE,
    "divisor": "g (int64[50] x, int64[50] by) => (int64[50] y) {y = Div(x, by)}",
    "index": "g (float[1,4] x, int64[30] at) => (float[30,4] y) {y = Gather(x, at)}",
    "shape": "g (float[3,4] x, int64[2] to) => (float[a,b] y) {y = Reshape(x, to)}",
    "several": """g (int32[20] a, int32[20] b, int32[20] c) => (int32[20] y) {
        half = Div(a, b)
        y = Mod(half, c)}""",
}
MIXING = """g (float[n,4] x) => (float[n,4] y) {
    mean = ReduceMean(x)
    y = Sub(x, mean)}"""
X = 'inputs.x = { dtype = "float32", shape = [1, 2] }\n'


def save_text(path, graph):
    onnx.save(onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 18]>\n' + graph), path)
    return path


@pytest.fixture
def source(tmp_path):
    def source(keys):
        text = f'[workloads.m]\nmodel = "m.onnx"\n{keys}'
        config = check_document(tomllib.loads(text), tmp_path / "schedd.toml", Config)
        return source_of(config, config.workloads["m"])

    return source


def given(source):
    source.samples.settle(Signature(source.inputs, source.sizes), streams=False)
    return source.samples.get(source.inputs)


def warm(source, batches=(1,)):
    load = Load(source=source, partition="", low_priority=False, without_gates="", batches=batches)
    descriptor = new_slot_file()
    runner = CpuRunner(WorkerSetup([(0, 0)], (0,), {}), load, ControlWords(descriptor))
    model = load_model(source, runner.target)
    return Inference(model, signature_of(model, source), load, runner, descriptor)


@pytest.mark.parametrize("kind", NEEDY)
def test_the_line_that_a_failure_suggests_works_when_pasted(source, tmp_path, kind):
    save_text(tmp_path / "m.onnx", NEEDY[kind])
    with pytest.raises(ScheddError, match="failed on made-up values") as failure:
        warm(source(""))
    assert "\n" not in str(failure.value)
    assert warm(source(str(failure.value).rpartition(", as in ")[2])).ready.outputs


def test_an_example_that_the_model_does_not_take_is_blamed(source, tmp_path):
    save_text(tmp_path / "m.onnx", NEEDY["index"])
    with pytest.raises(ScheddError, match="example"):
        warm(source("example = { x = 0.5, at = 7 }"))
    with pytest.raises(ScheddError, match="with its example for at, and made-up values for x"):
        warm(source("example.at = 7"))


def test_a_fault_on_the_device_is_put_down_to_made_up_values_too(source):
    def kernel(inputs):
        if inputs["x"].min() < 1:
            raise DeviceError("CUDA_ERROR_ILLEGAL_ADDRESS")

    model = source(X)
    with pytest.raises(ScheddError, match=r"ILLEGAL_ADDRESS.* example.x = \[\[1, 1]]$"):
        model.samples.run(kernel, model.inputs)


def test_verify_sends_the_example():
    config = Config(workloads={"m": {"model": "m.onnx", "example": {"n": 7}, **critical(9, 1)}})
    inputs = {"n": TensorSpec("int64", (1,))}
    served = WorkloadStatus(kind="model", class_="critical", ready=True, inputs=inputs)
    status = Status("ready", workloads={"m": served})
    (stream,) = streams_of("m", config, status, 1)
    assert {job["n"].item() for job in stream.jobs} == {7}


def test_every_run_at_every_size_gets_an_example_that_fits(source, tmp_path):
    graph = "g (float[n] x, int64[1] length) => (float[m] y) {y = Reshape(x, length)}"
    save_text(tmp_path / "m.onnx", graph)
    keys = """
        inputs.x = { dtype = "float32", shape = ["n"] }
        sizes.n = [2, 3, 7]
        example = { x = [1, 2, 3], length = [3] }"""
    assert warm(source(keys)).ready.outputs["y"].shape == (7,)


def test_a_batch_of_one_example_still_shows_rows_that_mix(source, tmp_path):
    save_text(tmp_path / "m.onnx", MIXING)
    keys = 'inputs.x = { dtype = "float32", shape = [1, 4] }\nbatch = [3]\n'
    with pytest.raises(ScheddError, match="changes with the rest of the batch"):
        warm(source(keys + "example.x = [0.5, 2.5, 4, 1]"), (1, 3))


@pytest.mark.parametrize(
    ("stale", "x", "gain"),
    [("x", [0.5, 1.5, 2, 3], 1), ("x", [4, 8, 2, 3], 1), ("x", 0, 0), ("gain", 1, 2), ("x", 1, 1)],
)
def test_a_frozen_input_is_found_out_though_it_has_one_example(source, stale, x, gain):
    variant = variant_of(Scaling(stale))
    variant.samples = source(f"example = {{ x = {x}, gain = {gain} }}").samples
    with pytest.raises(ScheddError, match="another 'y'"):
        prove(variant)


@pytest.mark.parametrize(
    "keys",
    [
        "example.x = [[3, 4.5]]",
        "example.x = [3, 4.5]",
        'example = "job.npz"',
        'example = "job.json"',
        'example = "x.npy"',
        'example.x = "x.npy"',
        'example.x = "job.npz"',
    ],
)
def test_every_form_gives_the_same_values(source, tmp_path, keys):
    np.save(tmp_path / "x.npy", np.array([[[3, 4.5]]], ">f8"))
    np.savez_compressed(tmp_path / "job.npz", answer=[1], x=np.float16([3, 4.5]))
    (tmp_path / "job.json").write_text(json.dumps({"inputs": {"x": [[3, 4.5]]}}), "utf-8-sig")
    (x,) = given(source(X + keys)).values()
    assert (x.dtype, x.tolist()) == (np.float32, [[3, 4.5]])


def test_pictures_sounds_and_text(source, tmp_path):
    Image.new("RGB", (9, 5), (255, 0, 51)).save(tmp_path / "red.png")
    with wave.open(str(tmp_path / "hum.wav"), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(np.int16([16384, -16384, 8192]).tobytes())
    keys = """
        inputs.observation.top = { dtype = "float32", shape = [1, 3, 4, 4] }
        inputs.audio = { dtype = "float32", shape = ["samples"], sample_rate = 8000 }
        inputs.prompt = { dtype = "string" }
        sizes.samples = { max = 5 }
        image = { resize = "stretch", scale = "1/255" }
        example = { observation.top = "red.png", audio = "hum.wav", prompt = "red.png" }"""
    inputs = given(source(keys))
    np.testing.assert_allclose(inputs["observation.top"][0, :, 2, 2], [1, 0, 0.2], rtol=1e-6)
    assert inputs["audio"].tolist() == [0.5, -0.5, 0.25, 0.5, -0.5]
    assert decode_text(inputs["prompt"]).tolist() == "red.png"


def test_a_length_follows_its_dimension_and_the_rest_is_made_up(source):
    model = source("""
        inputs.audio = { dtype = "int16", shape = [1, "n"] }
        inputs.length = { dtype = "int64", shape = [1] }
        inputs.noise = { dtype = "float32", shape = [3] }
        sizes.n = [2, 5]
        example = { audio = [7, 8, 9], length = [3] }""")
    long, short = map(model.samples.get, Signature(model.inputs, model.sizes).variants(), (0, 1))
    assert (long["audio"].tolist(), long["length"].tolist()) == ([[7, 8, 9, 7, 8]], [5])
    assert (short["audio"].tolist(), short["length"].tolist()) == ([[7, 8]], [2])
    assert (long["noise"] != short["noise"]).all()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("example.x = [1, 2, 3]", "example.x: expected float32[1, 2], got shape [1, 3]"),
        ("example.x = [[[1, 2]], [[3, 4]]]", "got shape [2, 1, 2]"),
        ("example.x = [[1, 2], [3]]", "unequal length"),
        ("example.x = []", "it is empty"),
        ('example.x = ["1", "2"]', "expected float32 numbers"),
        ('example.x = "[1, 2.5]"', "without quotes"),
        ("example.x = [1, 1e40]", "float32 cannot hold 1e+40"),
        ("example.n = 1.5", "example.n: uint8 cannot hold 1.5"),
        ("example.n = -1", "uint8 cannot hold -1"),
        ("example.xx = 1", "example.xx: the model has no such input; did you mean 'x'?"),
        ('example = "missing.npz"', "missing.npz: No such file"),
        ('example = "cut.npz"', "cut.npz: is not a whole NumPy file"),
        ('example = "pickled.npz"', "use numpy.save"),
        ('example = "unnamed.npz"', "'arr_0' in unnamed.npz: the model has no such input"),
        ('example = "x.npy"', 'as in example.x = "x.npy"'),
        ("example = [1, 2]", "example: write a table"),
        (f"example.x = {[0.5] * 20_000}", "too long for a config"),
    ],
    ids=lambda value: value[:30],
)
def test_a_wrong_example_is_explained(source, tmp_path, keys, message):
    np.save(tmp_path / "x.npy", [1, 2])
    np.savez(tmp_path / "unnamed.npz", [1, 2])
    np.savez(tmp_path / "pickled.npz", x={"a": 1})
    (tmp_path / "cut.npz").write_bytes((tmp_path / "unnamed.npz").read_bytes()[:-9])
    with pytest.raises(ScheddError, match=re.escape(message)):
        given(source(X + 'inputs.n = { dtype = "uint8", shape = [] }\n' + keys))


def test_a_stream_keeps_its_parameters_apart(source, tmp_path):
    np.savez(tmp_path / "job.npz", x=[1, 2], prompt="Hi", steps=3)
    for keys in ('example = "job.npz"', 'example = { x = [1, 2], prompt = "Hi", steps = 3 }'):
        assert source(X + keys).samples.parameters(["x"]) == {"prompt": "Hi", "steps": 3}


def test_a_saved_profile_goes_by_the_content_of_an_example_file(source, tmp_path):
    keys = set()
    for values in ([1, 2], [1, 3], [1, 2]):
        np.save(tmp_path / "x.npy", values)
        keys |= {model_key(source(X + form + ' = "x.npy"')) for form in ("example", "example.x")}
    assert len(keys) == 4


@pytest.mark.parametrize("given", [{}, {"x": 1}])
def test_a_size_that_the_model_does_not_take_is_named_as_a_cause(given):
    samples = Samples(Example(given, "."), {"n": Size.between(1, 600, [("x", 0)])})
    with pytest.raises(ScheddError, match=r"does not take x: int64\[600\].*narrow sizes\.n"):
        samples.run(lambda job: job["x"] + np.arange(512), {"x": TensorSpec("int64", (600,))})


@pytest.mark.parametrize(("stream", "tried"), [(None, {-1, 0, 1, 224}), (1, {0, 1})])
def test_no_index_out_of_range_is_guessed_for_pytorch_on_a_gpu(monkeypatch, stream, tried):
    """Its assert would spoil the next attempt, which may be at another precision or layout."""
    seen = set()

    def failing(job):
        seen.update(job["task"].tolist())
        raise RuntimeError("expected Half")

    specs = {"x": TensorSpec("float32", (3, 224)), "task": TensorSpec("int64", (1,))}
    monkeypatch.setattr(
        "schedd.runtimes.pytorch.runtime.load", lambda given, _: given.samples.run(failing, specs)
    )
    with pytest.raises(ScheddError, match="expected Half"):
        load_model(Source("python:a:b", "."), Target(stream, 1))
    assert seen == tried
