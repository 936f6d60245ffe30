"""A deadline of 2 ms, against the real card."""

import math

import pytest

from schedd.config import load_config
from schedd.daemon.control.overhead import saved_overheads
from schedd.devices.probe import probe_gpu
from schedd.trials.catalog import critical, small
from schedd.trials.traffic import percentile, send_streams
from schedd.trials.verify import streams_of
from tests.support import serving

pytestmark = pytest.mark.gpu


def test_a_small_model_is_promised_two_ms(mosquitto):
    workloads = {"policy": small() | critical(200, 2)}
    with serving(mosquitto, workloads, device={"id": "cuda:0"}) as daemon:
        status, config = daemon.wait_ready(), load_config(daemon.config_path)
        promise = status.workloads["policy"]
        charged = saved_overheads(config, probe_gpu({}, measure=False).device_name)
        assert [each.origin for each in charged.values()] == ["measured"] * 2
        assert promise.promise_kept and promise.predicted_ms <= 2
        print(f"predicted {promise.predicted_ms} ms via {promise.promised_via}")
        (stream,) = streams_of("policy", config, status, 2)
        for way, url in (("socket", status.socket), ("mqtt", daemon.url)):
            (answers,) = send_streams(daemon, [stream._replace(url=url)])
            seen = [a.latency_ms - a.timing.run_ms if a.timing else math.inf for a in answers]
            overheads = [round(percentile(seen, p), 3) for p in (50, 90, 99)]
            print(f"{way}: charged {charged[way].value:.3g}; p50, p90, p99 seen {overheads}")
            assert way == "mqtt" or overheads[0] < math.inf
