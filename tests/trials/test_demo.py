"""The demo fits itself to the machine. test_example_services.py runs it with its own models."""

import io
import re

import pytest
from rich.console import Console

from schedd.trials import demo
from tests.support import model


class NappingDemo(demo.Demo):
    """Its camera takes 20 ms, and its background 5 ms an image."""

    def _config(self, pace):
        config = super()._config(pace)
        for name, ms in (("camera", 20), ("heavy", 5 * self._batch)):
            config["workloads"][name] |= model("napping", args={"ms": ms})
        return config


@pytest.mark.serial
def test_a_machine_that_is_slower_than_it_seemed_gets_a_slower_camera_and_a_longer_job(monkeypatch):
    monkeypatch.setattr(demo, "_download", dict)
    monkeypatch.setattr(demo, "_TRIES", 12)
    monkeypatch.setattr(demo.Pace, "suited_to", lambda *_: demo.Pace.due_in(15))
    said = io.StringIO()
    rows = NappingDemo("cpu", 1, Console(file=said, width=200)).run()
    assert [row.label for row in rows] == ["alone", "fifo", "deadline"]
    assert "This machine is busy: trying 23 ms" in said.getvalue()
    deadline_ms, batch = re.search(r"due in (\d+) ms.\n.*batch of (\d+)", said.getvalue()).groups()
    assert int(deadline_ms) > 20 and int(batch) > 8
