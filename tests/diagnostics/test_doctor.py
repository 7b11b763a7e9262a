import json
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.cli.command import trtgen
from trtgen import host
from trtgen.diagnostics.findings import check_packages, check_quota, check_tensorrt, check_triton


def findings(done):
    return {finding["check"]: finding for finding in json.loads(done.stdout)}


def test_a_missing_gpu_is_a_finding_with_a_cure(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = trtgen("doctor", "--json")
    assert (done.returncode, done.stderr) == (0, "")
    found = findings(done)
    assert (found["GPU"]["status"], found["engine"]["status"]) == ("warning", "ok")
    assert (found["imports"]["status"], found["quantized matmul"]["status"]) == ("ok", "ok")
    assert found["Triton"]["status"] == "ok" or sys.platform == "darwin"
    assert all(finding["cure"] for finding in found.values() if finding["status"] != "ok")


def test_a_broken_install_is_an_error(monkeypatch, tmp_path):
    (tmp_path / "onnxruntime.py").write_text("import os; os._exit(139)")
    (tmp_path / "half_removed-1.0.dist-info").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    done = trtgen("doctor")
    assert done.returncode == 1
    assert "died with status 139" in done.stdout and "Traceback" not in done.stderr


def test_failed_imports_are_findings_and_the_imported_triton_is_reported(monkeypatch, tmp_path):
    (tmp_path / "numpy.py").write_text("raise ImportError('undefined symbol: cblas_sgemm')")
    (tmp_path / "triton.py").write_text("__version__ = '3.1.0'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    done = trtgen("doctor", "--json")
    assert (done.returncode, done.stderr) == (1, "")
    found = findings(done)
    assert "numpy cannot be imported. ImportError: undefined symbol" in found["imports"]["detail"]
    assert found["Triton"]["detail"] == f"3.1.0, imported from {tmp_path}"
    assert found["Triton"]["status"] != "ok" and found["engine"]["status"] == "error"


@pytest.mark.gpu
def test_a_working_gpu():
    done = trtgen("doctor", "--json")
    found = findings(done)
    assert done.returncode == 0, found
    checks = "imports", "driver", "GPU", "NVRTC", "Triton", "engine", "quantized matmul"
    assert {found[check]["status"] for check in checks} == {"ok"}
    assert "cuda" in found["engine"]["detail"]


@pytest.mark.parametrize(
    ("version", "capability", "status"),
    [
        ("TensorRT-RTX 1.6.1.120", 89, "ok"),
        ("TensorRT-RTX 1.6.1.120", 90, "warning"),
        ("TensorRT-RTX 1.7.0", 90, "error"),
        ("TensorRT-RTX 1.7.0", 120, "ok"),
        ("TensorRT 10.15.1", 90, "ok"),
        ("TensorRT 10.15.1", 80, "ok"),
        ("TensorRT 10.15.1", 75, "error"),
        ("TensorRT-RTX 1.6.1.120", 75, "error"),
    ],
)
def test_tensorrt_against_the_card(version, capability, status):
    assert check_tensorrt(version, [capability]).status == status


def test_packages_for_another_cuda():
    good = {"cuda-bindings": "13.0.1", "tensorrt-rtx-cu13-libs": "1.6", "torch": "2.11.0+cpu"}
    assert check_packages(good).status == "ok"
    assert check_packages(good | {"torch": "2.9.0+cu128"}).status == "warning"
    finding = check_packages(good | {"tensorrt-cu12": "10.15"}, uses_rtx=False)
    assert finding.status == "error" and "tensorrt-cu12" in finding.cure
    assert check_packages(good | {"tensorrt-cu12": "10.15"}).status == "warning"
    assert check_packages(good | {"tensorrt-rtx-cu12": "1.6"}).status == "error"


def test_triton_is_needed_only_on_a_gpu():
    for version in None, "3.5.1":
        assert check_triton(version, "", needed=True).status == "error"
        assert check_triton(version, "", needed=False).status == "warning"


def test_triton_is_trusted_where_the_install_allows_it():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    requirements = [Requirement(line) for line in project["dependencies"]]
    allowed = [each.specifier for each in requirements if each.name.startswith("triton")]
    assert len(allowed) == 2
    for version in "3.5.1", "3.6.0.post1", *(f"3.{minor}.0" for minor in range(6, 20)):
        trusted = check_triton(version, "", needed=True).status == "ok"
        assert {version in specifier for specifier in allowed} == {trusted}


def test_quota_against_thread_pools():
    assert check_quota(None, 64, {}).status == "ok"
    assert "OMP_NUM_THREADS=3" in check_quota(4, 64, {}).cure
    assert check_quota(4, 64, {"OMP_NUM_THREADS": "3"}).status == "ok"
    assert check_quota(4, 64, {"OMP_NUM_THREADS": "3", "MKL_NUM_THREADS": "9"}).status == "warning"
    assert 'wait="sleep"' in check_quota(0.5, 64, {"OMP_NUM_THREADS": "1"}).cure


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 2.5),
        ("0::/", {"cpu.max": "max 100000"}, None),
        (
            "1:cpu,cpuacct:/x\n0::/",
            {"cpu/cpu.cfs_quota_us": "5\n", "cpu/cpu.cfs_period_us": "10"},
            0.5,
        ),
    ],
)
def test_reading_the_quota(membership, files, quota, tmp_path, monkeypatch):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    monkeypatch.setattr(host, "MEMBERSHIP", tmp_path / "membership")
    assert host.cpu_quota() == quota
