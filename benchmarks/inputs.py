"""Median ms of jobs with text, pictures and sound, by each way in, and with no schedd at all.

The models do next to nothing, so the times are those of carrying and decoding the inputs.
"""

import functools
import io
import time

import numpy as np
import onnx
import onnxruntime
import soundfile
import soxr
from images import photograph
from medians import AT_ANY_RATE, cpu_clock, medians_ms, run
from onnx import helper
from PIL import Image

from schedd.client import BlockingClient
from schedd.trials.daemon import trial_daemon

ENCODINGS = ("tensors", "shm", "json")
SIDE = (224, 224)
CAMERA = {"dtype": "uint8", "shape": [*SIDE, 3]}
WORKLOADS = {
    "numbers": {"inputs": {"x": {"dtype": "float32", "shape": [8]}}},
    "prompt": {"inputs": {"prompt": {"dtype": "string"}}},
    "document": {"inputs": {"prompt": {"dtype": "string", "max_bytes": 2**20}}},
    "labels": {"inputs": {"prompt": {"dtype": "string", "shape": [100]}}},
    "policy": {
        "inputs": {
            "front": CAMERA,
            "wrist": CAMERA,
            "state": {"dtype": "float32", "shape": [7]},
            "prompt": {"dtype": "string"},
        },
        "image": {"resize": "stretch"},
    },
    "sound": {
        "inputs": {"audio": {"dtype": "float32", "shape": ["n"], "sample_rate": 16_000}},
        "sizes": {"n": {"max": 480_000}},
    },
}


def recording(seconds, rate, channels):
    noise = np.random.default_rng(0).uniform(-1, 1, (seconds * rate, channels))
    soundfile.write(file := io.BytesIO(), noise, rate, format="WAV")
    return file.getvalue()


def jobs():
    def cameras(frame):
        return {"front": frame, "wrist": frame, "state": np.zeros(7, "float32"), "prompt": "go"}

    return [
        ("8 floats", "numbers", {"x": np.zeros(8, "float32")}),
        ("a short text", "prompt", {"prompt": "pick up the cup"}),
        ("16 KB of text", "prompt", {"prompt": "grüße " * 2000}),
        ("1 MB of text", "document", {"prompt": "grüße " * 125_000}),
        ("a short text, 1 MB allowed", "document", {"prompt": "pick up the cup"}),
        ("100 texts", "labels", {"prompt": [f"label {n}" for n in range(100)]}),
        ("2 raw frames, state, text", "policy", cameras(np.zeros((*SIDE, 3), "uint8"))),
        ("2 VGA JPEGs, state, text", "policy", cameras(photograph("JPEG", (640, 480)))),
        ("2 1080p JPEGs, state, text", "policy", cameras(photograph("JPEG", (1920, 1080)))),
        ("3 s WAV, 16 kHz mono", "sound", {"audio": recording(3, 16_000, 1)}),
        ("30 s WAV, 48 kHz stereo", "sound", {"audio": recording(30, 48_000, 2)}),
    ]


def save_model(path, inputs):
    """It gives back its text, and the size of each other input."""
    nodes, given, made = [], [], []
    for name, spec in inputs.items():
        is_text = spec["dtype"] == "string"
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(object if is_text else spec["dtype"]))
        given.append(helper.make_tensor_value_info(name, kind, shape := spec.get("shape", [])))
        nodes.append(helper.make_node("Identity" if is_text else "Size", [name], [f"{name}_out"]))
        result = (kind, shape) if is_text else (onnx.TensorProto.INT64, [])
        made.append(helper.make_tensor_value_info(f"{name}_out", *result))
    graph = helper.make_graph(nodes, "echo", given, made)
    opsets = [helper.make_opsetid("", 18)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return str(path)


def directly(session, inputs):
    def decoded(name, value):
        if not isinstance(value, bytes):
            return value if isinstance(value, np.ndarray) else np.array(value, object)
        if name != "audio":
            return np.asarray(Image.open(io.BytesIO(value)).resize(SIDE, Image.Resampling.BILINEAR))
        samples, rate = soundfile.read(io.BytesIO(value), dtype="float32", always_2d=True)
        return soxr.resample(sum(samples.T) / samples.shape[1], rate, 16_000)

    return session.run(None, {name: decoded(name, value) for name, value in inputs.items()})


def main(folder, seconds, cpu):
    workloads = {
        name: table
        | AT_ANY_RATE
        | {"sources": 2, "model": save_model(folder / f"{name}.onnx", table["inputs"])}
        for name, table in WORKLOADS.items()
    }
    with trial_daemon({"device": {"id": "cpu"}, "workloads": workloads}) as daemon:
        daemon.wait_ready()
        with (
            BlockingClient("unix://", node=daemon.node) as socket,
            BlockingClient(daemon.url, node=daemon.node) as mqtt,
        ):
            clock = cpu_clock(daemon) if cpu else time.perf_counter
            ways = [f"{way} {encoding}" for way in ("socket", "MQTT") for encoding in ENCODINGS]
            print(f"| job | direct | {' | '.join(ways)} |\n{'|---' * (len(ways) + 2)}|")
            for label, name, inputs in jobs():
                session = onnxruntime.InferenceSession(workloads[name]["model"])
                calls = [
                    functools.partial(client.infer, name, inputs, encoding=encoding)
                    for client in (socket, mqtt)
                    for encoding in ENCODINGS
                ]
                direct = functools.partial(directly, session, inputs)
                row = medians_ms([direct, *calls], seconds, clock)
                print(f"| {label} | {' | '.join(f'{ms:.2f}' for ms in row)} |", flush=True)


if __name__ == "__main__":
    run(main, __doc__)
