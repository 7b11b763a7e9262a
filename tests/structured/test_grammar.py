"""Masks for tokenizers whose tokens have many bytes, and the limits of compiling."""

import json
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.inputs import kinds
from trtgen.errors import ArgumentError
from trtgen.inputs.processor import InputProcessor, ModelInfo
from trtgen.models.conventions import conventions_of
from trtgen.structured import compiler as grammar_compiler
from trtgen.structured.grammar import answer_rule, json_expression, literal
from trtgen.structured.guide import RUN, compute_ahead
from trtgen.structured.trial import Trials

PIECES = ["</s>", "<call>", "▁", "a", "b", "▁a", "ab", "ba", "aba", "▁ab", "é"]
MERGES = [("▁", "a"), ("a", "b"), ("b", "a"), ("ab", "a"), ("▁a", "b")]
SLOW = {"patternProperties": {f"^{n}x.*y{n}$": {"const": 1} for n in range(900)}}


def processor_for(tokenizer, vocabulary):
    return InputProcessor(ModelInfo(conventions_of("It", tokenizer, []), vocabulary, 99, 1))


@pytest.fixture(scope="module")
def processor():
    """SentencePiece, as Llama 2, Mistral and Gemma have it."""
    pieces = {piece: n for n, piece in enumerate(PIECES + [f"<0x{n:02X}>" for n in range(256)])}
    backend = Tokenizer(models.BPE(pieces, MERGES, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    backend.add_special_tokens(PIECES[:2])
    return processor_for(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>"), 280)


def params_of(processor, **options):
    return processor.process([3], options, streamed=False)[0].params


def allowed(guide, tokens):
    guide.follow(tokens, 0)
    bits = np.unpackbits(np.frombuffer(next(guide.masks()), np.uint8), bitorder="little")
    return np.flatnonzero(bits).tolist()


def walk(processor, params, seed):
    """The tokens of a random answer, without its end token."""
    guide, tokens, chance = processor.grammars.guide(params), [], random.Random(seed)
    while token := chance.choice(allowed(guide, tokens)):
        tokens.append(token)
    return tokens


def test_the_text_is_the_grammars_also_at_a_leading_space(processor):
    choices = ["ab", " ab", " a b", "é ß"]
    params, decode = params_of(processor, choices=choices), processor.tokenizer.decode
    assert {decode([3, *walk(processor, params, seed)])[1:] for seed in range(99)} == {*choices}


def test_bad_words_ban_exactly_the_tokens_that_complete_one(processor):
    words, chance = ["bab", "a a", "aé", "<call>", "s"], random.Random(0)
    guide, tokens = processor.grammars.guide(params_of(processor, bad_words=words)), []
    texts = [b"", b"", *map(processor.tokenizer.token_bytes, range(2, 280))]
    for _ in range(150):
        text = b"".join(texts[token] for token in tokens)
        fine = [t for t in range(280) if not any(w.encode() in text + texts[t] for w in words)]
        fine.remove(PIECES.index("<call>"))
        assert allowed(guide, tokens) == fine
        tokens.append(chance.choice([t for t in fine if 0 < t < 11 or texts[t] == b"\xc3"]))


def test_a_grammar_is_compiled_again_only_for_many_sequences_at_once(processor, monkeypatch):
    monkeypatch.setattr(grammar_compiler, "mask_threads", lambda: 3)
    params, guide = params_of(processor, regex="a+b+a"), processor.grammars.guide
    assert len({id(guide(params)._start) for _ in range(99)}) == 1
    guides = [guide(params) for _ in range(3 * RUN)]
    for _ in range(99):
        del guides[0]
        guides.append(guide(params))
    assert list(Counter(id(each._start) for each in guides).values()) == [RUN] * 3


def test_masks_that_are_computed_together_are_those_of_each_alone(processor, monkeypatch):
    monkeypatch.setattr(grammar_compiler, "mask_threads", lambda: 3)
    options = [{"regex": "[ab ]{3,9}", "bad_words": ["bb"]}, {"regex": "é+a"}, {"bad_words": "a"}]
    params = [params_of(processor, **each) for each in options] * 20
    pairs = {processor.grammars.guide(each): processor.grammars.guide(each) for each in params}
    outputs, chance = {guide: [] for guide in pairs}, random.Random(0)
    assert len({id(guide._start) for guide in pairs}) == 7
    for _ in range(12):
        for guide, tokens in outputs.items():
            guide.follow(tokens, 0)
        compute_ahead(outputs)
        for guide, tokens in list(outputs.items()):
            expected = allowed(pairs[guide], tokens)
            assert allowed(guide, tokens) == expected
            tokens.append(chance.choice(expected))
            if not tokens[-1]:
                del outputs[guide]


@pytest.mark.parametrize(
    "options",
    [{"regex": "ab"}, {"choices": ["ab"]}, {"grammar": 'start: answer "b"\nanswer: "a"'}],
)
def test_an_answer_can_be_part_of_a_larger_grammar(processor, options):
    params = replace(params_of(processor), **options)
    lark = f"start: <call> {json_expression({'const': 1})} {literal('|')} answer\n"
    lark += answer_rule("answer", params)
    tokens = walk(processor, processor.grammars.constrain(params, processor.tokenizer, lark), 0)
    assert tokens[0] == 1 and processor.tokenizer.decode(tokens).replace(" ", "") == "1|ab"


def test_a_tokenizer_may_have_more_tokens_than_the_model():
    tokenizer = kinds.make("byte level", added=["zz", "zzz"], eos_token="<unk>")
    processor = processor_for(tokenizer, len(tokenizer) - 1)
    guide = processor.grammars.guide(params_of(processor, regex="z+|a"))
    assert tokenizer.convert_ids_to_tokens(allowed(guide, [])) == ["a", "z", "zz"]


def test_a_tokenizer_that_cannot_write_every_byte_is_refused():
    with pytest.raises(ArgumentError, match="byte fallback"):
        params_of(processor_for(kinds.make("wordpiece"), 200), regex="a")


def test_a_long_chain_of_references_does_not_overflow_the_stack(processor):
    links = {f"{n}": {"$ref": f"#/$defs/{n + 1}"} for n in range(5000)} | {"5000": {"const": 7}}
    params = params_of(processor, json_schema={"$defs": links, "$ref": "#/$defs/0"})
    tokens = walk(processor, params, 0)
    assert processor.tokenizer.decode(tokens).strip() == "7"
    guides = [processor.grammars.guide(params) for _ in range(RUN + 1)]
    for guide in guides:
        guide.follow(tokens, 0)
    compute_ahead(guides)  # in threads with smaller stacks
    assert all(0 in allowed(guide, tokens) for guide in guides)


def test_a_grammar_past_the_time_limit_leaves_nothing_running(processor, monkeypatch):
    monkeypatch.setattr(grammar_compiler, "MAX_SECONDS", 0.2)
    params_of(processor, regex="before")
    before, (child,) = set(threading.enumerate()), processor.grammars._trials._children
    with pytest.raises(ArgumentError, match=r"json_schema takes over 0\.2 s"):
        params_of(processor, json_schema=SLOW)
    assert set(threading.enumerate()) <= before and child.returncode is not None


def test_grammars_share_a_child_until_it_dies(processor):
    def child_after(regex):
        params_of(processor, regex=regex)
        (child,) = processor.grammars._trials._children
        return child

    first = child_after("one")
    assert child_after("two") is first
    first.kill()
    first.wait()
    assert child_after("three") is not first


def test_a_slow_grammar_holds_up_no_other_and_is_not_compiled_after_a_close():
    trials = Trials()
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(trials.check, f"start: {json_expression(SLOW)}", 60)
        while not trials._children:
            time.sleep(0.01)
        trials.check("start: /quick/", 60)
        assert not slow.done() and len(children := list(trials._children)) == 2
        trials.close()
        assert isinstance(slow.exception(), ChildProcessError)
    assert None not in [child.returncode for child in children]


def test_a_child_ends_in_mid_trial_when_its_parent_is_gone():
    child = (trials := Trials())._take()
    child.stdin.write(json.dumps([f"start: {json_expression(SLOW)}", 60]).encode() + b"\n")
    child.stdin.close()
    assert child.stdout.read() == b"" and child.wait() == 0
    trials.close()


def test_a_disposable_process_makes_no_trial_and_says_when_it_is_stuck(processor, monkeypatch):
    disposable, end = InputProcessor(processor.model, disposable=True), threading.Event()
    monkeypatch.delattr(Trials, "check")
    assert params_of(disposable, regex="quick").grammar and not disposable.grammars.stuck
    monkeypatch.setattr(grammar_compiler, "MAX_SECONDS", 0.01)
    monkeypatch.setattr(grammar_compiler, "_new_matcher", lambda *_: end.wait(60))
    with pytest.raises(ArgumentError, match=r"regex takes over 0\.01 s"):
        params_of(disposable, regex="endless")
    end.set()
    assert disposable.grammars.stuck


def test_a_grammar_is_tried_and_compiled_once(processor, monkeypatch):
    params_of(processor, regex="known")
    monkeypatch.delattr(Trials, "check")
    monkeypatch.delattr(grammar_compiler, "_new_matcher")
    assert params_of(processor, regex="known").grammar == "start: /known/\n"


def test_an_exit_waits_for_a_grammar_that_still_compiles(processor, monkeypatch):
    before, end = set(threading.enumerate()), threading.Event()
    monkeypatch.setattr(grammar_compiler, "_new_matcher", lambda *_: end.wait(60))
    processor.grammars._compile("start: /endless/")
    started = set(threading.enumerate()) - before
    end.set()
    assert [thread.daemon for thread in started] == [False]
