"""`trtgen verify` needs the makers' packages. `dflash` is small, so it is installed aside.

The cases that need `speculators` only run where that is installed.
"""

import os
import subprocess
import sys

import pytest

from tests.draft_heads.checkpoints import CASES
from trtgen import TrtgenError
from trtgen.config import LoadConfig
from trtgen.diagnostics.verify import verify
from trtgen.engine.folder import Engine
from trtgen.graph import draft_heads
from trtgen.loading import Loader


@pytest.fixture(scope="module", autouse=True)
def with_dflash(tmp_path_factory):
    packages = tmp_path_factory.mktemp("dflash")
    if "TRTGEN_TEST_MODELS" not in os.environ:  # That is set on machines that are offline.
        install = "-m", "pip", "install", "--quiet", "--no-deps", "--target", packages
        subprocess.run([sys.executable, *install, "dflash==0.1.0"], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(packages)
        yield


def verified(folder, speculate):
    return verify(Engine(folder), Loader(config=LoadConfig(speculate=speculate)), length=125)


@pytest.mark.parametrize("case", CASES)
def test_every_format_passes(case, built):
    pytest.importorskip("dflash" if case.startswith("dflash") else "speculators")
    report = verified(*built(case))
    assert report.passed and "draft-3" in [each.step for each in report.comparisons]


def test_a_wrong_head_fails_on_its_own(built, monkeypatch):
    pytest.importorskip("dflash")
    states = draft_heads.HeadLowering._states
    monkeypatch.setattr(draft_heads.HeadLowering, "_states", lambda self: states(self) + 1)
    assert verified(*built("dflash")).verdict.startswith("FAILED: the draft head differs")


def test_a_missing_package_and_other_drafters_are_named(built, monkeypatch):
    monkeypatch.setitem(sys.modules, "dflash", None)
    with pytest.raises(TrtgenError, match=r"needs dflash\. Run: pip install dflash"):
        verified(*built("dflash"))
    with pytest.raises(TrtgenError, match="ngram is neither"):
        verified(built("dflash")[0], "ngram")
