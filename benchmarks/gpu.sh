#!/usr/bin/env bash
# Every test and benchmark that needs a GPU: benchmarks/gpu.sh [SET]
# SET is a folder with train.pcap.gz, normal.pcap.gz and anomalous/. With it, both presets are
# also trained in full, and their AUC in half precision is compared with float32.
set -euo pipefail
python=${PYTHON:-.venv/bin/python}
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT

$python -m pytest -m gpu
$python -m benchmarks.disenmamba --device cuda
$python -m oddflow train samples/normal.pcap.gz --out "$work/sample" --device cuda --effort 0.1
$python -m benchmarks.models --model "$work/sample" --device cuda
$python -m benchmarks.service --train --device cuda start cli python http ceiling

if [ $# -gt 0 ]; then
    for preset in default paper; do
        $python -m oddflow train "$1/train.pcap.gz" --out "$work/$preset" --preset $preset --device cuda
        $python -m benchmarks.precision "$work/$preset" "$1/normal.pcap.gz" "$1/anomalous"
    done
fi
