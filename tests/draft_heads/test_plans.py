"""TensorRT-RTX builds plans without a GPU, so a head's steps can be lowered and built anywhere."""

import pytest

from tests.checkpoints import H100
from trtgen.backends import tensorrt
from trtgen.engine import draft_head
from trtgen.engine.compiler import PlanRecipe
from trtgen.engine.folder import Engine
from trtgen.executor.cuda.lowering import Lowering
from trtgen.step.drafters.catalog import make_drafter, open_draft_engine
from trtgen.step.model import Model, ModelWeights
from trtgen.step.ops import ModelOp
from trtgen.step.shape import PassShape, ProposalShape

pytest.importorskip("tensorrt_rtx", reason="TensorRT-RTX has no build for this platform")


def recipes_of(folder, speculate, num_sequences):
    engine = Engine(folder)
    head = open_draft_engine(speculate, engine)
    target, weights = (ModelWeights(e.config, e.precision, e.weights) for e in (engine, head))
    drafter = make_drafter(Model(target), weights, num_drafts=None)
    update = drafter.update(PassShape("decode", num_sequences, num_sequences))
    lowering = Lowering(H100)
    for op in [*update, *drafter.propose(ProposalShape(3, num_sequences, 8 * num_sequences))]:
        if isinstance(op, ModelOp):
            lowering.tasks(op)
    return lowering.recipes


@pytest.mark.parametrize(
    ("case", "num_sequences", "rounded"),
    [("dflash2", 1, False), ("eagle3", 1, True), ("mtp", 8, False)],
)
def test_the_plans_of_a_head_build(case, num_sequences, rounded, built, monkeypatch):
    if rounded:
        monkeypatch.setitem(draft_head.MIN_ROUNDED_WEIGHTS, case, 0)
    recipes = recipes_of(*built(case, dtype="float16"), num_sequences).values()
    graphs = [recipe.graph for recipe in recipes if isinstance(recipe, PlanRecipe)]
    assert len(graphs) >= 5 and all(map(tensorrt.build_plan, graphs))
