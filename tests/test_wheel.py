"""The wheel is whole, and scores outside the checkout."""

import json
import shutil
import subprocess
import sys
import zipfile

from tests.conftest import ROOT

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
    # From that folder, `-m` finds the wheel's copy first.
    score = [
        sys.executable,
        "-m",
        "oddflow",
        "score",
        ROOT / "samples" / "suspect.pcap.gz",
        "--json",
    ]
    lines = subprocess.run(score, cwd=site, check=True, capture_output=True).stdout.splitlines()
    assert len(lines) > 200
    assert all(json.loads(line)["scores"]["freeup"] is not None for line in lines)
    assert list(site.glob("oddflow/models/encoding/__pycache__/*.nbi"))  # so that copy ran
