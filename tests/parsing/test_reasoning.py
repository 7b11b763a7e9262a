"""Telling reasoning from text, and limiting its length."""

import msgspec
import pytest

from tests.checkpoints import HI, save, tiny_model
from tests.inputs.kinds import CHATML
from tests.inputs.templates import GEMMA, HARMONY, QWEN_3_5, TOOLS, spelled, tokenizer_of
from tests.parsing.scripted import (
    ALL,
    LAUNCH,
    NUMBER,
    REQUIRED,
    allowed_tokens,
    every_marker,
    model_of,
    model_with,
    summary,
)
from trtgen import Generator, TrtgenError


@every_marker
def test_reasoning(markers):
    def says(answer, *messages, **options):
        return summary(model_of("Hermes", markers).says(answer, *messages, **options))[:2]

    assert says("<think>\na\n\nb\n</think>\n\nc ") == ("a\n\nb", "c ")
    assert says("a</think>b", reasoning_effort="high") == ("a", "b")
    assert says("a ", chat_template_kwargs={"enable_thinking": True}) == ("a", "")
    assert says("<think>a.</think>b.c", stop=".") == ("a.", "b")
    assert says(" <thin") == (None, " <thin")
    for begun, parts in ("<think>", ("a", "b")), ("<think>x</think>", (None, "a")):
        messages = [*HI, {"role": "assistant", "content": begun}]
        assert (
            says("a</think>b" if parts[0] else "a", messages, continue_final_message=True) == parts
        )


def test_olmo_3_opens_its_reasoning_with_plain_text_and_never_names_the_end():
    model = model_with(CHATML + "<think>", "text")
    assert summary(model.says("Hm.\n</think>\n\na"))[:2] == ("Hm.", "a")
    assert model.allows("Hm.\n</think>\n\n12", **NUMBER) and not model.allows("12", **NUMBER)


def limited(model, wish, then="", **options):
    """Run a model that writes `wish` until a mask stops it, and `then` after the forced tokens.

    Return the answer's text with its markers, and the number of masked steps.
    """
    guide = model.inputs.grammars.guide(model.input(**options).params)
    end = model.tokenizer.eos_token_id
    ids, num_masked = [], 0
    wishes = [*model.tokenizer.encode(wish), end]
    is_forced = False
    while end not in ids:
        allowed = range(len(model.tokenizer))
        if guide.needs_mask(len(ids)):
            num_masked += 1
            guide.follow(ids, 0)
            allowed = allowed_tokens(next(guide.masks()))
        if then and wishes[0] not in allowed:
            wishes, then, is_forced = [*model.tokenizer.encode(then), end], "", True
        is_forced = is_forced and len(allowed) == 1
        ids.append(allowed[0] if is_forced else wishes.pop(0))
        assert ids[-1] in allowed
    return model.tokenizer.decode(ids[:-1]), num_masked


def limit_after(model, text):
    return {"max_reasoning_tokens": len(model.tokenizer.encode(text))}


@every_marker
@pytest.mark.parametrize(
    ("template", "opening", "closing"),
    [
        ("{# <think> </think> #}" + CHATML, "<think>", "</think>"),
        (QWEN_3_5, "", "</think>"),
        (GEMMA, "<|channel>thought\n", "<channel|>"),
        (CHATML + "{# [THINK] #}", "[THINK]", "[/THINK]"),
        (
            HARMONY,
            "<|channel|>analysis<|message|>",
            "<|end|><|start|>assistant<|channel|>final<|message|>",
        ),
    ],
    ids=["think", "opened", "Gemma 4", "Mistral", "Harmony"],
)
def test_the_reasoning_is_closed_at_its_limit(template, opening, closing, markers):
    model = model_with(template, markers)
    limit = limit_after(model, f"{opening}abc")
    answer, num_masked = limited(model, f"{opening}abcdefgh", "0123456789", **limit)
    assert answer == f"{opening}abc{closing}0123456789"
    assert num_masked == len(model.tokenizer.encode(closing)) + 1
    assert summary(model.says(answer, **limit))[:2] == ("abc", "0123456789")

    assert (
        limited(model, f"{opening}abcd", "12", **limit, **NUMBER)[0] == f"{opening}abc{closing}12"
    )
    assert limited(model, f"{opening}ab語d", "1", **limit)[0] == f"{opening}ab語{closing}1"
    answer = limited(model, f"{opening}abc", "1", max_reasoning_tokens=0)[0]
    assert summary(model.says(answer))[:2] == (None, "1")

    short = f"{opening}a{closing}"
    text = short + "0123456789"
    assert limited(model, text, **limit_after(model, short + "012")) == (text, 1)
    assert limited(model, text, **limit_after(model, short[:-2]))[0] == text


@every_marker
def test_a_call_can_follow_the_limit(markers):
    model = model_of("Qwen XML", markers)
    call = spelled(model.tokenizer, LAUNCH)
    for tools in {"tools": TOOLS}, REQUIRED:
        options = tools | limit_after(model, "<think>a")
        assert limited(model, "<think>abc", call, **options)[0] == f"<think>a</think>{call}"

    model = model_with(HARMONY, markers)
    thought = "<|channel|>analysis<|message|>a"
    call = "commentary to=functions.launch_all<|message|>{}"
    for tools, rest in ({"tools": TOOLS}, call), (REQUIRED, call[call.index("_all") :]):
        options = tools | limit_after(model, thought)
        answer = limited(model, thought + "bc", rest, **options)[0]
        assert summary(model.says(answer, **options))[:3] == ("a", "", [ALL])


def test_a_closing_marker_that_is_spelled_out_does_not_lift_the_limit():
    model = model_with(QWEN_3_5)
    ids = model_with(QWEN_3_5, "text").tokenizer.encode("a</think>b")
    guide = model.inputs.grammars.guide(model.input(max_reasoning_tokens=len(ids)).params)
    guide.follow(ids, 0)
    assert allowed_tokens(next(guide.masks())) == model.tokenizer.encode("</think>")


def test_the_limit_can_be_sent_to_another_process():
    request = model_with(HARMONY).input(max_reasoning_tokens=5, tools=TOOLS).request
    assert request.params.reasoning_syntax
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(request), type=type(request)) == request


def test_the_limit_costs_nothing_without_reasoning():
    for model, options in (model_with(CHATML), {}), (model_of(), {"reasoning_effort": "none"}):
        params = model.input(max_reasoning_tokens=5, **options).params
        assert model.inputs.grammars.guide(params) is None
    with pytest.raises(TrtgenError, match="max_reasoning_tokens needs chat messages"):
        model_of().input("a", max_reasoning_tokens=5)


@pytest.mark.parametrize("speculate", [None, "ngram"])
def test_a_generator_answers_after_the_limit(speculate, tmp_path):
    tokenizer = tokenizer_of(QWEN_3_5)
    tokenizer.save_pretrained(save(tiny_model("llama", vocab_size=len(tokenizer)), tmp_path))
    options = {"logit_bias": {tokenizer.encode("a")[0]: 99}, "max_new_tokens": 24}
    prompts = [{"messages": HI, "max_reasoning_tokens": limit} for limit in (0, 13, None)]
    with Generator(tmp_path, "cpu", speculate=speculate) as generator:
        results = generator.generate(prompts, **options)
    parts = [(result.reasoning, result.text) for result in results]
    assert parts == [(None, "a" * 23), ("a" * 13, "a" * 10), ("a" * 24, "")]
    assert bool(results[1].timings.acceptance_rate) == bool(speculate)
