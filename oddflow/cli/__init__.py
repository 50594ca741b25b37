"""The command line.

Every command module is imported for `--help`, so each imports NumPy, torch and the like inside
its function.
"""

from oddflow.cli import flows, frame, score, service, train

# A command takes its name and help from its function.
COMMANDS: list[frame.Command] = [
    flows.flows,
    train.train,
    train.calibrate,
    score.score,
    service.serve,
    service.gateway,
    service.worker,
    service.capture,
]


def main(args: list[str] | None = None) -> None:
    frame.run(COMMANDS, args)
