"""Trains and tests on labelled sets, and prints Markdown tables.

A set is a folder with train.pcap.gz, normal.pcap.gz and anomalous/CLASS.pcap.gz. Runs whose
results are in --work are not made again: use a new folder after a change to the models.
"""

import argparse
import sys
from pathlib import Path

from benchmarks.detection.plan import HALVES, MODES, plan, results_in
from benchmarks.detection.processes import make_all
from oddflow.models.presets import PRESETS

ROOT = Path(__file__).resolve().parents[2]


def parse(args: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.detection", description=__doc__)
    add = parser.add_argument
    add("modes", nargs="*", default=["main"], metavar="MODE", help=f"any of {', '.join(MODES)}")
    add("--data", type=Path, default=ROOT.parent / "shared" / "detection", metavar="FOLDER")
    add("--work", type=Path, default=ROOT / "build" / "detection", metavar="DIR")
    add("--sets", nargs="+", metavar="NAME", help="default: all")
    add("--seeds", nargs="+", type=int, default=[0, 1, 2], metavar="SEED", help="default: 0 1 2")
    add("--half", choices=HALVES, default="study", help="of the test flows (default: study)")
    add("--preset", choices=PRESETS, default="default")
    add("--device", choices=("auto", "cpu", "cuda"), default="auto")
    add("--effort", type=float, default=1.0, help="scales the number of training steps")
    add("--jobs", type=int, default=1, metavar="N", help="runs at once, on one core each if N > 1")
    add("--tables-only", action="store_true", help="run nothing, and print the results so far")
    options = parser.parse_args(args)
    if unknown := set(options.modes) - set(MODES):
        parser.error(f"no mode is called {unknown.pop()}: try {', '.join(MODES)}")
    if options.jobs < 1 or options.effort <= 0:
        parser.error("--jobs and --effort must be above 0")
    if not options.tables_only:
        found = sorted(path.parent.name for path in options.data.glob("*/train.pcap.gz"))
        options.sets = options.sets or found
        if not found or set(options.sets) - set(found):
            parser.error(f"the sets in {options.data} are: {', '.join(found) or 'none'}")
    return options


def main(args: list[str] | None = None) -> int:
    options = parse(args)
    wanted = (options.preset, options.effort, options.sets, options.seeds)
    outcomes = []
    if not options.tables_only:
        runs = [
            run for run in plan(options.modes, *wanted) if not run.result_in(options.work).exists()
        ]
        print(f"{len(runs)} runs to make, in {options.work}", file=sys.stderr)
        outcomes = make_all(runs, options)

    from benchmarks.detection.tables import markdown

    print(markdown(results_in(options.work, *wanted), options.modes, options.half))
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
