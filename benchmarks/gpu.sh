#!/usr/bin/env bash
# Every benchmark and test that needs a GPU, within 10 minutes: benchmarks/gpu.sh SET
# SET is a folder with train.pcap.gz, normal.pcap.gz and anomalous/. Install mamba-ssm and
# causal-conv1d first, or DisenMamba has no peer. A step that fails or runs out of time does not
# stop the others. Logs and models stay in $OUT, where a second run resumes the training.
set -uo pipefail
data=${1:?usage: benchmarks/gpu.sh SET}
python=${PYTHON:-.venv/bin/python}
out=${OUT:-build/gpu}
deadline=585
mkdir -p "$out"
: >"$out/failed"

# step NAME SECONDS MODULE ARGUMENT...
step() {
    local name=$1 seconds=$(($2 < deadline - SECONDS ? $2 : deadline - SECONDS))
    shift 2
    timeout -k 5 $((seconds > 0 ? seconds : 1)) "$python" -u -m "$@" >"$out/$name.log" 2>&1 ||
        echo "$name (status $?)" >>"$out/failed"
    printf '\n## %s, at %d s\n\n%s\n' "$name" $SECONDS "$(tail -n 80 "$out/$name.log")"
}

precision() {
    step "$1-precision" 60 benchmarks.precision "$2" "$data/normal.pcap.gz" "$data/anomalous"
}

"$python" -c 'from oddflow.models.devices import choose_device; choose_device("cuda")' || exit 1

# Timings have the GPU to themselves.
step train 100 oddflow train "$data/train.pcap.gz" --out "$out/default" --device cuda --effort 0.3
step disenmamba 120 benchmarks.disenmamba --device cuda --presets paper
step models 70 benchmarks.models --model "$out/default" --capture "$data/normal.pcap.gz" --device cuda
step service 80 benchmarks.service --train --device cuda http

step tests $deadline pytest -q -m gpu &
precision default "$out/default" &
name=$(basename "$data")
step paper $deadline benchmarks.detection main --preset paper --seeds 0 --half published \
    --data "$(dirname "$data")" --sets "$name" --work "$out" --device cuda
precision paper "$out/models/main-paper-effort1-$name-seed0"
wait

if [ -s "$out/failed" ]; then
    printf '\nFailed, or out of time (status 124):\n%s\n' "$(cat "$out/failed")"
    exit 1
fi
