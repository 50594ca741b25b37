"""Training time, and distinct real flows a second on one core: python -m benchmarks.scoring.

With --beside, another installation of oddflow takes turns with this one on the same captures. So
`measure` uses only what every release has.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS, REPEATS = 3, 3
PEER_EFFORT = 0.05  # the weights make no difference to the speed


def measure(folder: str, capture: str) -> None:
    """Prints the best rate of all three detectors, with an empty cache and no head twice."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    import numpy as np

    from oddflow.captures import CaptureReader
    from oddflow.models.model import load
    from oddflow.models.results import Thresholds
    from oddflow.traffic.heads import Heads
    from oddflow.traffic.options import TrafficOptions

    model = load(folder, "cpu")
    options = TrafficOptions(snap_bytes=model.card.snap_bytes, windows=False)
    heads = Heads.concat(list(CaptureReader([capture], options)))
    encode = getattr(model.engines, "encode", model.contents.networks.preset.encode)
    heads = heads.take(np.unique(encode(heads), axis=0, return_index=True)[1])
    seconds = []
    for _ in range(REPEATS + 1):
        model.raw_scores.forget()
        start = time.process_time()
        results = model.judge(heads, Thresholds())
        seconds.append(time.process_time() - start)
    assert not np.isnan(results.scores).any()
    print(len(heads) / min(seconds[1:]))


def run(python: str, *args: object) -> str:
    # -P keeps this checkout off the other installation's path.
    done = subprocess.run([python, "-P", *map(str, args)], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("training", type=Path, help="a capture to train on")
    parser.add_argument("later", type=Path, help="a capture to score")
    parser.add_argument("--beside", metavar="PYTHON", help="the other installation's interpreter")
    parser.add_argument("--effort", type=float, default=1.0, help="as for `oddflow train`")
    args = parser.parse_args()
    efforts = {sys.executable: args.effort} | ({args.beside: PEER_EFFORT} if args.beside else {})
    with tempfile.TemporaryDirectory() as work:
        folders = {python: Path(work, str(number)) for number, python in enumerate(efforts)}
        for python, effort in efforts.items():
            start = time.perf_counter()
            options = "--out", folders[python], "--effort", effort, "--device", "cpu"
            run(python, "-m", "oddflow", "train", args.training, *options)
            if python == sys.executable:
                print(f"oddflow train, whole process: {time.perf_counter() - start:.0f} s")

        def rate(python: str) -> float:
            return float(run(python, __file__, "measure", folders[python], args.later))

        rounds = [list(map(rate, efforts)) for _ in range(ROUNDS)]
    ours, *others = map(statistics.median, zip(*rounds, strict=True))
    print(f"Distinct flows a second on one core: {ours:,.0f}")
    for theirs in others:
        print(f"The other installation: {theirs:,.0f}, so {ours / theirs:.1f} times")


if __name__ == "__main__":
    if sys.argv[1:2] == ["measure"]:
        measure(*sys.argv[2:])
    else:
        main()
