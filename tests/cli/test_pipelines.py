"""What `plan` makes of a pipeline."""

from pathlib import Path

import numpy as np
import pytest
import tomli_w

from schedd.cli.submit.inputs import read_job
from schedd.config import Config
from schedd.config.image import ImageConfig
from schedd.daemon.control.profile_cache import model_key
from schedd.daemon.workers.specs import source_of
from schedd.protocol.image_tables import with_pictures
from schedd.signature import Signature
from schedd.tensors import TensorSpec
from tests.onnx_text import write
from tests.pipelines import NEGATE, branches, negate, perceive, pipeline, step

A, ONNX = step("a", "Scale", x="x"), "negate.onnx"
KERNEL = {"grid": 1, "block": 4, "outputs": {"y": {"dtype": "int32", "shape": [1, 4]}}}


@pytest.fixture
def plan(run, tmp_path):
    def plan(workload, *, here=False):
        """A plan for this machine starts a worker, and one for another does not."""
        device, options = ("cpu", []) if here else ("cuda:0", ["--record", "h100"])
        workloads = {"p": workload | {"profile": {"run_ms": 1}}}
        config = {"device": {"id": device}, "workloads": workloads}
        Path("schedd.toml").write_text(tomli_w.dumps(config))
        done = run("plan", "schedd.toml", *options)
        return done.code, " ".join((done.out + done.err).split())

    negate(tmp_path)
    return plan


def test_right_wiring_is_admitted(plan):
    assert plan(branches(ONNX))[0] == 0
    assert plan(perceive())[0] == 0


@pytest.mark.parametrize(
    ("steps", "settings", "words"),
    [
        (
            [A, step("b", "builtin:crop", {"size": [2, 2]}, boxes="a.y", image="x")],
            {},
            "step 'b': its boxes must be [1, boxes, 4], not float32[1, 4]",
        ),
        ([A, A], {}, "two steps are called 'a'"),
        ([step("a", "Scale", x="z")], {}, "step 'a': feed.x: 'z' is neither"),
        ([step("a", ONNX, x="b.y"), step("b", ONNX, x="a.y")], {}, "step 'a' is in a cycle"),
        ([A, step("b", ONNX, x="a.yy")], {}, "step 'a': the model has no 'yy'; did you mean 'y'"),
        ([A, step("b", ONNX, x="a.first")], {}, "step 'b': feed.x gives float32[1], but the model"),
        ([A, step("b", ONNX, xx="a.y")], {}, "step 'b': feed.xx: the model has no such input"),
        ([A, step("b", "Add", a="a.y")], {}, "step 'b': feed: forward takes (a, b), but some"),
        (
            [step("a", "Doubled", x="x"), step("b", "Add", a="a.y", b="x")],
            {},
            "step 'b': the model",
        ),
        ([step("a", "talker", x="x")], {}, "step 'a': it streams"),
        ([step("a", "builtin:nsm", x="x")], {}, "step 'a': no built-in step is called 'nsm'"),
        ([step("a", "builtin:top_k", {"k": 0}, scores="x")], {}, "step 'a': args.k: should be"),
        ([step("a", "builtin:top_k", {"k": 5}, scores="x")], {}, "step 'a': its scores must be"),
        ([step("a", "builtin:top_k", x="x")], {}, "step 'a': feed: it takes scores"),
        ([A], {"outputs": ["y"]}, "outputs: write STEP.OUTPUT"),
        ([A, step("b", ONNX, x="x")], {"outputs": ["a.y"]}, "step 'b': nothing uses it"),
        ([A], {"state": {"x": "a.first"}}, "state: a.first is float32[1]"),
        ([A], {"model": ONNX}, "model cannot stand beside steps"),
    ],
)
def test_wrong_wiring_is_refused_and_the_step_named(plan, steps, settings, words):
    code, text = plan(pipeline(*steps, **settings))
    assert code != 0
    assert words in text


def test_a_plan_for_this_machine_names_the_step_too(plan):
    code, text = plan(pipeline(step("a", ONNX, x="x"), step("b", ONNX, x="a.yy")), here=True)
    assert code != 0
    assert "step 'a': the model has no 'yy'" in text


def test_a_plan_for_another_machine_checks_what_it_can(plan):
    Path("k.cu").touch()
    unseen = pipeline(step("a", "there.engine", x="x"), step("b", ONNX, x="a.y"))
    code, text = plan(unseen)
    assert code == 0
    assert "there.engine is missing" in text
    wrong = pipeline(step("a", "k.cu", x="x") | {"kernel": KERNEL}, step("b", ONNX, x="a.y"))
    assert "step 'b': feed.x gives int32[1, 4]" in plan(wrong)[1]


def test_a_step_that_needs_a_gpu_is_left_to_the_daemon(plan):
    assert plan(pipeline(step("a", "built_on_gpu", x="x")))[0] == 0
    assert plan(pipeline(step("a", "RunsOnGpu", x="x")))[0] == 0
    wrong = pipeline(step("a", "Doubled", x="x"), step("b", "NamesCuda", x="a.y"))
    assert "step 'b': the model does not take" in plan(wrong)[1]


def test_a_placement_takes_no_other_inputs_name(plan):
    _, text = plan(perceive(image={"scale": 1, "placement": "image"}))
    assert "image.placement: 'image' is another input" in text


def test_submit_sends_a_file_or_a_frame_and_leaves_its_placement_to_the_daemon():
    config = ImageConfig(resize="stretch", frames={"format": "nv12", "width": 4, "height": 2})
    signature = with_pictures(Signature({"image": TensorSpec("uint8", (1, 8, 8, 3))}), config)
    Path("a.png").write_bytes(b"picture")
    assert read_job(["a.png"], [], signature, streams=False) == {"image": b"picture"}
    np.save("a.npy", np.ones((3, 4), np.uint8))
    assert read_job(["a.npy"], [], signature, streams=False)["image"].shape == (3, 4)


def test_a_saved_profile_goes_by_each_steps_file_and_feed(tmp_path):
    def key(fed):
        workloads = {"p": pipeline(A, step("b", path, x=fed), outputs=["a", "b"])}
        config = Config.model_validate({"workloads": workloads})
        return model_key(source_of(config, config.workloads["p"]))

    path = negate(tmp_path)
    keys = [key("a.y"), key("a.y"), key("x")]
    write(path, NEGATE.replace("Neg", "Abs"))
    assert keys[0] == keys[1]
    assert len({*keys, key("a.y")}) == 3
