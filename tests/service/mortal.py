"""Runs an oddflow command that a marked flow can kill or hold up, with a short lease.

A file in the folder $MARKS marks the flows from one source port: see `Deployment.mark`. A worker
that dies is started again, by a fork, which saves importing torch each time.
"""

import os
import signal
import sys
import threading
import time
from pathlib import Path

from oddflow.cli import main
from oddflow.service import bus

ROLE = sys.argv[1]


def guard(owner, method, flows_of):
    real = getattr(owner, method)

    def guarded(self, batch, *args, **options):
        for mark in Path(os.environ["MARKS"]).glob(f"{ROLE}-*"):
            _, effect, port = mark.name.split("-")
            if int(port) in flows_of(batch)["src_port"]:
                print(f"met {mark.name}", flush=True)
                obey(effect, mark)
        return real(self, batch, *args, **options)

    setattr(owner, method, guarded)


def obey(effect, mark):
    if effect == "hold":
        while mark.exists():
            time.sleep(0.02)
        return
    if effect == "kill":  # "poison" stays
        mark.unlink()
    os.kill(os.getpid(), signal.SIGKILL)


def restart_when_killed():
    """Returns in each child. A child ends with this process, and gets its SIGTERM."""
    watched, held = os.pipe()
    while child := os.fork():
        signal.signal(signal.SIGTERM, lambda number, _, child=child: os.kill(child, number))
        if (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
            sys.exit(code)
    os.close(held)
    threading.Thread(target=lambda: os.read(watched, 1) or os._exit(1), daemon=True).start()


if __name__ == "__main__":
    bus.LEASE_SECONDS = float(os.environ["LEASE"])
    if ROLE == "worker":
        from oddflow.models.model import Model

        guard(Model, "judge", lambda heads: heads.flows)
        restart_when_killed()
    elif ROLE == "gateway":
        from oddflow.service.monitor.flow_log import log
        from oddflow.service.monitor.incidents import IncidentManager

        log.FLUSH_SECONDS = 0.3  # acks wait for it
        guard(IncidentManager, "add_scores", lambda batch: batch.results.flows)
    main()
