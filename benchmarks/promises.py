"""Whether admission's promises hold: `sets` for deadlines, and `caps` for bandwidth.

In a set, every source has a process of its own, and all start at once, which is the worst case.
A job that is not ok, or ends after its deadline at the client, is a miss.
"""

import argparse
import contextlib
import itertools
import json
import math
import random
import statistics
import sys
import time
import tomllib
import urllib.request

from common import MODEL_DIR, at_full_rate, verdict
from prometheus_client.parser import text_string_to_metric_families

from schedd.config import Config, load_config
from schedd.daemon.control.discovery import discover
from schedd.daemon.control.offline import admit_offline
from schedd.devices.partitions.acquire import find_partitions
from schedd.trials.bench.contender import Load, play
from schedd.trials.bench.records import Round
from schedd.trials.bench.served import closed_loop, served
from schedd.trials.bench.session import LOAD_S, transport_url
from schedd.trials.bench.setups import BACKGROUNDS
from schedd.trials.bench.slow_jobs import stalled_ms
from schedd.trials.bench.timer import timer, watching
from schedd.trials.broker import trial_broker
from schedd.trials.catalog import CPU_MODELS, GPU_MODELS, classifier, critical, small
from schedd.trials.daemon import trial_daemon

BEGAN = time.monotonic()
DECODE_BYTES = 48 * 8192 * 8192 * 2
MOST_SOURCES, MOST_RATE_HZ, MOST_DRAWS = 2, 200, 1000
POOL = {
    "policy": GPU_MODELS["policy"],
    "resnet": GPU_MODELS["resnet"],
    "resnet16": classifier("resnet50", 16),
    "vit-b": classifier("vit", 1),
    "vit-b16": classifier("vit", 16),
    "slow": {
        "model": "python:loads:timed",
        "args": {"ms": 25},
        "inputs": {"x": {"dtype": "float32", "shape": [1024]}},
    },
}
CPU_POOL = {name: small(2**n) for n, name in enumerate(POOL)}


def say(**figures):
    print(json.dumps({"at_s": round(time.monotonic() - BEGAN, 1), **figures}), flush=True)


def metric(daemon, name):
    with urllib.request.urlopen(f"{daemon.metrics_url}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    return next(s.value for family in families for s in family.samples if s.name == name)


def caps(base, options):
    """The rate is the weights' size times the jobs finished, not schedd's own estimate."""
    decode = GPU_MODELS["decode"]
    with trial_daemon({**base, "workloads": {"decode": decode}}) as daemon:
        daemon.wait_ready()
        headroom = load_config(daemon.config_path).admission.headroom
        limit = metric(daemon, "schedd_budget_bandwidth_limit_bytes_per_second")
        measured_gbps = limit / (1 - headroom) / 1e9
        for share in (None, 0.25, 0.5):
            if share:
                daemon.reload(
                    workloads={"decode": decode | {"bandwidth_gbps": share * measured_gbps}}
                )
            with closed_loop(daemon, "decode") as load:
                time.sleep(options.seconds)
            say(measured_gbps=measured_gbps, cap=share, gbps=load.jobs_per_s * DECODE_BYTES / 1e9)


def random_terms(seed, run_ms, least_ms):
    """In every second set, the quickest model has the least deadline."""
    rng = random.Random(seed)
    names = rng.sample(sorted(run_ms), rng.randint(min(2, len(run_ms)), min(4, len(run_ms))))
    shares = [rng.uniform(0.2, 1) for _ in names]
    load, terms = rng.uniform(0.3, 0.9), {}
    for name, share in zip(names, shares, strict=True):
        sources = rng.choice([1, 1, MOST_SOURCES])
        rate_hz = min(MOST_RATE_HZ, 1000 * load * share / sum(shares) / (sources * run_ms[name]))
        ends = max(least_ms, 2 * run_ms[name]), max(least_ms, 1200 / rate_hz)
        deadline_ms = math.exp(rng.uniform(*map(math.log, ends)))
        if seed % 2 == 0 and name == min(names, key=run_ms.get):
            deadline_ms = least_ms
        terms[name] = critical(round(rate_hz, 2), round(deadline_ms, 2), sources=sources)
    return terms


def admitted_sets(daemon, workloads, run_ms, options):
    """Each set's seed, terms and status. Models outside a set stay loaded, and get no jobs.

    A set is planned from the saved profiles first, since a daemon times its models again before it
    refuses one, which takes seconds.
    """
    config = load_config(daemon.config_path)
    settings = tomllib.loads(daemon.config_path.read_text())
    supply = discover(config, find_partitions(config), measure=False)
    for seed in range(options.seed, options.seed + MOST_DRAWS):
        terms = random_terms(seed, run_ms, options.least_deadline_ms)
        terms = {name: each | {"via": options.via} for name, each in terms.items()}
        drawn = {name: table | terms.get(name, {}) for name, table in workloads.items()}
        if admit_offline(Config.model_validate(settings | {"workloads": drawn}), supply).refused:
            continue
        status = daemon.reload(LOAD_S, workloads=drawn)
        if status.reload.problem:
            say(seed=seed, refused_only_by_the_daemon=status.reload.problem)
        else:
            yield seed, terms, status


def misses_in_stalls(played, name, deadline_ms, stalls):
    """Those that would have been on time but for the time that the host stood still."""
    return sum(
        (ms is None or ms > deadline_ms)
        and stalled_ms(stalls, due, ended) > max(0, (ended - due) * 1e3 - deadline_ms)
        for (owner, _), jobs in played.latencies.items()
        if owner == name
        for ms, due, ended in zip(jobs.client, jobs.due_s, jobs.ended_s, strict=True)
    )


def sets(base, options):
    """One daemon, reloaded for each set."""
    pool, models = (CPU_POOL, CPU_MODELS) if options.device == "cpu" else (POOL, GPU_MODELS)
    pool = {name: pool[name] for name in options.models}
    backgrounds = {name: models[name] for name in options.backgrounds}
    first = {name: table | critical(0.1, 1000) for name, table in pool.items()} | backgrounds
    rows, seeds = [], []
    with contextlib.ExitStack() as stack:
        daemon = stack.enter_context(trial_daemon({**base, "workloads": first}))
        sources = itertools.product(pool, range(MOST_SOURCES))
        senders = {source: stack.enter_context(served()) for source in sources}
        loader, watcher = stack.enter_context(served()), stack.enter_context(timer())
        status = daemon.wait_ready(LOAD_S)
        print(daemon.log, file=sys.stderr)
        url = transport_url(options.via, daemon, status)
        loader.tell("connect", url, daemon.node, "background")
        for name in backgrounds:
            loader.tell("prepare", name, 2)
        for (name, source), sender in senders.items():
            sender.tell("connect", url, daemon.node, f"{name}-{source}")
            sender.tell("prepare", name, 2)
        for process in (loader, *senders.values()):
            process.answer()

        run_ms = {name: status.workloads[name].run_ms for name in pool}
        for seed, terms, status in admitted_sets(daemon, pool | backgrounds, run_ms, options):
            parts = {
                (name, source): at_full_rate(
                    senders[name, source], name, each["rate_hz"], options.seconds
                )
                for name, each in terms.items()
                for source in range(each["sources"])
            }
            with watching(watcher) as stalls:
                load = Load(loader, list(backgrounds))
                played = play(Round("set"), parts, load, (0, options.seconds))
            for name, each in terms.items():
                row = verdict(played, name, status.workloads[name])
                row["in_stalls"] = misses_in_stalls(played, name, row["deadline"], stalls)
                say(seed=seed, workload=name, hz=each["rate_hz"], sources=each["sources"], **row)
                rows.append(row)
            seeds.append(seed)
            ending = time.monotonic() - BEGAN + options.seconds
            if len(seeds) == options.sets or ending > options.within:
                break
    if not rows:
        sys.exit(f"none of {MOST_DRAWS} sets was admitted")
    say(sets={"drawn": seeds[-1] + 1 - options.seed, "admitted": len(seeds)}, **totals(rows))


def totals(rows):
    ratios = [row["predicted"] / row["p100"] for row in rows]
    excesses = [row["p100"] - row["predicted"] for row in rows if row["p100"] < math.inf]
    return {
        "jobs": sum(row["jobs"] for row in rows),
        "misses": sum(row["misses"] for row in rows),
        "misses_in_stalls_of_the_host": sum(row["in_stalls"] for row in rows),
        "least_deadline_ms": min(row["deadline"] for row in rows),
        "predicted_over_worst": {"median": statistics.median(ratios), "max": max(ratios)},
        "workloads": len(rows),
        "worst_above_predicted": sum(row["predicted"] < row["p100"] for row in rows),
        "p99_above_predicted": sum(row["predicted"] < row["p99"] for row in rows),
        "largest_excess_ms": max(excesses, default=None),
    }


def main():
    checks = {check.__name__: check for check in (caps, sets)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("--device", default="cuda:0", help='"cpu" tries `sets` out on small models')
    parser.add_argument("--broker", help='a URL, or "embedded". Default: its own Mosquitto')
    parser.add_argument("--seconds", type=float, default=5, help="for each set or cap")
    parser.add_argument("--via", choices=("socket", "mqtt"), default="socket")
    parser.add_argument("--seed", type=int, default=0, help="of the first set that is drawn")
    parser.add_argument("--sets", type=int, default=20, help="how many admitted ones to run")
    parser.add_argument("--within", type=float, default=math.inf, help="seconds for the whole run")
    parser.add_argument("--least-deadline-ms", type=float, default=2)
    parser.add_argument("--models", nargs="+", choices=POOL, default=list(POOL))
    parser.add_argument("--backgrounds", nargs="+", choices=BACKGROUNDS, default=["vit", "decode"])
    options = parser.parse_args()
    with trial_broker(options.broker) as broker:
        base = {"device": {"id": options.device}, "model_dir": MODEL_DIR, **broker.settings}
        checks[options.check](base, options)


if __name__ == "__main__":
    main()
