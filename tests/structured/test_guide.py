"""The masks of grammars and bad words, for tokenizers whose tokens have several bytes."""

import json
import random
from collections import Counter
from dataclasses import replace

import pytest

from tests.inputs import kinds
from tests.structured.masks import (
    FIRST_BYTE,
    PIECES,
    allowed,
    allows,
    params_of,
    processor_for,
    sentencepiece_processor,
    walk,
)
from trtgen.errors import ArgumentError
from trtgen.kernels.sampling.sampler import TOO_COMPLEX
from trtgen.structured import matchers
from trtgen.structured.grammar import answer_rule
from trtgen.structured.guide import compute_ahead
from trtgen.structured.lark_builder import literal
from trtgen.structured.matchers import SEQUENCES_PER_LEXER
from trtgen.structured.schema.lark import json_expression

COSTLY_STRING = {"type": "string", "pattern": r"^(\S+\s+){0,99}\S+$", "maxLength": 800}


@pytest.fixture
def processor():
    return sentencepiece_processor()


def test_the_text_is_the_grammars_also_at_a_leading_space(processor):
    choices = ["ab", " ab", " a b", "é ß"]
    params, decode = params_of(processor, choices=choices), processor.tokenizer.decode
    assert {decode([3, *walk(processor, params, seed)])[1:] for seed in range(99)} == {*choices}


def test_an_added_token_for_an_html_tag_is_text(processor):
    tag = PIECES.index("<b>")
    guide = processor.grammars.guide(params_of(processor, regex=".+"))
    assert tag in allowed(guide, []) and PIECES.index("<call>") not in allowed(guide, [])
    assert tag not in allowed(processor.grammars.guide(params_of(processor, regex="[^b]+")), [])
    answer = walk(processor, params_of(processor, choices=["a<b>a"]), seed=0)
    assert processor.tokenizer.decode(answer) == "a<b>a"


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
    monkeypatch.setattr(matchers, "mask_threads", lambda: 3)
    params, guide = params_of(processor, regex="a+b+a"), processor.grammars.guide
    assert len({id(guide(params)._shared) for _ in range(99)}) == 1
    guides = [guide(params) for _ in range(3 * SEQUENCES_PER_LEXER)]
    for _ in range(99):
        del guides[0]
        guides.append(guide(params))
    assert list(Counter(id(each._shared) for each in guides).values()) == [SEQUENCES_PER_LEXER] * 3


def test_masks_that_are_computed_together_are_those_of_each_alone(processor, monkeypatch):
    monkeypatch.setattr(matchers, "mask_threads", lambda: 3)
    options = [{"regex": "[ab ]{3,9}", "bad_words": ["bb"]}, {"regex": "é+a"}, {"bad_words": "a"}]
    params = [params_of(processor, **each) for each in options] * 20
    pairs = {processor.grammars.guide(each): processor.grammars.guide(each) for each in params}
    outputs, chance = {guide: [] for guide in pairs}, random.Random(0)
    assert len({id(guide._shared) for guide in pairs}) == 7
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


@pytest.mark.parametrize("max_length", [3, 5, 8, 25])
def test_slices_change_no_mask(monkeypatch, max_length):
    added = [letter * length for letter in "zé" for length in (2, 4, 5, 6, 7, 20, 21)]
    tokenizer = kinds.make("byte level", added=added, eos_token="<unk>")
    processors = [processor_for(tokenizer, len(tokenizer)) for _ in range(2)]
    schema = {"type": "string", "maxLength": max_length}
    sliced = processors[0].grammars.guide(params_of(processors[0], json_schema=schema))
    monkeypatch.setattr("trtgen.structured.vocabulary.SLICES", [])
    plain = processors[1].grammars.guide(params_of(processors[1], json_schema=schema))
    tokens = tokenizer.convert_tokens_to_ids(['"', *"a" * max_length])
    for end in range(len(tokens) + 1):
        assert allowed(sliced, tokens[:end]) == allowed(plain, tokens[:end])
        if end:
            fits = tokenizer.convert_tokens_to_ids("zzzz") in allowed(sliced, tokens[:end])
            assert fits == (end - 1 + 4 <= max_length)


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
    schema = {"$defs": links, "$ref": "#/$defs/0"}
    assert allows(schema, "7")
    params = params_of(processor, grammar=f"start: %json {json.dumps(schema)}")
    tokens = walk(processor, params, 0)
    assert processor.tokenizer.decode(tokens).strip() == "7"
    guides = [processor.grammars.guide(params) for _ in range(SEQUENCES_PER_LEXER + 1)]
    for guide in guides:
        guide.follow(tokens, 0)
    compute_ahead(guides)  # in threads with smaller stacks
    assert all(0 in allowed(guide, tokens) for guide in guides)


@pytest.mark.parametrize("num_bystanders", [2, 2 * SEQUENCES_PER_LEXER])
def test_a_sequence_that_passes_the_work_limit_fails_alone(processor, num_bystanders):
    """The grammar is written out, as a json_schema would lose the keyword that is too costly."""
    params = params_of(
        processor, grammar=f'start: "a" "b"+ | "b" %json {json.dumps(COSTLY_STRING)}'
    )
    a, b = PIECES.index("a"), PIECES.index("b")
    bystanders = [processor.grammars.guide(params) for _ in range(num_bystanders)]
    expected = allowed(processor.grammars.guide(params), [a, b])

    for length in range(1, 3):
        for guide in bystanders:
            assert allowed(guide, [a, *[b] * length]) == expected
        culprit = processor.grammars.guide(params)
        culprit.follow([b, FIRST_BYTE + ord('"'), a], 0)
        compute_ahead([culprit, *bystanders])
        assert next(culprit.masks()) == TOO_COMPLEX

    assert all(mask != TOO_COMPLEX for mask in bystanders[0].masks([b, b]))
    assert allowed(processor.grammars.guide(params), [a, b]) == expected
    assert params_of(processor, grammar=params.grammar).grammar == params.grammar
