"""Runs `schedd bench` from this checkout and from another, with their rounds taking turns.

A host's speed drifts by more than two versions differ, so one run after the other tells nothing.
Each has a network namespace of its own, since a GPU takes only one daemon in each.
"""

import argparse
import contextlib
import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

COMPARED, PARTS = ("socket", "mqtt"), ("way_in", "in_daemon")
ISOLATED = ["unshare", "--net", *["--map-root-user"] * bool(os.geteuid())]
WITH_LOOPBACK = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def take_turns(tree, give, take):
    """Becomes that checkout's `schedd`. Once the other has ended, it no longer waits."""
    (source,) = Path(tree).glob("schedd/**/bench/contender.py")
    module = ".".join(source.relative_to(tree).with_suffix("").parts)
    contender = importlib.import_module(module).Contender
    play = contender.round

    def play_in_turn(self, *arguments):
        if self.setup in COMPARED:
            with contextlib.suppress(BrokenPipeError):
                os.write(give, b"!")
            os.read(take, 1)
        return play(self, *arguments)

    contender.round = play_in_turn
    os.read(take, 1)  # loading would disturb the other's profiles
    importlib.import_module("schedd.cli").main()


def start(tree, give, take, arguments):
    code = f"import checkouts; checkouts.take_turns({str(tree)!r}, {give}, {take})"
    paths = [tree, Path(__file__).parent.absolute(), os.environ.get("PYTHONPATH", tree)]
    return subprocess.Popen(
        [*ISOLATED, *WITH_LOOPBACK, sys.executable, "-c", code, "bench", *arguments],
        cwd=tree,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))},
        stdout=sys.stderr,
        pass_fds=(give, take),
    )


def rows_of(path):
    """From the fields that the raw files of all versions have."""
    from common import summary

    from schedd.trials.bench.records import Pace, per_second
    from schedd.trials.bench.sender import with_misses

    times, paces = defaultdict(lambda: defaultdict(list)), defaultdict(list)
    for record in map(json.loads, path.read_text().splitlines()):
        if record.get("setup") in COMPARED:
            row = record["setup"], record.get("background", "alone")
            for latencies in record.get("latencies", {}).values():
                for part in ("client", *PARTS):
                    times[row][part] += with_misses(latencies[part])
                paces[row].append(record.get("pace") and Pace(**record["pace"]))
    return {
        row: summary(each["client"])
        | {part: summary(each[part])["p50"] for part in PARTS}
        | {"background_per_s": round(per_second(paces[row]) or 0, 1)}
        for row, each in times.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options are the bench's.")
    parser.add_argument("other", type=Path, help="a folder that holds the other's schedd/")
    options, arguments = parser.parse_known_args()
    trees = {"other": options.other.absolute(), "this": Path(__file__).absolute().parents[1]}
    (first_take, second_give), (second_take, first_give) = os.pipe(), os.pipe()
    os.write(second_give, b"!")
    with tempfile.TemporaryDirectory() as folder:
        ends = (first_give, first_take), (second_give, second_take)
        benches = [
            start(tree, *pair, [*arguments, "--out", f"{folder}/{name}"])
            for (name, tree), pair in zip(trees.items(), ends, strict=True)
        ]
        for descriptor in (*ends[0], *ends[1]):
            os.close(descriptor)
        if sum(bench.wait() != 0 for bench in benches):
            sys.exit("a benchmark failed")
        rows = {name: rows_of(Path(folder, f"{name}.jsonl")) for name in trees}
    for row in sorted(rows["this"]):
        for name in trees:
            print(f"{', '.join(row):16}{name:7}{rows[name][row]}")


if __name__ == "__main__":
    main()
