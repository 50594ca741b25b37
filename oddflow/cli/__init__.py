"""The command line.

Every command module is imported for `--help`, so each imports NumPy, torch and the like inside
its function.
"""

from oddflow.cli import (
    alerts,
    deploy,
    evaluate,
    explain,
    flows,
    frame,
    hunt,
    research,
    score,
    service,
    train,
)

# A command takes its name and help from its function.
COMMANDS: list[frame.Command] = [
    hunt.hunt,
    flows.flows,
    train.train,
    train.calibrate,
    score.score,
    explain.explain,
    evaluate.evaluate,
    research.protocol,
    research.redundancy,
    service.serve,
    service.gateway,
    service.worker,
    service.capture,
    alerts.test_alert,
    deploy.secrets,
    deploy.compile,
]


def main(args: list[str] | None = None) -> None:
    frame.run(COMMANDS, evaluate.spread_captures(args))
