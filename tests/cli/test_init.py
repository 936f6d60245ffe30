import json
import os
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from onnx import helper
from PIL import Image

from schedd.cli.init import machine
from schedd.config import load_config
from schedd.devices import load_record
from schedd.devices.probe import ProbeFailed
from schedd.protocol.image_encoding import decode_request
from schedd.protocol.input_files import read_picture_or_sound
from schedd.protocol.messages import BadInput
from schedd.runtimes.kernels.check import check_kernel
from tests.cli.files import save_colours, save_onnx, save_sum
from tests.devices.mig import rig
from tests.images import saved
from tests.runtimes import tensorrt_stand_in
from tests.runtimes.kernels import samples
from tests.support import Mosquitto

FACTORIES = """
import torch
from torch import nn

def convolution():
    print("building")
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.AdaptiveAvgPool2d(1))

def linear(width):
    return nn.Linear(width, 2)

def bilinear():
    return nn.Bilinear(2, 3, 4)

def counter():
    def count(prompt: str, upto: int, step=1):
        yield from ({"n": n} for n in range(0, upto, step))
    return count
"""


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    def describe(*_, **__):
        raise ProbeFailed("no driver")

    monkeypatch.setattr(machine, "describe_gpu", describe)


@pytest.fixture
def colours():
    return save_colours(Path("colours.onnx"))


@pytest.fixture
def init(run):
    """The config that it wrote, and its report."""

    def init(*arguments, path="schedd.toml"):
        done = run("init", *arguments, "--json", "--output", path)
        assert done.code == 0, done.err
        return load_config(Path(path)), json.loads(done.out)

    return init


def shapes(workload):
    return {name: str(spec) for name, spec in workload.signature.inputs.items()}


def guessed(report):
    return [guess["line"].split(" = ")[0] for guess in report["guesses"]]


def test_without_a_gpu_it_says_so_and_states_its_guesses(run, colours):
    done = run("init", colours, "--rate", 30, "--deadline", 20, "--pixels", "0..1")
    assert "No GPU was found, so this config is for the CPU" in done.out
    assert "float32[?, 3, ?, ?], so each ? is a guess" in done.out
    config = load_config(Path("schedd.toml"))
    workload = config.workloads["colours"]
    assert (config.device.id, config.broker.embedded) == ("cpu", True)
    assert (workload.class_, workload.rate_hz, workload.deadline_ms) == ("critical", 30, 20)
    assert shapes(workload) == {"image": "float32[1, 3, 224, 224]"}
    assert Path("schedd.toml").read_text().count("# GUESS: ") == 2


def test_what_is_offered_in_comments_is_valid(run, colours):
    run("init", colours, "--record", "thor")
    lines = Path("schedd.toml").read_text().splitlines()
    offers = ("# class", "# rate_hz", "# deadline_ms", "# image.", "# profile")
    text = "\n".join(line[2:] if line.startswith(offers) else line for line in lines)
    Path("schedd.toml").write_text(text)
    workload = load_config(Path("schedd.toml")).workloads["colours"]
    assert workload.critical and workload.image.mean and workload.profile
    assert run("plan", "schedd.toml", "--record", "thor").code == 0


def test_options_go_to_the_workload_that_they_name(init, colours):
    save_sum(Path("my sum.onnx"), ["n", "length"])
    config, report = init(
        *(colours, "my sum.onnx", "again=colours.onnx", colours),
        *("--rate", "again=50", "--input", "my-sum.a=float32:2x7", "--set", "again.sources=2"),
        *("--pixels", "colours-2=0..255"),
        *("--set", "image.resize=crop", "--set", "image.mean=[0.5, 0.5, 0.5]"),
    )
    first, added, again, second = config.workloads.values()
    assert list(config.workloads) == ["colours", "my-sum", "again", "colours-2"]
    assert (first.critical, first.image.resize, first.image.mean) == (False, "crop", [0.5] * 3)
    assert shapes(added) == {"a": "float32[2, 7]", "b": "float32[2, 7]"}
    assert (again.rate_hz, again.deadline_ms, again.sources) == (50, 20, 2)
    assert (second.image.resize, second.image.scale, again.image) == ("stretch", 1, None)
    assert sum(guess["table"] == "workloads.colours" for guess in report["guesses"]) == 1


@pytest.mark.parametrize(
    ("shape", "dtype", "expected", "is_image"),
    [
        ([None, None, None, 3], "uint8", [1, 224, 224, 3], True),
        (["n", "c", "h", "w"], "float32", [1, 3, 224, 224], True),
        (["n", "sequence"], "int64", [1, 128], False),
        ([2, "batch_size", 16], "float32", [2, 1, 16], False),
        ([1, 3, 4, 4], "float32", [1, 3, 4, 4], False),
        ([8, 3, 64, 64], "float32", [8, 3, 64, 64], False),
    ],
)
def test_free_dimensions_get_usual_sizes(init, shape, dtype, expected, is_image):
    name = 'in.1 "\x1b[2J\n'
    save_onnx(Path("m.onnx"), {name: shape}, ["y"], [helper.make_node("Abs", [name], ["y"])], dtype)
    assert init("m.onnx")[0].workloads["m"].inputs[name].shape == expected
    assert ("image.resize" in Path("schedd.toml").read_text()) == is_image


def of_a_red_picture(config):
    (workload,) = config.workloads.values()
    payload = saved(Image.new("RGB", (64, 48), (255, 0, 51)))
    (pixels,) = decode_request(payload, workload.signature, workload.image).inputs.values()
    return pixels[0, :, 9, 9].tolist()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--pixels", "imagenet"], [0.515 / 0.229, -0.456 / 0.224, -0.206 / 0.225]),
        (["--pixels", "0..1"], [1, 0, 0.2]),
        (["--pixels", "-1..1"], [1, -1, -0.6]),
        (["--pixels", "colours=0..255", "--set", "image.channels=bgr"], [51, 0, 255]),
        (["--set", "image.std=0.5"], [2, 0, 0.4]),
    ],
)
def test_pixels_are_scaled_as_it_is_told(init, colours, options, expected):
    assert of_a_red_picture(init(colours, *options)[0]) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("wrist", "red"), [("float32:1x3x24x24", 1), ("uint8:24x24x3", 255)])
def test_each_of_a_policys_cameras_takes_pictures(init, wrist, red):
    inputs = ["front=float32:3x32x32", f"wrist={wrist}", "state=float32:1x6"]
    options = [word for each in inputs for word in ("--input", each)]
    config, _ = init("act=python:torch.nn:Identity", *options, "--pixels", "0..1")
    act, picture = config.workloads["act"], saved(Image.new("RGB", (64, 48), "red"))
    for name, expected in {"front": 1, "wrist": red}.items():
        pixels = read_picture_or_sound(name, picture, act.signature, act.image)[name]
        assert pixels.max() == pytest.approx(expected)


def test_images_are_refused_when_nobody_says_how_pixels_are_scaled(init, colours):
    config, report = init(colours)
    assert any("--pixels colours=KIND" in note for note in report["notes"])
    with pytest.raises(BadInput, match=r"add image\.scale"):
        of_a_red_picture(config)


@pytest.mark.parametrize(("typed", "mean"), [("yes\n-1..1\n", [0.5]), ("\n", None)])
def test_on_a_terminal_it_asks(colours, typed, mean):
    keyboard, terminal = os.openpty()
    os.write(keyboard, typed.encode())
    command = [sys.executable, "-m", "schedd", "init", colours, "--device", "cpu"]
    subprocess.run(command, stdin=terminal, stderr=terminal, check=True, timeout=60)
    os.close(terminal)
    os.close(keyboard)
    image = load_config(Path("schedd.toml")).workloads["colours"].image
    assert (image and image.mean) == mean


def test_it_overwrites_only_when_told(run, colours):
    Path("schedd.toml").write_text("mine")
    done = run("init", colours)
    assert (done.code, Path("schedd.toml").read_text()) == (1, "mine")
    assert "--force" in done.err
    assert run("init", colours, "--force", "--rate", "nobody=1").code == 1
    assert run("init", colours, "--force", "--set", "sorces=2").code == 1
    assert Path("schedd.toml").read_text() == "mine"
    assert run("init", colours, "--force").code == 0
    assert "colours" in load_config(Path("schedd.toml")).workloads


@pytest.mark.parametrize(
    ("module", "code", "said"),
    [
        ("lacks", "import absent", "No module named 'absent': install it in schedd's environment"),
        ("fails", "def make(): assert not 1", "AssertionError"),
        ("wrong", "int('x')", "ValueError: invalid literal for int() with base 10: 'x'"),
        ("exits", "def make(): raise SystemExit(2)", "got exit(2)"),
    ],
)
def test_a_fault_in_a_factory_is_one_line_that_says_where(run, module, code, said):
    Path(f"{module}.py").write_text(f"\n{code}")
    done = run("init", f"python:{module}:make", "--input", "x=float32:3")
    assert (done.code, done.err.splitlines()[-1].endswith(f"{said} [{module}.py:2]")) == (1, True)


def test_a_config_in_another_folder_finds_its_model(init, colours):
    Path("etc").mkdir()
    config, _ = init(colours, path="etc/robot.toml")
    assert (config.model_dir / config.workloads["colours"].model).samefile(colours)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["gone.onnx"], "gone.onnx: there is no such file"),
        (["junk.onnx"], "junk.onnx: cannot be read"),
        (["empty.onnx"], "no ONNX graph"),
        (["model.pth"], "no runtime loads it"),
        (["junk.cu"], "runs only on a GPU"),
        (["colours.onnx", "--rate", "30Hz"], "with no unit"),
        (["colours.onnx", "--input", "image=float:1x2"], "did you mean"),
        (["colours.onnx", "--input", "image=float32:1x4x8x8"], "the model takes"),
        (["colours.onnx", "--input", "imag=float32:1x3x8x8"], "did you mean 'image'"),
        (["colours.onnx", "--set", "image=3", "--set", "image.mean=1"], "overwrite"),
        (["colours.onnx", "--pixels", "0-1"], "write imagenet or 0..1"),
        (["colours.onnx", "--set", "image.resize=crop"], "give --pixels"),
        (["colours.onnx", "--set", "image.mean=[123, 116, 103]"], "add scale = 1"),
        (["colours.onnx", "--pixels", "0..1", "--input", "image=float32:2x3x8x8"], "not one image"),
        (["colours.onnx", "--device", "cuda:0"], "no usable GPU (no driver)"),
        (["colours.onnx", "--device", "gpu"], "not a device"),
        (["colours.onnx", "--broker", "localhost"], "not a broker URL"),
        (["colours.onnx", "--node", "a b"], "cannot be a name"),
        (["colours.onnx", "--output", "gone/a.toml"], "no folder"),
    ],
)
def test_a_mistake_is_explained_and_nothing_is_written(run, colours, arguments, words):
    for name, content in (("junk.onnx", "junk"), ("junk.cu", "junk"), ("empty.onnx", "")):
        Path(name).write_text(content)
    done = run("init", *arguments)
    assert done.code == 1 and words in done.err
    assert not Path("schedd.toml").exists()


def test_a_broker_that_is_there_is_used(init, colours, mosquitto):
    config, report = init(colours, "--broker", mosquitto.url)
    assert (config.broker.url, config.broker.embedded) == (mosquitto.url, False)
    assert any("A broker answers" in note for note in report["notes"])


def test_addresses_that_it_cannot_use_are_stepped_around(init, colours):
    with Mosquitto("allow_anonymous false\n") as shut, socket.create_server(("127.0.0.1", 0)) as s:
        taken = s.getsockname()[1]
        config, _ = init(colours, "--broker", shut.url, "--metrics", f"127.0.0.1:{taken}")
    assert config.broker.embedded and config.broker.address.port != shut.port
    assert config.metrics.address.port != taken


def test_mig_is_written_only_when_asked_for(init, colours, monkeypatch):
    monkeypatch.setattr(machine, "describe_gpu", lambda *_, **__: load_record("thor"))
    with rig.rigged("thor") as thor:
        rig.apply.apply_layout(rig.Gpu(0), rig.config(rig.THOR_PAIR).partitions)
        with thor.unchanged():
            plain, report = init(colours)
            split, _ = init(colours, "--mig", "--force")
            assert (
                len(rig.apply.planner.instances_in_place(rig.Gpu(0).read(), split.partitions)) == 2
            )
    assert (plain.device.id, plain.device.split, plain.partitions) == ("cuda:0", "none", {})
    assert any("--mig" in note for note in report["notes"])
    assert split.device.split == "mig" and split.partitions["mig0"].graphics


@pytest.mark.parametrize("suffix", [".cu", ".ptx", ".cubin"])
def test_a_kernel_gets_a_launch_that_matches_its_parameters(init, suffix):
    path = Path("kernel").with_suffix(suffix)
    content = {".cu": samples.SCALE.encode(), ".ptx": samples.ptx().encode()}
    path.write_bytes(content.get(suffix) or samples.cubin("sm_90"))
    config, report = init(path, "--record", "h100")
    workload = config.workloads["kernel"]
    check_kernel(path, workload.kernel, load_record("h100"), workload.inputs)
    assert guessed(report) == ["kernel.grid"]
    if suffix == ".cu":
        assert workload.kernel.args == ["x", "y", {"float32": 1.0}, {"int32": 4096}]


def test_python_models_are_tried(init, run):
    Path("made_for_init.py").write_text(FACTORIES)
    config, report = init(
        *(f"python:made_for_init:{name}" for name in ("linear", "convolution", "counter")),
        *("python:schedd.trials.models:resnet50", "--set", "args.width=5"),
        *("--set", "resnet50.args.weights="),
    )
    assert [shapes(workload) for workload in config.workloads.values()] == [
        {"input": "float32[1, 5]"},
        {"input": "float32[1, 1, 224, 224]"},
        {},
        {"image": "uint8[1, 224, 224, 3]"},
    ]
    assert config.workloads["counter"].example == {"prompt": "Hello", "upto": 1}
    assert guessed(report)[0] == "inputs.input"
    done = run("init", "python:made_for_init:bilinear", "--force")
    assert "--input input1=DTYPE:SHAPE --input input2=DTYPE:SHAPE" in done.err
    assert "background" in run("init", "python:made_for_init:counter", "--force", "--rate", 1).err


def test_an_export_keeps_its_example_sizes_but_not_its_batch(init):
    import torch

    dims = ({0: torch.export.Dim("batch"), 1: torch.export.Dim("steps", min=5, max=20)},)
    program = torch.export.export(
        torch.nn.Linear(4, 2), (torch.rand(3, 9, 4),), dynamic_shapes=dims
    )
    torch.export.save(program, "steps.pt2")
    assert shapes(init("steps.pt2")[0].workloads["steps"]) == {"input": "float32[1, 9, 4]"}
    assert program.module()(torch.rand(1, 9, 4)).shape == (1, 9, 2)


def test_hub_models_take_their_preprocessors_settings(init):
    config, report = init(
        "hf:microsoft/resnet-50", "hf:google/vit-base-patch16-224", "hf:facebook/dinov2-small"
    )
    resnet, vit, dino = (workload.image for workload in config.workloads.values())
    assert (resnet.resize, resnet.crop_fraction, resnet.filter) == ("crop", 0.875, "bicubic")
    assert (vit.resize, vit.mean, vit.std) == ("stretch", [0.5] * 3, [0.5] * 3)
    assert (dino.resize, dino.crop_fraction, dino.mean) == ("crop", 0.875, [0.485, 0.456, 0.406])
    assert report["guesses"] == []  # so each table gave its processor's values


def test_a_preprocessor_that_a_table_cannot_match_is_not_approximated(init):
    import transformers

    transformers.EfficientNetConfig(image_size=64).save_pretrained("net")
    size = {"height": 64, "width": 64}
    transformers.EfficientNetImageProcessorPil(size=size, rescale_offset=True).save_pretrained(
        "net"
    )
    assert init("hf:net")[0].workloads["net"].image is None
    told, _ = init("hf:net", "--force", "--pixels", "0..1")
    assert of_a_red_picture(told) == pytest.approx([1, 0, 0.2])


def test_text_models_stream_or_get_a_length(init):
    from tests.exports import save_tiny_bert, save_tiny_gpt2

    models = (f"hf:{save(Path.cwd()).name}" for save in (save_tiny_bert, save_tiny_gpt2))
    bert, gpt2 = init(*models)[0].workloads.values()
    assert shapes(bert) == {"input_ids": "int64[1, 128]", "attention_mask": "int64[1, 128]"}
    assert shapes(gpt2) == {}


@pytest.mark.parametrize("kind", ["CLIPModel", "SiglipModel", "OwlViTForObjectDetection"])
def test_a_zero_shot_model_takes_a_picture_and_labels(init, kind):
    from tests.checkpoints import save_tiny_zero_shot

    config, report = init(f"find=hf:{save_tiny_zero_shot(Path.cwd(), kind).name}")
    workload = config.workloads["find"]
    assert shapes(workload) == {"pixel_values": "float32[1, 3, 32, 32]", "text": "string[4]"}
    assert (workload.image.mean, guessed(report)) == ([0.5] * 3, ["sizes.labels"])


def test_the_environment_names_the_addresses(init, colours):
    init(colours)
    written = tomllib.loads(Path("schedd.toml").read_text())
    assert (written["node"], written["broker"]["url"], written["metrics"]["listen"]) == tuple(
        os.environ[f"SCHEDD_{name}"] for name in ("NODE", "BROKER", "METRICS")
    )


def test_an_engine_gets_the_shape_that_it_was_tuned_for(init, monkeypatch):
    Path("a.engine").write_bytes(tensorrt_stand_in.plan())
    assert shapes(init("a.engine", "--record", "thor")[0].workloads["a"]) == {}

    monkeypatch.setattr(machine, "describe_gpu", lambda *_, **__: load_record("thor"))
    monkeypatch.setitem(sys.modules, "tensorrt", tensorrt_stand_in)
    try:
        assert shapes(init("a.engine", "--force")[0].workloads["a"]) == {"x": "float32[2, 4]"}
    finally:
        for module in ("runtimes.tensorrt_engine", "tools.inspection.tensorrt"):
            sys.modules.pop(f"schedd.{module}", None)


def test_a_sample_job_gives_the_free_dimensions_and_the_trial_values(init, run):
    save_sum(Path("sum.onnx"), ("batch", "n"))
    np.savez("job.npz", a=np.ones((2, 5)), b=np.ones((2, 5)))
    config, report = init("sum.onnx", "--example", "job.npz")
    workload = config.workloads["sum"]
    assert shapes(workload) == {"a": "float32[2, 5]", "b": "float32[2, 5]"}
    assert (workload.example, guessed(report)) == ("job.npz", [])
    done = run("init", "sum.onnx", "--example", "c=[1,2]", "--force")
    assert done.code and "example.c: the model has no such input" in done.err


def test_an_example_is_written_as_for_submit(init):
    options = ["--input=prompt=string", "--example=prompt=42", "--example=state=0.5,-1e-2"]
    (act,) = init("python:torch.nn:Identity", *options)[0].workloads.values()
    assert act.example == {"prompt": "42", "state": [0.5, -0.01]}


def test_a_sample_job_gives_a_python_models_inputs_and_a_streams_parameters(init):
    Path("sampled.py").write_text(FACTORIES)
    np.savez("job.npz", input1=np.ones((1, 2), np.float32), input2=np.ones((1, 3), np.float32))
    examples = ["two=job.npz", "count.prompt=Hi", "count.upto=3"]
    models = ["two=python:sampled:bilinear", "count=python:sampled:counter"]
    config, report = init(*models, *(f"--example={each}" for each in examples))
    two, count = config.workloads.values()
    assert shapes(two) == {"input1": "float32[1, 2]", "input2": "float32[1, 3]"}
    assert (shapes(count), count.example, guessed(report)) == ({}, {"prompt": "Hi", "upto": 3}, [])
