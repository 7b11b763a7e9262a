"""The bodies of /tokenize and /detokenize, and their answers."""

from trtgen.errors import whole_number
from trtgen.inputs.messages import Chat
from trtgen.inputs.processor import InputProcessor
from trtgen.option_names import translate_options
from trtgen.serve.errors import ApiError
from trtgen.serve.openai_api.request import Conversation, Messages
from trtgen.serve.protocol.body import Items, Json, TokenizerBody


class TokenizeBody(TokenizerBody, Conversation):
    prompt: str | None = None
    messages: Messages | None = None  # type: ignore[assignment]
    add_special_tokens: bool | None = None

    def answer(self, processor: InputProcessor, cache_salt: str) -> Json:
        if (self.prompt is None) == (self.messages is None):
            raise ApiError(400, "Send either prompt or messages.", "prompt")
        if self.prompt is None:
            options = translate_options(self.chat_options())
            tokens = tokenize_chat(processor, self.template_messages(), options, cache_salt)
        else:
            tokens = processor.tokenizer.split(self.prompt, self.add_special_tokens is not False)
        max_context = processor.model.max_context
        return {"tokens": tokens, "count": len(tokens), "max_model_len": max_context}


class DetokenizeBody(TokenizerBody):
    tokens: Items[int]

    def answer(self, processor: InputProcessor, cache_salt: str) -> Json:
        for token in min(self.tokens, default=0), max(self.tokens, default=0):
            whole_number("A token id", token, 0, processor.model.vocabulary - 1)
        return {"prompt": processor.tokenizer.spell(self.tokens)}


def tokenize_chat(
    processor: InputProcessor, messages: list[Json], options: Json, cache_salt: str
) -> list[int]:
    """Return a conversation's tokens, even if they are too many for the context."""
    return list(processor.tokenizer.template.encode(messages, Chat.of(options), cache_salt))
