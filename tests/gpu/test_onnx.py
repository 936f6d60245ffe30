"""ONNX models through the daemon, against the plain call of ONNX Runtime's CUDA provider."""

import re
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
import torch
from PIL import Image

from schedd.runtimes.base import Source, Target
from schedd.worker.loading import load_model
from tests import models, tutorial
from tests.support import assert_same, connect, random, serving

ort = pytest.importorskip("onnxruntime")
CUDA, GPU = "CUDAExecutionProvider", {"id": "cuda:0"}
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(CUDA not in ort.get_available_providers(), reason="needs onnxruntime-gpu"),
]

# ONNX Runtime reads or makes some of each one's tensors on the CPU.
ON_THE_HOST = {
    "quantised": """(float[1,4] x) => (float[1,2] y) <uint8[4,2] w = {9,2,7,4,1,6,3,8}> {
        q, scale, zero = DynamicQuantizeLinear(x)  sums = MatMulInteger(q, w, zero)
        wide = Cast<to = 1>(sums)  y = Mul(wide, scale) }""",
    "spectrum": """(float[1,256,1] x) => (float[1,29,17,2] y) <int64 hop = {8}, int64 n = {32}> {
        y = STFT(x, hop, , n) }""",
    "boxes": """(float[1,9,4] boxes, float[1,1,9] scores, float[1] least) => (int64[N,3] y)
        <int64[1] most = {9}, float[1] overlap = {1}> {
        y = NonMaxSuppression(boxes, scores, most, overlap, least) }""",
    "padded": """(float[4] x, float fill) => (float[6] y) <int64[2] pads = {1,1}> {
        y = Pad(x, pads, fill) }""",
    "padded_and_added": """(float[4] x, float fill) => (float[6] y) <int64[2] pads = {1,1}> {
        wide = Pad(x, pads, fill)  y = Add(wide, fill) }""",
    "summed": "(float[3,3] x, int64 axis) => (float[3,3] y) { y = CumSum(x, axis) }",
    "clipped": "(float[8] x, float low) => (float[8] y) { y = Clip(x, low) }",
    "passed_on": "(float[8] x, float[2] unused) => (float[8] x, float[8] y) { y = Neg(x) }",
}
NOISY = "(float[8] x) => (float[8] y) { n = RandomNormalLike<scale = 0.001>(x)  y = Add(x, n) }"


def write(path, text):
    header = '<ir_version: 9, opset_import: ["" : 18]> g '
    onnx.save(onnx.parser.parse_model(header + text), path)
    return path


def export(path, module, shape):
    torch.onnx.export(module.eval(), (torch.rand(shape),), path, input_names=["x"], verbose=False)
    return path


def session_of(path):
    ort.preload_dlls()
    return ort.InferenceSession(path, providers=[CUDA])


async def assert_providers_answers(client, name, path):
    session, specs = session_of(path), client.status.workloads[name].inputs
    for seed in range(4):
        job = {
            key: np.asarray(seed % 2 if spec.dtype == "int64" else random(spec.shape, 9 * seed + n))
            for n, (key, spec) in enumerate(specs.items())
        }
        names = [output.name for output in session.get_outputs()]
        expected = dict(zip(names, session.run(names, job), strict=True))
        # For an input that is an output too, the provider's own call may return an earlier job's.
        expected |= {key: job[key] for key in expected.keys() & job.keys()}
        assert_same(await client.infer(name, job, encoding=["tensors", "shm"][seed % 2]), expected)


async def test_inputs_that_are_read_on_the_cpu(mosquitto, tmp_path):
    paths = {name: write(tmp_path / f"{name}.onnx", text) for name, text in ON_THE_HOST.items()}
    files = paths | {"noisy": write(tmp_path / "noisy.onnx", NOISY)}
    workloads = {name: {"model": str(path), "group": "all"} for name, path in files.items()}
    with serving(mosquitto, workloads, device=GPU) as daemon:
        async with connect(daemon) as client:
            for name, path in paths.items():
                await assert_providers_answers(client, name, path)
            one, other = [await client.infer("noisy", x=np.ones(8, np.float32)) for _ in range(2)]
            assert (one["y"] != other["y"]).any()


def test_an_input_that_is_an_output_too_comes_back_from_a_busy_gpu(tmp_path):
    write(tmp_path / "model.onnx", ON_THE_HOST["passed_on"])
    stream = torch.cuda.Stream()
    model = load_model(Source("model.onnx", str(tmp_path)), Target(stream.cuda_stream, 1))
    for value in range(1, 5):
        x = np.full(8, value, np.float32)
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)  # cycles
        results = model.call({"x": x, "unused": np.zeros(2, np.float32)})
        assert (results["x"] == x).all() and (results["y"] == -x).all()


def vit():
    import transformers

    network = transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000))
    return models.Forward(lambda self, x: self.network(x).logits, network=network), (1, 3, 224, 224)


def rt_detr():
    import transformers

    def detect(self, x):
        found = self.network(x)
        return found.logits, found.pred_boxes

    network = transformers.RTDetrForObjectDetection(transformers.RTDetrConfig(num_labels=80))
    return models.Forward(detect, network=network), (1, 3, 640, 640)


def mlp():
    return models.mlp(width=256, depth=3), (4, 256)


@pytest.mark.parametrize("make", [mlp, vit, rt_detr])
async def test_exported_networks(mosquitto, tmp_path, make):
    torch.manual_seed(0)
    path = export(tmp_path / "model.onnx", *make())
    workloads = {"model": {"model": str(path)}, "rival": {"kind": "external", "run_ms": 1}}
    with serving(mosquitto, workloads, device=GPU) as daemon:
        async with connect(daemon) as client:
            await assert_providers_answers(client, "model", path)
            how = client.status.workloads["model"].execution
    assert (how.launch, how.pausing) == ("graph", "gates"), how


BUSY = """cat > busy.py <<'END'
import numpy as np
from schedd.client import BlockingClient

with BlockingClient("unix://") as client:
    x = client.shared_array((2048, 2048), "float32")
    while True:
        print(client.infer("busy", x=x).timing.paused_ms)
END
python -u busy.py > busy.log &
"""


def test_getting_started_with_resnet_beside_a_busy_background(tmp_path, monkeypatch):
    torchvision = pytest.importorskip("torchvision")
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    export("detect.onnx", torchvision.models.resnet50(), (1, 3, 224, 224))
    wide = models.heavy(width=2048, rounds=100)
    export("busy.onnx", models.Forward(lambda self, x: self.net(x)[0], net=wide), (2048, 2048))
    pixels = np.random.default_rng(0).integers(0, 256, (224, 224, 3), np.uint8)
    Image.fromarray(pixels).save("photo.jpg")

    script = re.sub("(schedd init .*)", r"\1 busy.onnx", tutorial.commands()[1])
    out = tutorial.run(script.replace("sleep 1\n", BUSY + "sleep 1\n"))
    print(out)

    scaled = np.asarray(Image.open("photo.jpg")) / 255 - [0.485, 0.456, 0.406]
    x = np.float32(scaled / [0.229, 0.224, 0.225]).transpose(2, 0, 1)[None]
    session = session_of("detect.onnx")
    best = {session.get_outputs()[0].name: int(session.run(None, {"x": x})[0].argmax())}
    assert Path("camera.log").read_text().startswith(f"{best}\n" * 10)
    assert re.search("detect: .*graph replay", out) and re.search("busy: .*paused by gates", out)
    assert sum(float(ms) > 0 for ms in Path("busy.log").read_text().split()) >= 5
    assert "Applied." in out
