"""The wheel is whole, and scores outside the checkout."""

import json
import shutil
import subprocess
import sys
import zipfile

from tests.conftest import ROOT

SUSPECT = ROOT / "samples" / "suspect.pcap.gz"
INSTALLED_AS = {
    "oddflow": "oddflow",
    "models": "oddflow/models",
    "service": "oddflow/service",
    "training": "oddflow/training",
}


def test_the_wheel_has_every_file_and_runs_by_itself(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    expected = set()
    for folder, package in INSTALLED_AS.items():
        copy = shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__", ".*")
        )
        files = (path for path in copy.rglob("*") if path.is_file())
        expected |= {f"{package}/{path.relative_to(copy).as_posix()}" for path in files}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        wheel.extractall(site)
    for folder, package in INSTALLED_AS.items():  # compiling the kernels again takes a minute
        for kernel in (ROOT / folder).rglob("__pycache__/*.nb?"):
            copy = site / package / kernel.relative_to(ROOT / folder)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(kernel, copy)
    # From that folder, `-m` finds the wheel's copy first.
    score = [sys.executable, "-v", "-m", "oddflow", "score", "--json", SUSPECT]
    done = subprocess.run(score, cwd=site, check=True, capture_output=True, text=True)
    heads = [flow for flow in map(json.loads, done.stdout.splitlines()) if not flow["window"]]
    assert len(heads) > 200 and all(flow["scores"]["freeup"] is not None for flow in heads)
    assert str(site / "oddflow" / "models" / "model.py") in done.stderr
    assert not any(f"{ROOT / folder}/" in done.stderr for folder in INSTALLED_AS)
