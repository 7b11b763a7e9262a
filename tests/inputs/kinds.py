"""Small tokenizers of each kind, and trtgen's view of them."""

import string

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from trtgen.inputs import tokenizer as ours
from trtgen.models.conventions import conventions_of

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
SPECIALS = ["<unk>", "<|im_start|>", "<|im_end|>"]
KINDS = "byte level", "metaspace", "prepend", "unigram", "wordpiece"


def make(kind, template=CHATML, added=(), **settings):
    characters = [c for c in string.printable if c != " "]
    pieces = [*SPECIALS, "▁", *characters, "▁a", "▁,", "▁.", "▁'", "▁n"]
    numbered = {piece: n for n, piece in enumerate(pieces)}
    merges = [("▁", piece[1]) for piece in pieces[-5:]]
    if kind == "byte level":
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        backend = Tokenizer(models.BPE({c: n for n, c in enumerate(alphabet)}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
    elif kind == "prepend":
        backend = Tokenizer(models.BPE(numbered, merges, unk_token="<unk>"))
        steps = normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")
        backend.normalizer = normalizers.Sequence(list(steps))
        steps = decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)
        backend.decoder = decoders.Sequence(list(steps))
    elif kind == "wordpiece":
        pieces = [*SPECIALS, *characters, *(f"##{c}" for c in string.ascii_lowercase)]
        backend = Tokenizer(
            models.WordPiece({p: n for n, p in enumerate(pieces)}, unk_token="<unk>")
        )
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        backend.decoder = decoders.WordPiece()
    else:
        unigram = models.Unigram([(piece, -1.0) for piece in pieces], 0)
        bpe = models.BPE(numbered, merges, unk_token="<unk>")
        backend = Tokenizer(unigram if kind == "unigram" else bpe)
        backend.normalizer = normalizers.NFKC()
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
    backend.add_special_tokens(SPECIALS)
    backend.add_tokens(list(added))
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **settings)


def ours_for(tokenizer):
    return ours.Tokenizer(conventions_of("The model", tokenizer, []), len(tokenizer), 4096)
