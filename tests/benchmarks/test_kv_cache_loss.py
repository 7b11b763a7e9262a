from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.checkpoints import random_tokens, save, tiny_model


def test_the_loss_is_measured_against_the_plain_cache(run, tmp_path):
    folder = save(tiny_model("llama"), tmp_path / "model")
    words = list(map(str, random_tokens(60)))
    tokenizer = Tokenizer(models.WordLevel({word: int(word) for word in words}, words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    text = tmp_path / "text.txt"
    text.write_text(" ".join(words))

    plain, int8, fp8 = run("kv_cache_loss", folder, f"--tokens 40 --text {text}")
    assert [row["kv_cache_dtype"] for row in (plain, int8, fp8)] == ["auto", "int8", "fp8"]
    assert plain["positions"] == "0 to 39"
    assert 0 == plain["KL x 1000"] < int8["KL x 1000"] < fp8["KL x 1000"]
