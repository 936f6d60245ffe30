"""A robot policy of a real one's size. Its daemon needs the GPU to itself."""

import sys
from subprocess import run

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.gpu


def test_it_matches_a_direct_run_and_keeps_its_deadline_beside_a_busy_model(mosquitto):
    script = [sys.executable, ROOT / "benchmarks/policy.py", "--broker", mosquitto.url]
    assert run([*script, "--seconds", "4"], timeout=200).returncode == 0
