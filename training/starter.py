"""Remakes the starter weights: python -m oddflow.training.starter CAPTURE...

They hold no neighbours or profiles, so no training flow or host is shipped and no alert is raised.
"""

import sys

from oddflow.captures import CaptureReader
from oddflow.models.devices import choose_device
from oddflow.models.folder import STARTER
from oddflow.models.presets import PRESETS
from oddflow.traffic.options import TrafficOptions
from oddflow.training.sample import Sample
from oddflow.training.train import Trainer, Watcher

if __name__ == "__main__":
    preset = PRESETS["default"]
    reader = CaptureReader(sys.argv[1:], TrafficOptions(snap_bytes=preset.snap_bytes))
    sample = Sample.draw(reader, limit=sys.maxsize)
    trainer = Trainer(sample, preset, device=choose_device("auto"))
    trainer.train(STARTER, Watcher(note=print), with_neighbours=False)
