"""PyTorch as it comes: its files, its callables, their arguments and their results."""

import asyncio
import collections
import dataclasses
import enum
import functools
import io
import pickle
import sys
import tomllib
import types
import zipfile

import numpy as np
import pydantic
import pytest
import torch
from PIL import Image
from torch import nn

from schedd.cli.inspection import inspect_model
from schedd.errors import ScheddError
from schedd.runtimes.base import Source
from schedd.runtimes.pytorch import runtime as pytorch
from schedd.runtimes.pytorch.device import to_device
from schedd.runtimes.pytorch.results import name_results, on_host
from schedd.samples import sample
from schedd.signature import Size
from schedd.tensors import STRING, TensorSpec, decode_text
from tests import policy_models
from tests.direct import CPU, bound
from tests.runtimes.test_model_code import Trap
from tests.support import assert_same, random

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit|quantiz|LeafSpec)")
ROW, TEXT = TensorSpec("float32", (1, 4)), TensorSpec(STRING, (), 64)
PICTURE, PICTURES = TensorSpec("float32", (3, 5, 5)), TensorSpec("float32", (2, 3, 5, 5))
X = {"x": ROW}


@pytest.fixture
def load(monkeypatch):
    def load(made, inputs=X, **settings):
        monkeypatch.setitem(sys.modules, "made", types.SimpleNamespace(build=lambda: made))
        return pytorch.load(Source("python:made:build", ".", inputs, **settings), CPU)

    return load


def module(forward):
    return type("Module", (nn.Module,), {"forward": staticmethod(forward)})()


def detect(images, targets=None):
    assert targets is None and all(image.ndim == 3 for image in images)
    return [{"boxes": image[0, :, :4], "scores": image[image > 0.5]} for image in images]


def annotated(images: list[torch.Tensor]):
    return [image.mean() for image in images]


def guided(x):
    with torch.enable_grad():
        x = x.requires_grad_()
        return torch.autograd.grad((x**3).sum(), x)[0]


def two_ways(first, second):
    return first - 2 * second


# The function, its inputs, and what its author would pass it.
CALLS = {
    "dict": (lambda b: b["a"] - 2 * b["b"], {"a": ROW, "b": ROW}, lambda v: [v]),
    "dict of one": (lambda batch: -batch["a"], {"a": ROW}, lambda v: [v]),
    "key like the parameter": (lambda a: -a["a"], {"a": ROW}, lambda v: [v]),
    "key and parameter": (lambda a: a["a"] - 2 * a["b"], {"a": ROW, "b": ROW}, lambda v: [v]),
    "dotted": (
        lambda observation: two_ways(*(observation[f"observation.{n}"] for n in ("a.top", "b"))),
        {"observation.a.top": ROW, "observation.b": ROW},
        lambda v: [v],
    ),
    "slashed": (lambda obs: -obs["observation/a"], {"observation/a": ROW}, lambda v: [v]),
    "nested": (
        lambda obs: obs["b"] - sum(obs.get("images", {}).values()),
        {"images.top": ROW, "b": ROW},
        lambda v: [{"images": {"top": v["images.top"]}, "b": v["b"]}],
    ),
    "either spelling": (
        lambda obs: obs.get("a", obs.get("goal.a")) * 2,
        {"goal.a": ROW},
        lambda v: [v],
    ),
    "a dict for each": (
        lambda obs, goal: obs["a"] - 2 * goal["a"],
        {"goal.a": ROW, "obs.a": ROW},
        lambda v: [{"a": v["obs.a"]}, {"a": v["goal.a"]}],
    ),
    "dict and more": (
        lambda obs, noise=None: obs["a"] - 2 * noise,
        {"a": ROW, "noise": ROW},
        lambda v: [v, v["noise"]],
    ),
    "in order": (two_ways, {"b": ROW, "a": ROW}, lambda v: [v["b"], v["a"]]),
    "one image": (detect, {"images": PICTURE}, lambda v: [[v["images"]]]),
    "stacked images": (annotated, {"x": PICTURES}, lambda v: [list(v["x"])]),
    "an image in a list": (annotated, {"x": PICTURE}, lambda v: [[v["x"]]]),
    "two cameras": (detect, {"a": PICTURE, "b": PICTURE}, lambda v: [[v["a"], v["b"]]]),
    "numbered": (
        detect,
        {"images.1": PICTURE, "images.0": PICTURE},
        lambda v: [[v["images.0"], v["images.1"]]],
    ),
    "text": (lambda x, t: x * len(t.split()), {"x": ROW, "t": TEXT}, lambda v: [v["x"], v["t"]]),
    "gradients": (guided, X, lambda v: [v["x"]]),
}


@pytest.mark.parametrize("case", CALLS)
@pytest.mark.parametrize("wrap", [module, lambda function: function], ids=["module", "function"])
def test_inputs_become_the_arguments_that_were_meant(load, case, wrap):
    function, specs, arguments = CALLS[case]
    model, given = load(wrap(function), specs), sample(specs, 7)
    expected = on_host(name_results(function(*arguments(to_device(given, "cpu")))))
    assert_same(bound(model)(given), expected)


def test_a_module_may_have_a_call_of_its_own_and_no_forward(load):
    made = type("Wrapper", (nn.Module,), {"__call__": lambda _, x: -x})()
    assert_same(bound(load(made))({"x": (x := random((1, 4)))}), {"output": -x})


def test_numpy_code_gets_arrays_and_annotated_code_gets_tensors(load):
    def spread(x: torch.Tensor):
        return x.std()

    x = random((1, 4))
    assert_same(bound(load(lambda x: x.std()))({"x": x}), {"output": x.std()})
    assert_same(bound(load(spread))({"x": x}), {"output": x.std(ddof=1)})


@dataclasses.dataclass
class Found:
    boxes: torch.Tensor
    masks: torch.Tensor | None
    extra: dict


Pair = collections.namedtuple("Pair", "low high")


def test_results_are_named_by_where_they_lie(load):
    def forward(x):
        extra = {7: Pair(x.min(), (x, None, x + 1)), "count": 3, "size": (4, 5), "ok": np.True_}
        extra |= {"list": x.tolist(), "flipped": x.numpy()[:, ::-1], "words": ["é", "b\0"]}
        return [Found(x, None, extra), None, {}, 0.5, "done"]

    x = random((1, 4))
    result = dict(bound(load(module(forward)))({"x": x}))
    texts = [decode_text(result.pop(n)).tolist() for n in ("output_0.extra.words", "output_4")]
    assert texts == [["é", "b\0"], "done"]
    extra = {"7.low": x.min(), "7.high.0": x, "7.high.2": x + 1, "count": np.int64(3)}
    extra |= {
        "size": np.array([4, 5]),
        "ok": np.True_,
        "list": np.float64(x),
        "flipped": x[:, ::-1],
    }
    extra = {f"output_0.extra.{name}": value for name, value in extra.items()}
    assert_same(result, {"output_0.boxes": x, **extra, "output_3": np.float64(0.5)})


class Key(str, enum.Enum):  # noqa: UP042, as LeRobot's are
    ACTION = "action"


def test_pictures_bytes_and_enums_are_results_too(load):
    def infer(x):
        move = enum.Enum("Move", {"STOP": 7}).STOP
        return {"depth": Image.fromarray(x), "wav": b"RIFF\xff\0", Key.ACTION: move}

    x = random((1, 4))
    expected = {"depth": x, "wav": np.uint8([82, 73, 70, 70, 255, 0]), "action": np.int64(7)}
    assert_same(bound(load(infer))({"x": x}), expected)


def test_arrays_are_sent_in_the_usual_spelling_of_their_types(load):
    def infer(x):
        return {"big": x.astype(">f4"), "id": 2**64 - 1, "names": np.array(["é".encode(), b"b"])}

    x = random((1, 4))
    result = dict(bound(load(infer))({"x": x}))
    assert decode_text(result.pop("names")).tolist() == ["é", "b"]
    assert_same(result, {"big": x, "id": np.uint64(2**64 - 1)})


@pytest.mark.parametrize("weights", [False, True])
def test_a_module_may_have_a_to_of_its_own(load, weights):
    class Own(nn.Dropout):
        def to(self, device):
            assert not weights, "it is quantised"

    made, x = Own(), random((1, 4))
    made.scale = nn.Parameter(torch.ones(1)) if weights else None
    assert_same(bound(load(made))({"x": x}), {"output": x})


class Verdict(pydantic.BaseModel):
    score: float


class Detections:
    __slots__ = ("_cache", "boxes")

    def __init__(self, x):
        self.boxes, self._cache = Boxes(x), x


class Boxes:
    def __init__(self, x):
        self.data = x

    @property
    def doubled(self):
        return self.data * 2


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda x: Verdict(score=x.max()), lambda x: {"output.score": np.float64(x.max())}),
        (lambda x: [Detections(x)], lambda x: {"output_0.boxes.data": x}),
        (
            lambda x: {"pi": torch.distributions.Normal(x, x.exp())},
            lambda x: {"pi.loc": x, "pi.scale": np.exp(x)},
        ),
    ],
)
def test_any_object_is_served_with_the_line_that_its_error_suggests(load, forward, expected):
    with pytest.raises(ScheddError, match="name the outputs") as caught:
        load(module(forward))
    pasted = tomllib.loads(str(caught.value).partition("for example ")[2])
    x = random((1, 4))
    assert_same(bound(load(module(forward), **pasted))({"x": x}), expected(x), 1e-6)


@pytest.mark.parametrize("half", [False, True])
def test_outputs_may_name_a_property(load, half):
    made, x = module(lambda x: Detections(x)), np.float32([[1, 2, 3, 4]])
    run = bound(load(made, outputs=("output.boxes.doubled",), half=half))
    assert_same(run({"x": x}), {"output.boxes.doubled": 2 * x})
    with pytest.raises(ScheddError, match=r"no 'output\.boxes\.tripled'"):
        load(made, outputs=("output.boxes.tripled",))


def test_a_coroutine_is_run_to_its_end_on_one_loop(load):
    loop = functools.cache(asyncio.get_running_loop)

    async def infer(x):
        await asyncio.sleep(0)
        assert loop() is asyncio.get_running_loop()
        return x * 2

    x = random((1, 4))
    assert_same(bound(load(infer))({"x": x}), {"output": 2 * x})


def test_results_may_come_and_go(load):
    def forward(x):
        return {"best": x.max(), "objects": [{"at": v} for v in x[0] if v > 0], "n": None}

    run = bound(load(module(forward), outputs=("objects",)))
    assert list(run({"x": [[1, 2, -1, -1]]})) == ["objects.0.at", "objects.1.at"]
    assert run({"x": -1})["objects"].shape == (0,)


def test_each_number_of_images_has_its_own_results(load):
    sizes = {"n": Size((2, 1), (("images", 0),))}
    one = {"images": PICTURES.with_shape((1, 3, 5, 5))}
    model = load(module(detect), {"images": PICTURES}, sizes=sizes).shaped(one)
    assert list(bound(model)(sample(one, 3))) == ["output_0.boxes", "output_0.scores"]


@pytest.mark.parametrize("half", [False, True])
def test_outputs_picks_what_is_sent_and_the_rest_may_be_anything(load, half):
    made = module(lambda x: {"a": {"b": x, "c": x * 2}, "ab": x, "cache": object()})
    assert list(load(made, outputs=("a",), half=half).outputs) == ["a.b", "a.c"]
    with pytest.raises(ScheddError, match=r"as 'cache'.* outputs = \[\"a.b\", \"a.c\", \"ab\"\]$"):
        load(made)
    with pytest.raises(ScheddError, match=r"no 'a\.d'; did you mean"):
        load(made, outputs=("a.d",))


@pytest.mark.parametrize(
    ("made", "inputs", "why"),
    [
        (lambda x: x * 2, X, "it is not a module"),
        (policy_models.Imitator(), X, "it is not a module"),
        (module(lambda x, t: x), X | {"t": TEXT}, "it reads the text 't' on the host"),
        (module(lambda x: (x, 1.5)), X, "'output_1' is made on the host"),
    ],
)
def test_work_on_the_host_is_never_captured(load, made, inputs, why):
    with pytest.raises(ScheddError, match=why), load(made, inputs).capturing():
        pass


@pytest.mark.parametrize(
    ("made", "settings", "message"),
    [
        (3, {}, "must return a torch.nn.Module .* not int"),
        (nn.Linear, {}, "not a class"),
        (lambda obs: obs["state"], {}, r"called as <lambda>\({'x': x}\).*KeyError: 'state'"),
        (lambda a, b: a, {}, r"takes \(a, b\), but it has no 'x'"),
        (module(lambda x, y: x), {}, r"takes \(x, y\), but declare"),
        (nn.Linear(3, 1), {}, "^the model does not take x: .*cannot be multiplied"),
        (lambda x: None, {}, "returned nothing"),
        (module(lambda x: x.to_sparse()), {}, "^output 'output' is sparse"),
        (lambda x: np.array([b"\xfe"]), {}, "^output 'output': 'utf-8' codec can't"),
        (types.SimpleNamespace(predict=abs), {}, "such as `model.predict`"),
        (lambda x: {"a.b": x, "a": {"b": x}}, {}, "two of its results would be called 'a.b'"),
        (lambda x: x, {"half": True}, "half is not for <lambda>"),
        (policy_models.describing(), {"outputs": ("a",)}, "outputs is not for a generator"),
    ],
)
def test_what_cannot_be_served_gets_one_line(load, made, settings, message):
    with pytest.raises(ScheddError, match=message) as caught:
        load(made, **settings)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("name", ["Broker", "Imitator", "closure", "Filter", "partial"])
@pytest.mark.parametrize("example", [{}, {"x": [[1.0, 2.0, 3.0, 4.0]]}])
def test_a_policy_remembers_each_client_apart(load, name, example):
    factory = getattr(policy_models, name)
    model, own = load(factory(), example=example), [factory(), factory()]
    run, started = bound(model), set()
    for number, client in enumerate([0, 0, 1, 0, 0, 1, 1, 1, 0, 0, 0, 1]):
        x = random((1, 4), number)
        model.inner.restore(client if client in started else None)
        assert_same(run({"x": x}), {"output": policy_models.call_directly(own[client], x)})
        model.inner.save(client)
        started.add(client)


def test_a_step_that_failed_is_undone_though_nobody_else_has_stepped(load):
    model, x = load(policy_models.Imitator()), random((1, 4))
    run = bound(model)
    model.inner.restore(None)
    run({"x": x})
    model.inner.save(0)
    answers = []
    for _ in range(3):
        model.inner.restore(0)
        answers.append(run({"x": x})["output"])
    assert len(np.unique(answers, axis=0)) == 1


def test_a_global_is_state_too(load):
    names = {"__name__": "robot"}
    exec("calls = 0\ndef act(x):\n global calls\n calls += 1\n return x * calls", names)
    assert load(names["act"]).inner.names == ("calls",)
    assert names["calls"] <= 1


class Remembering(nn.Module):
    past: list[torch.Tensor]

    def __init__(self):
        super().__init__()
        self.net, self.past = policy_models.network(), []
        self.register_buffer("total", torch.zeros(1, 6))

    def forward(self, batch: dict[str, torch.Tensor], task: str):
        self.past.append(batch["observation.state"])
        self.total.add_(self.net(self.past[0] + self.past[-1]))
        return [{"total": self.total * len(task)}], len(self.past)


def test_a_scripted_file_keeps_its_state_for_each_client(tmp_path):
    torch.jit.script(Remembering()).save(tmp_path / "a.ts")
    specs = {"observation.state": ROW, "task": TEXT}
    model = pytorch.load(Source("a.ts", str(tmp_path), specs), CPU)
    run = bound(model)
    for _ in range(2):
        model.inner.restore(None)
        own = Remembering()
        for seed in range(3):
            given = to_device(job := sample(specs, seed), "cpu")
            assert_same(run(job), on_host(name_results(own(given, given["task"]))))
            model.inner.save(0)
            model.inner.restore(0)


def quantised(net):
    return torch.jit.script(torch.ao.quantization.quantize_dynamic(net))


@pytest.mark.parametrize(
    ("file", "convert", "declared"),
    [
        ("a.pt", lambda net: torch.jit.trace(net, torch.ones(1, 4)), {}),
        ("a.pt2", torch.jit.script, X),
        ("a.torchscript", lambda net: torch.jit.freeze(torch.jit.script(net.eval())), X),
        ("a.jit", quantised, X),
    ],
)
def test_torchscript_gives_pytorchs_answer(tmp_path, load, file, convert, declared):
    made, x = convert(nn.Sequential(policy_models.network())), random((1, 4))
    made.save(tmp_path / file)
    for model in (pytorch.load(Source(file, str(tmp_path), declared), CPU), load(made)):
        assert not model.inner.names
        result = bound(model)(dict.fromkeys(model.inputs, x))
        assert_same(result, {"output": made(torch.tensor(x)).detach().numpy()})


class Coder:
    def __init__(self):
        self.gain = 2.0


class Decoding(nn.Module):
    levels: Coder | None

    def __init__(self):
        super().__init__()
        self.coder, self.levels = Coder(), None

    def forward(self, x):
        if self.levels is None:
            self.levels = Coder()
        return x * self.coder.gain


class Learning(Decoding):
    def forward(self, x):
        self.coder.gain += 1.0
        return x * self.coder.gain


def test_objects_of_classes_that_only_the_file_defines(tmp_path):
    """As torchvision's detectors hold."""
    for kind in (Decoding, Learning):
        saved = io.BytesIO(torch.jit.script(kind()).save_to_buffer())
        with zipfile.ZipFile(saved) as old, zipfile.ZipFile(tmp_path / "a.pt", "w") as new:
            for name in old.namelist():
                new.writestr(name, old.read(name).replace(b"Coder", b"Other"))
        if kind is Decoding:
            model = pytorch.load(Source("a.pt", str(tmp_path), X), CPU)
            assert not model.inner.names and (bound(model)({"x": 3})["output"] == 6).all()
    with pytest.raises(ScheddError, match="changes an object of a TorchScript class, in coder"):
        pytorch.load(Source("a.pt", str(tmp_path), X), CPU)


def test_an_error_in_torchscript_is_its_cause_and_no_traceback(load):
    with pytest.raises(ScheddError, match=r"\(RuntimeError: mat1 and mat2 [^\n]*3x1\)\)"):
        load(torch.jit.script(nn.Linear(3, 1)))


def test_init_finds_the_inputs_of_torchscript(tmp_path):
    torch.jit.trace(nn.Conv1d(2, 2, 1), torch.ones(3, 2, 9)).save(tmp_path / "traced.pt")
    torch.jit.script(nn.Sequential(nn.Linear(4, 2))).save(tmp_path / "scripted.pt")
    traced, scripted = (
        inspect_model(Source(name, str(tmp_path)), None) for name in ("traced.pt", "scripted.pt")
    )
    assert (traced.inputs, traced.guesses) == ({"input": TensorSpec("float32", (3, 2, 9))}, {})
    assert scripted.inputs == {"input": ROW} and scripted.guesses


def cut_short(_, path):
    torch.jit.script(nn.Linear(1, 1)).save(path)
    path.write_bytes(path.read_bytes()[:-200])


def disguised(trap, path):
    torch.save(trap, path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("a/constants.pkl", pickle.dumps((), 2))


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (torch.save, "it is a pickle"),
        (lambda trap, p: torch.save(trap, p, _use_new_zipfile_serialization=False), "a pickle"),
        (lambda trap, path: path.write_bytes(pickle.dumps(trap)), "it is a pickle"),
        (lambda _, path: path.write_text("version https://git-lfs.github.com"), "git lfs pull"),
        (cut_short, "cut short"),
        (disguised, "cannot load it"),
    ],
)
def test_other_files_called_pt_are_never_unpickled(tmp_path, save, message):
    save(Trap(tmp_path / "ran"), tmp_path / "a.pt")
    with pytest.raises(ScheddError, match=message) as caught:
        pytorch.load(Source("a.pt", str(tmp_path), X), CPU)
    assert "\n" not in str(caught.value) and not (tmp_path / "ran").exists()


def test_an_export_needs_none_of_the_classes_that_it_returns(tmp_path):
    pytree = torch.utils._pytree
    torch.export.register_dataclass(Found, serialized_type_name="elsewhere.Found")
    pytree._register_namedtuple(Pair, serialized_type_name="elsewhere.Pair")
    made = module(lambda batch: [Found(batch["a.b"] + 1, None, {"pair": Pair(-batch["a.b"], 3)})])
    torch.export.save(torch.export.export(made, ({"a.b": torch.ones(1, 4)},)), tmp_path / "a.pt2")
    for kind in (Found, Pair):
        pytree._deregister_pytree_node(kind)
    x = random((1, 4))
    expected = {"boxes": x + 1, "extra.pair.low": -x, "extra.pair.high": np.int64(3)}
    for declared, name in [({}, "batch_a_b"), ({"a.b": ROW}, "a.b")]:
        result = bound(pytorch.load(Source("a.pt2", str(tmp_path), declared), CPU))({name: x})
        assert_same(result, {f"output_0.{key}": value for key, value in expected.items()})
