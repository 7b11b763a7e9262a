import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.checkpoints import edit_json, save, tiny_model
from tests.inputs.kinds import make, ours_for
from trtgen import Generator, TrtgenError

TEXTS = ["a b c d", "e<unk>", "<unk>f g"]


@pytest.fixture(scope="module")
def tokenizer():
    return make("metaspace", pad_token="<unk>", eos_token="<|im_end|>")


@pytest.fixture(scope="module")
def generator(tokenizer, tmp_path_factory):
    folder = save(tiny_model("llama", eos_token_id=1), tmp_path_factory.mktemp("model"))
    tokenizer.save_pretrained(folder)
    with Generator(folder, "cpu") as generator:
        yield generator


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("tensors", [None, "np", "pt"])
def test_a_padded_batch_runs_as_its_prompts_do_alone(generator, tokenizer, side, tensors):
    alone = [generator.generate(text, max_new_tokens=3) for text in TEXTS]
    padding = {"padding": "max_length", "max_length": 12, "padding_side": side}
    batch = tokenizer(TEXTS, return_tensors=tensors, **padding)
    assert generator.generate(batch, max_new_tokens=3) == alone
    assert generator.generate(dict(batch), max_new_tokens=3) == alone
    assert generator.generate([tokenizer(t, **padding) for t in TEXTS], max_new_tokens=3) == alone

    single = tokenizer(TEXTS[0], return_tensors=tensors, **padding)
    assert generator.generate(single, max_new_tokens=3) == (alone[:1] if tensors else alone[0])
    assert [c.token_id for c in generator.stream(single, max_new_tokens=3)] == alone[0].token_ids
    for bare in batch.input_ids, {"input_ids": batch.input_ids}:
        with pytest.raises(ValueError, match=r"pad token 0.*attention_mask"):
            generator.generate(bare)
    with pytest.raises(ValueError, match="takes one prompt"):
        generator.stream(batch)


def test_rows_that_do_not_look_padded_run_whole(generator):
    for rows in [[0, 5, 6], [0, 7, 8]], [[5, 0, 6], [7, 8, 9]], [[0, 5], [6]]:
        results = generator.generate(rows, max_new_tokens=1)
        assert [result.prompt_tokens for result in results] == list(map(len, rows))


def test_without_a_pad_token_the_end_token_counts_as_one():
    with pytest.raises(ValueError, match="pad token 2"):
        ours_for(make("metaspace", eos_token="<|im_end|>")).prompts_in([[2, 5], [6, 7]])


def test_the_configs_pad_token_counts_for_an_array(tiny):
    with pytest.raises(ValueError, match="pad token 0"):
        tiny.generate(np.array([[5, 0], [6, 7]]))


@pytest.mark.parametrize("mask", [[1], [[1, 1]], [1, 2], [[1], [1]], "11", 1])
def test_a_mask_that_does_not_fit(generator, mask):
    with pytest.raises(ValueError, match="attention_mask"):
        generator.generate({"input_ids": [5, 6], "attention_mask": mask})


def test_the_end_tokens_of_the_configs_and_of_the_tokenizer_both_count(generator):
    for end in 1, 2:
        options = {"logit_bias": {end: 99}, "max_new_tokens": 3}
        assert generator.generate("a", **options).token_ids == [end]
        assert generator.generate("a", ignore_eos=True, **options).token_ids == [end] * 3


def test_the_tokenizers_end_token_in_a_folder_of_format_1(tmp_path):
    old = Path(__file__).parents[1] / "engine" / "format1" / "gemma2-bfloat16"
    engine = shutil.copytree(old, tmp_path / "engine")
    edit_json(engine / "trtgen.json", special_tokens={"eos_token": "7"})
    with Generator(engine, "cpu") as generator:
        (end,) = generator.encode("7")
        assert generator.generate([5], logit_bias={end: 99}).token_ids == [end]


@pytest.mark.parametrize("name", ["pixel_values", "pixel_values_videos", "input_features"])
def test_a_processors_output_must_hold_only_text(name):
    tokenizer = ours_for(make("byte level"))
    output = {"input_ids": [[5, 6]], "mm_token_type_ids": [[0, 0]]}
    assert tokenizer.encode(output | {name: None}) == [5, 6]
    for read in tokenizer.encode, tokenizer.prompts_in:
        with pytest.raises(TrtgenError, match=f"has the field {name}, and trtgen takes only text"):
            read(output | {name: np.ones((1, 3))})
