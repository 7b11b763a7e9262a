"""Which flavour of TensorRT a process imports. A stub stands for an installed `tensorrt`."""

import os
import sys

import pytest
from onnx import TensorProto, helper

from trtgen import Generator, TrtgenError
from trtgen.backends import tensorrt
from trtgen.backends.tensorrt.flavour import FLAVOUR_VARIABLE, library

pytest.importorskip("tensorrt_rtx")


@pytest.fixture
def install_standard(tmp_path, monkeypatch):
    """Start as a process that has not chosen yet, and return a function that installs a version."""

    def install(version):
        stub = f"__version__ = {version!r}\nclass ICudaEngine: pass\n"
        (tmp_path / "tensorrt.py").write_text(stub)
        monkeypatch.syspath_prepend(tmp_path)

    monkeypatch.setenv(FLAVOUR_VARIABLE, "")
    monkeypatch.delitem(sys.modules, "tensorrt", raising=False)
    library.cache_clear()
    yield install
    library.cache_clear()
    sys.modules.pop("tensorrt", None)


@pytest.fixture
def standard_plan(tmp_path):
    path = tmp_path / "model.engine"
    path.write_bytes(b"ftrt" + bytes(60))
    return path


@pytest.mark.parametrize("version", ["8.6.1", "10.15.1"])
def test_rtx_is_used_whatever_else_is_installed(version, install_standard):
    install_standard(version)
    assert tensorrt.is_rtx()


def test_the_variable_chooses_and_an_old_version_is_then_refused(install_standard, monkeypatch):
    install_standard("8.6.1")
    for value, message in ("standard", r"8\.6\.1 is too old"), ("other", "rtx or standard"):
        monkeypatch.setenv(FLAVOUR_VARIABLE, value)
        with pytest.raises(TrtgenError, match=message):
            library()


@pytest.mark.parametrize("kind", ["file", "object"])
def test_a_users_engine_chooses_for_children_too(kind, install_standard, standard_plan):
    install_standard("10.15.1")
    tensorrt.select_for(standard_plan if kind == "file" else __import__("tensorrt").ICudaEngine())
    assert (tensorrt.version(), os.environ[FLAVOUR_VARIABLE]) == ("TensorRT 10.15.1", "standard")


def test_an_engine_of_the_other_flavour_says_what_to_do(install_standard, standard_plan):
    install_standard("10.15.1")
    assert tensorrt.is_rtx()
    with pytest.raises(TrtgenError, match=f"Start the process with {FLAVOUR_VARIABLE}=standard"):
        Generator(standard_plan, "cpu")


def test_a_real_plan_of_rtx_is_recognised(install_standard, tmp_path, monkeypatch):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 4]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "relu", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    path = tmp_path / "model.engine"
    path.write_bytes(tensorrt.build_plan(model.SerializeToString()))
    install_standard("10.15.1")
    monkeypatch.setenv(FLAVOUR_VARIABLE, "standard")
    library.cache_clear()
    with pytest.raises(TrtgenError, match="built by TensorRT-RTX"):
        tensorrt.select_for(path)
