"""Whether admission's promises hold on a real GPU. Needs a running broker."""

import argparse
import json
import math
import random
import statistics
import time
import urllib.request

from common import DECODE, HEAVY, MODEL_DIR, summary, timed
from prometheus_client.parser import text_string_to_metric_families

from schedd.config import load_config
from schedd.trials.bench.served import closed_loop
from schedd.trials.catalog import classifier, critical
from schedd.trials.daemon import trial_daemon
from schedd.trials.traffic import send_streams
from schedd.trials.verify import streams_of

DECODE_BYTES = 48 * 8192 * 8192 * 2
POOL = {
    "resnet": classifier("resnet50", 1),
    "resnet16": classifier("resnet50", 16),
    "vit": classifier("vit", 1),
    "vit16": classifier("vit", 16),
    "slow": timed(25),
}


def metric(daemon, name):
    with urllib.request.urlopen(f"{daemon.metrics_url}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    return next(s.value for family in families for s in family.samples if s.name == name)


def run_critical(daemon, status, seconds):
    """Each critical workload's answers, with all sources at full rate and starting together."""
    config = load_config(daemon.config_path)
    names = [name for name, workload in config.workloads.items() if workload.critical]
    streams = [stream for name in names for stream in streams_of(name, config, status, seconds)]
    answers = {name: [] for name in names}
    for stream, part in zip(streams, send_streams(daemon, streams), strict=True):
        answers[stream.workload] += part
    return {
        name: {
            **summary([answer.latency_ms for answer in part]),
            "predicted": status.workloads[name].predicted_ms,
            "deadline": round(status.workloads[name].deadline_ms, 1),
            "run_ms": status.workloads[name].run_ms,
            "problems": [answer.problem for answer in part if answer.problem][:2],
        }
        for name, part in answers.items()
    }


def caps(base, seconds):
    """The rate is the weights' size times the jobs finished, not schedd's own estimate."""
    with trial_daemon({**base, "workloads": {"decode": DECODE}}) as daemon:
        daemon.wait_ready()
        headroom = load_config(daemon.config_path).admission.headroom
        limit = metric(daemon, "schedd_budget_bandwidth_limit_bytes_per_second")
        measured_gbps = limit / (1 - headroom) / 1e9
        for share in (None, 0.25, 0.5):
            if share:
                daemon.reload(
                    workloads={"decode": DECODE | {"bandwidth_gbps": share * measured_gbps}}
                )
            with closed_loop(daemon, "decode") as load:
                time.sleep(seconds)
            gbps = load.jobs_per_s * DECODE_BYTES / 1e9
            print(json.dumps({"measured_gbps": measured_gbps, "cap": share, "gbps": gbps}))


def random_set(rng, run_ms):
    names = rng.sample(sorted(POOL), rng.randint(2, 4))
    shares = [rng.uniform(0.2, 1) for _ in names]
    load, promises = rng.uniform(0.3, 0.9), {}
    for name, share in zip(names, shares, strict=True):
        sources = rng.choice([1, 1, 2])
        rate_hz = min(100, 1000 * load * share / sum(shares) / (sources * run_ms[name]))
        promises[name] = critical(rate_hz, rng.uniform(0.4, 1.2) * 1000 / rate_hz, sources=sources)
    return {name: workload | promises.get(name, {}) for name, workload in POOL.items()}


def sets(base, seconds, count=20):
    """One daemon, reloaded for each seed. Models outside a set stay loaded and get no jobs."""
    background = {"heavy": HEAVY, "decode": DECODE}
    first = {name: workload | critical(0.1, 1000) for name, workload in POOL.items()}
    rows, admitted, seed = [], 0, 0
    with trial_daemon({**base, "workloads": first | background}) as daemon:
        run_ms = {name: w.run_ms for name, w in daemon.wait_ready().workloads.items()}
        print(daemon.log)
        with closed_loop(daemon, "heavy"), closed_loop(daemon, "decode"):
            while admitted < count and seed < 10 * count:
                status = daemon.reload(
                    workloads=random_set(random.Random(seed), run_ms) | background
                )
                if not status.reload.problem:
                    admitted += 1
                    result = run_critical(daemon, status, seconds)
                    print(seed, json.dumps(result))
                    rows += result.values()
                seed += 1
    ratios = [row["predicted"] / row["p100"] for row in rows]
    totals = {
        "sets": {"tried": seed, "admitted": admitted},
        "jobs": sum(row["jobs"] for row in rows),
        "misses": sum(row["misses"] for row in rows),
        "predicted_over_worst": {"median": statistics.median(ratios), "max": max(ratios)},
        "workloads": len(rows),
        "worst_above_predicted": sum(row["predicted"] < row["p100"] for row in rows),
        "p99_above_predicted": sum(row["predicted"] < row["p99"] for row in rows),
        "largest_excess_ms": max(r["p100"] - r["predicted"] for r in rows if r["p100"] < math.inf),
    }
    print(json.dumps(totals))


def main():
    checks = {check.__name__: check for check in (caps, sets)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("--broker", default="mqtt://127.0.0.1:1883")
    parser.add_argument("--seconds", type=float, default=5)
    options = parser.parse_args()
    base = {"broker": {"url": options.broker}, "model_dir": MODEL_DIR}
    checks[options.check](base, options.seconds)


if __name__ == "__main__":
    main()
