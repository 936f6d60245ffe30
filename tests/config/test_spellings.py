"""A config means the same however it was saved or its numbers were typed."""

import tomllib

import pytest
import tomli_w

from schedd.config import load_config
from schedd.errors import ScheddError
from tests.support import ROOT

IMAGE = """
[workloads.see]
model = "see.onnx"
inputs.x = { dtype = "float32", shape = [1, 3, "h", "w"] }
sizes = { h = [16, 32], w = { max = 4 } }
image = { resize = "letterbox", fill = 114, bits = 8, scale = 1.0, mean = [104.0], std = 2 }
"""
SHIPPED = {path.stem: path.read_text() for path in sorted(ROOT.glob("configs/*.toml"))}


def load(folder, text):
    (folder / "robot.toml").write_bytes(text.encode())
    return load_config(folder / "robot.toml")


def retyped(value, kind):
    if isinstance(value, dict):
        return {key: retyped(each, kind) for key, each in value.items()}
    if isinstance(value, list):
        return [retyped(each, kind) for each in value]
    return kind(value) if type(value) in (int, float) and value % 1 == 0 else value


@pytest.mark.parametrize("text", [IMAGE, *SHIPPED.values()], ids=["image", *SHIPPED])
def test_a_mark_crlf_and_either_kind_of_number_change_nothing(tmp_path, text):
    clean = load(tmp_path, text)
    assert load(tmp_path, "\ufeff" + text.replace("\n", "\r\n")) == clean
    for kind in (int, float):
        assert load(tmp_path, tomli_w.dumps(retyped(tomllib.loads(text), kind))) == clean


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ('node =\u00a0"robot"', "NO-BREAK SPACE"),
        ("node = \u201crobot\u201d", "LEFT DOUBLE QUOTATION MARK"),
    ],
)
def test_a_character_that_only_looks_right_is_named(tmp_path, line, name):
    with pytest.raises(ScheddError, match=f"line 2, .* a {name} is there"):
        load(tmp_path, f"# pasted\r\n{line}\r\n")
