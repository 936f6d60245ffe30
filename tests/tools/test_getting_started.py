import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

# Stands in for the reader, who waits for the daemon's log line, and then for some frames.
WAIT = "until schedd top --once --interval 0.1 2>&1 | grep -q 'is ready'; do kill -0 $!; done\n"
FRAMES = "until [ $(grep -c . camera.log) -ge 10 ]; do kill -0 $!; sleep 0.2; done\n"


def test_the_pages_commands_work():
    page = (ROOT / "docs/getting-started.md").read_text()
    install, *blocks = re.findall(r"^```sh\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    assert "pip install" in install  # which the tests of the package cover
    script = "".join(block + WAIT * block.startswith("schedd serve") for block in blocks)
    script = script.replace("schedd top --once\n", FRAMES + "schedd top --once\n")
    script = script.replace("cat > camera", "sleep 1\ncat > camera")  # one source at a time
    script = script.replace("schedd init", "schedd init --device cpu")
    # However slow this machine is.
    script = script.replace("150", "15000").replace("= 120", "= 12000")
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": f"{os.environ['PYTHONPATH']}:{ROOT}",
    }
    command = ["bash", "-euc", script]
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as shell:
        try:
            out, _ = shell.communicate(timeout=280)
        finally:
            if shell.returncode != 0:
                os.killpg(shell.pid, signal.SIGKILL)
    assert shell.returncode == 0, out
    scores = re.search(r"scores: float32\[1, 3\]\n  \[\[(.*)\]\]", out)[1].split(",")
    red = [(1 - 0.485) / 0.229, -0.456 / 0.224, -0.406 / 0.225]
    assert list(map(float, scores)) == pytest.approx(red, abs=0.03), out
    assert "detect*" in out and "Applied." in out
    assert Path("camera.log").read_text().startswith("{'scores': 0}\n" * 10)
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert any(event["name"] == "ok" for event in events)
    assert "deadline_ms = 12000" in Path("schedd.toml").read_text()
