"""Median ms of a job for each kind of ONNX model, through schedd and by ONNX Runtime directly.

The models do next to nothing, so the difference is what schedd adds.
"""

import functools
import time

import numpy as np
import onnx.parser
import onnxruntime as ort
from medians import AT_ANY_RATE, cpu_clock, medians_ms, run

from schedd.client import BlockingClient
from schedd.trials.daemon import trial_daemon

X = {"x": np.random.default_rng(0).standard_normal(1000, np.float32)}
NEGATE = "(float[{}] x) => (float[{}] y) {{ y = Neg(x) }}"
SIZED = {"inputs": {"x": {"dtype": "float32", "shape": [1000]}}}
WIDE = """(float[1000] x) => (float[1000] y, float[1000,1000] hidden) <int64[2] s = {1000,1000}> {
    y = Neg(x)  hidden = Expand(x, s) }"""
# Each has its graph, its keys in the config, and a job.
MODELS = {
    "1,000 floats, as stated": (NEGATE.format(1000, 1000), {}, X),
    "with a wrong output shape": (NEGATE.format("n", 7), SIZED, X),
    "with a default that jobs override": (
        "(float[1000] x, float gain) => (float[1000] y) <float gain = {2}> { y = Mul(x, gain) }",
        {"inputs": {"gain": {"dtype": "float32", "shape": []}}},
        X | {"gain": np.array(3, np.float32)},
    ),
    "with a shape that depends on values": (
        "(float[1000] x) => (int64[1,n] y) { r = Relu(x)  y = NonZero(r) }", {}, X,
    ),
    "at any size up to 100,000": (
        NEGATE.format("n", "n"),
        {"inputs": {"x": {"dtype": "float32", "shape": ["n"]}}, "sizes": {"n": {"max": 100_000}}},
        X,
    ),
    "with a second output of 4 MB": (WIDE, {}, X),
    "the same, left out by `outputs`": (WIDE, {"outputs": ["y"]}, X),
    "no inputs": ("() => (float[1] y) { y = Constant<value = float[1] {1}>() }", {}, {}),
    "text in and out": (
        "(string[1] x) => (string[1] y) { y = StringConcat(x, x) }",
        {},
        {"x": np.array(["pick up the cup"], object)},
    ),
}  # fmt: skip


def main(folder, seconds, cpu):
    workloads = {}
    for number, (text, keys, _) in enumerate(MODELS.values()):
        model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 20]> g {text}')
        onnx.save(model, path := folder / f"{number}.onnx")
        workloads[f"m{number}"] = AT_ANY_RATE | keys | {"model": str(path)}
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    with trial_daemon({"device": {"id": "cpu"}, "workloads": workloads}) as daemon:
        daemon.wait_ready()
        with BlockingClient("unix://", node=daemon.node) as client:
            clock = cpu_clock(daemon) if cpu else time.perf_counter
            print("| Model | ONNX Runtime | Through schedd |\n|---|---|---|")
            for name, (label, (_, keys, job)) in zip(workloads, MODELS.items(), strict=True):
                session = ort.InferenceSession(workloads[name]["model"], options)
                direct = functools.partial(session.run, keys.get("outputs"), job)
                served = functools.partial(client.infer, name, job)
                row = medians_ms([direct, served], seconds, clock)
                print(f"| {label} | {row[0]:.3f} | {row[1]:.3f} |", flush=True)


if __name__ == "__main__":
    run(main, __doc__)
