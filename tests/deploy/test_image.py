"""The parts of the image that run without Docker: its two scripts."""

import os
import re
import subprocess
import sys
import tomllib

import pytest

from tests.conftest import ROOT
from tests.deploy.files import DEPLOY, compose_services, instructions, output_of
from tests.deploy.stack import as_root_with, as_user
from tests.service.processes import environment

KERNEL = """
import numba

@numba.njit(cache=True)
def twice(number):
    return 2 * number

assert twice(21) == 42
print("reused" if twice.stats.cache_hits else "compiled", numba.config.CPU_NAME)
"""
CAP_NET_RAW = 1 << 13


def script(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path


def test_a_container_reuses_the_images_kernels_and_never_writes_to_them(program, tmp_path):
    if "x86-64-v3 (supported" not in output_of(program("ld.so"), "--help"):
        pytest.skip("the image's kernels for other CPUs need AVX2")
    real = script(tmp_path / "real.py", f"#!{sys.executable}\n{KERNEL}")
    image, other_cpu = tmp_path / "image", tmp_path / "cpuinfo"
    image.mkdir()
    other_cpu.write_text("model name : another\n")

    def run(container, command="oddflow", cpu="/proc/cpuinfo", **variables):
        text = (DEPLOY / "docker" / "oddflow").read_text()
        text = text.replace("/tmp/kernels", str(tmp_path / container))
        text = text.replace("/opt/kernels", str(image)).replace("/proc/cpuinfo", str(cpu))
        script(tmp_path / "oddflow", text.replace("/opt/oddflow/bin/oddflow", str(real)))
        variables["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
        return output_of("sh", "-c", command, env=environment(**variables)).splitlines()

    def contents():
        return {path: path.read_bytes() for path in image.rglob("*") if path.is_file()}

    [step] = [line for line in instructions("RUN") if "oddflow compile" in line]
    own, best, *_ = run("build", step)
    (tmp_path / "build").replace(image)
    built = contents()
    real.touch()  # as a layer does
    assert own == "compiled None" and run("same") == ["reused None"]
    assert run("other", cpu=other_cpu) == [best.replace("compiled", "reused")]
    assert run("unknown", NUMBA_CPU_NAME="generic") == ["compiled generic"]
    assert contents() == built


def test_the_tap_keeps_cap_net_raw_and_nothing_else_of_root(root, program, open_folder):
    tap = compose_services(program, open_folder, "tap")["tap"]
    script(open_folder / "oddflow", "#!/bin/sh\nexec cat /proc/self/status\n")
    container = [*as_root_with(tap["cap_add"]), "env", f"PATH={open_folder}:/usr/bin:/bin"]

    def status(*command):
        lines = subprocess.check_output([*container, *command], text=True).splitlines()
        fields = dict(line.split(":", 1) for line in lines)
        return set(fields["Uid"].split() + fields["Gid"].split()), int(fields["CapPrm"], 16)

    assert status(DEPLOY / "docker" / tap["entrypoint"][0]) == ({"10001"}, CAP_NET_RAW)
    assert status(*as_user("10001:10001"), "oddflow") == ({"10001"}, 0)  # cap_add alone


def test_both_targets_end_as_the_user_that_owns_the_secrets():
    assert instructions("USER") == ["10001:10001"] * 2


def test_the_image_is_given_all_that_it_copies_and_installs():
    allowed = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = [f"{name}/" for name in project["tool"]["setuptools"]["package-dir"].values()]
    needed.append(project["project"]["readme"])
    for line in instructions("COPY"):
        if "--from" not in line:
            needed += [word for word in line.split()[:-1] if word[0] not in "-."]
    for name in needed:
        assert (ROOT / name).exists() and name.startswith(tuple(allowed))


def test_the_image_has_the_pytorch_that_the_tests_run_on():
    tested = re.search(r"^TORCH := (\S+)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1]
    assert f"TORCH={tested}" in instructions("ARG")


def test_make_upgrades_pip_before_it_asks_for_the_cpu_build(program):
    steps = output_of(program("make"), "--dry-run", "-B", "install", "DEVICE=cpu", cwd=ROOT)
    assert steps.index("--upgrade pip") < steps.index("whl/cpu") < steps.index(".[cpu,dev]")
