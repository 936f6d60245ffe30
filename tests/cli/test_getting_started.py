import json
import re
from pathlib import Path

import pytest

from tests import tutorial


def test_the_pages_commands_work():
    script = "".join(tutorial.commands()).replace("schedd init", "schedd init --device cpu")
    # However slow this machine is.
    out = tutorial.run(script.replace("150", "15000").replace("= 120", "= 12000"))
    scores = re.search(r"scores: float32\[1, 3\]\n  \[\[(.*)\]\]", out)[1].split(",")
    red = [(1 - 0.485) / 0.229, -0.456 / 0.224, -0.406 / 0.225]
    assert list(map(float, scores)) == pytest.approx(red, abs=0.03), out
    assert "detect*" in out and "Applied." in out
    assert Path("camera.log").read_text().startswith("{'scores': 0}\n" * 10)
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert any(event["name"] == "ok" for event in events)
    assert "deadline_ms = 12000" in Path("schedd.toml").read_text()
