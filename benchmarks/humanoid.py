"""Runs a robot's config with every source at its full rate, each from a process of its own.

A job that is not ok, or ends after its deadline at the client, is a miss. Language models stream
without a break. Outside programs hold their turn, and draw with EGL where moderngl is installed.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

from common import at_full_rate, verdict

from schedd.config import load_config
from schedd.errors import ScheddError
from schedd.trials.bench.contender import Load, busy, play
from schedd.trials.bench.records import Pace, Round, per_second
from schedd.trials.bench.served import Served
from schedd.trials.bench.session import LOAD_S, transport_url
from schedd.trials.broker import trial_broker
from schedd.trials.daemon import trial_daemon
from schedd.trials.remote import Remote

PROMPT = "The robot picked up the cup and"
BEGAN = time.monotonic()


class Limb(Served):
    async def prepare_stream(self, workload):
        async def job(_):
            async for _part in self.client.stream(workload, prompt=PROMPT, max_tokens=128):
                self.finished.append(time.monotonic())
            self.finished.pop()  # the last token is counted as the job's end

        self.jobs[workload] = job

    async def prepare_hold(self, workload, run_ms, draws):
        """Gives what it does in its turn."""
        draw, doing = None, f"sleeps {run_ms / 2:g} ms"
        if draws:
            try:
                from renderer import renderer

                draw, name = renderer()
                doing = f"draws 1080p on {name}"
            except Exception as error:  # moderngl raises Exception itself
                doing += f", since it cannot draw ({error})"

        async def job(_):
            async with self.client.hold(workload) as grant:
                draw() if draw else time.sleep(run_ms / 2e3)
                return grant.timing

        self.jobs[workload] = job
        return doing


def say(text):
    print(f"[{time.monotonic() - BEGAN:5.0f} s] {text}", file=sys.stderr, flush=True)


def is_at_hand(name, folder):
    from huggingface_hub import hf_hub_download

    with contextlib.suppress(Exception):  # each release has its own errors for being offline
        return (folder / name).is_dir() or bool(hf_hub_download(name, "config.json"))
    return False


def settings_of(path, config, scratch):
    """The config, on ports of its own, and with a seeded GPT-2 for any that cannot be had."""
    settings = tomllib.loads(path.read_text()) | {"model_dir": str(config.model_dir)}
    for key in ("node", "broker", "socket", "metrics"):
        settings.pop(key, None)
    for name, table in settings["workloads"].items():
        model = table.get("model", "")
        language = model.startswith("hf:") and "inputs" not in table
        if language and not is_at_hand(model.removeprefix("hf:"), config.model_dir):
            say(f"{name}: {model} cannot be had, so it gets GPT-2 with seeded random weights")
            command = [sys.executable, "-m", "schedd.trials.language", scratch]
            subprocess.run(command, check=True, timeout=LOAD_S)
            table["model"] = f"hf:{scratch}"
    return settings


def prepare(process, name, workload, status, on_gpu):
    if workload.kind == "external":
        draws = workload.graphics and on_gpu
        return process.ask("prepare_hold", name, workload.run_ms, draws)
    return process.ask("prepare_stream" if status.streams else "prepare", name)


def rate(loads, action):
    """Each one's jobs or tokens a second while `action` runs, and what that returned."""
    with contextlib.ExitStack() as stack:
        finished = {name: stack.enter_context(busy([load])) for name, load in loads.items()}
        start = time.monotonic() + 0.2
        result = action()
        end = time.monotonic()
    rates = {name: per_second([Pace.of(times, start, end)]) for name, times in finished.items()}
    return rates, result


def run(options, stack):
    config = load_config(options.config)
    processes = {
        (name, source): stack.enter_context(Remote("humanoid:Limb"))
        for name, workload in config.workloads.items()
        for source in range(workload.sources if workload.critical else 1)
    }
    settings = settings_of(
        options.config, config, stack.enter_context(tempfile.TemporaryDirectory())
    )
    broker = stack.enter_context(trial_broker(options.broker))
    daemon = stack.enter_context(trial_daemon(settings | broker.settings))
    status = daemon.wait_ready(2 * LOAD_S)
    say(f"ready, with {broker.description}:\n{daemon.log}")

    parts, loads, doing = {}, {}, {}
    for (name, source), process in processes.items():
        workload, served = config.workloads[name], status.workloads[name]
        process.ask(
            "connect", transport_url(options.via, daemon, status), daemon.node, f"s{source}-{name}"
        )
        doing[name] = prepare(process, name, workload, served, config.device.id != "cpu")
        if workload.critical:
            parts[name, source] = at_full_rate(process, name, workload.rate_hz, options.seconds)
        elif workload.kind == "model":
            loads[name] = Load(process, [name], 1 if served.streams else 2)

    alone = {}
    for name, load in loads.items():
        alone |= rate({name: load}, lambda: time.sleep(options.alone_seconds))[0]
    say(f"all together, for {options.seconds:g} s")
    beside, played = rate(loads, lambda: play(Round("robot"), parts, None, (0, options.seconds)))

    report = {}
    for name in dict.fromkeys(name for name, _ in parts):
        report[name] = verdict(played, name, status.workloads[name])
        report[name] |= {"in_its_turn": doing[name]} if doing[name] else {}
    for name in loads:
        unit = "tokens" if status.workloads[name].streams else "jobs"
        report[name] = {f"{unit}_per_s": beside[name], f"{unit}_per_s_alone": alone[name]}
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(__file__).parent.parent / "configs/humanoid.toml"
    parser.add_argument("config", type=Path, nargs="?", default=default)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--alone-seconds", type=float, default=3, help="for each background")
    parser.add_argument("--via", choices=("socket", "mqtt"), default="socket")
    parser.add_argument("--broker", help='a URL, or "embedded". Default: its own Mosquitto')
    try:
        with contextlib.ExitStack() as stack:
            report = run(parser.parse_args(), stack)
            for name, row in report.items():
                print(json.dumps({"workload": name, **row}), flush=True)
    except ScheddError as error:
        sys.exit(f"error: {error}")
    sys.exit(any(row.get("misses") for row in report.values()))


if __name__ == "__main__":
    main()
