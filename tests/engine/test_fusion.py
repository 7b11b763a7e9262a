"""Which work TensorRT-RTX puts into one kernel, as its builder logs it. That needs no GPU."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from trtgen.graph.builder import DTYPES
from trtgen.graph.inputs import Precision
from trtgen.graph.subgraphs import Subgraph
from trtgen.graph.writer import lower_subgraph
from trtgen.models.catalog import describe

trt = pytest.importorskip("tensorrt_rtx", reason="TensorRT-RTX has no build for this platform")

GPT2 = {"model_type": "gpt2", "n_layer": 1}
LLAMA = {"model_type": "llama", "num_hidden_layers": 1, "tie_word_embeddings": True}


def inputs_of_kernels(graphs):
    lines = []

    class Logger(trt.ILogger):
        def log(self, severity, message):
            lines.extend(message.splitlines())

    builder = trt.Builder(logger := Logger())
    for graph in graphs:
        network, config = builder.create_network(0), builder.create_builder_config()
        assert trt.OnnxParser(network, logger).parse(graph)
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        assert builder.build_serialized_network(network, config)
    return [line.partition("Outputs:")[0] for line in lines if "LayerType:" in line]


@pytest.fixture(scope="module")
def in_new_process():
    """TensorRT keeps one logger for the life of a process."""
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        yield lambda *call: pool.submit(*call).result()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("hf_config", [GPT2, LLAMA], ids=["gpt2", "llama"])
def test_the_head_does_not_repeat_the_final_norm_for_each_logit(hf_config, dtype, in_new_process):
    config, precision = describe(hf_config)[1], Precision(DTYPES[dtype])
    graphs = [
        lower_subgraph(config, precision, p).steps[0].SerializeToString()
        for p in (Subgraph("final_norm", 1), Subgraph("head", 1))
    ]
    kernels = in_new_process(inputs_of_kernels, graphs)
    (head,) = (inputs for inputs in kernels if "Name: head.weight" in inputs)
    assert any("final_norm." in inputs for inputs in kernels) and "final_norm." not in head
