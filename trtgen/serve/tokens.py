"""/tokenize and /detokenize, with the fields that vLLM gives them. A worker answers them."""

from abc import abstractmethod

from msgspec.json import encode

from trtgen.errors import whole_number
from trtgen.inputs.messages import Chat
from trtgen.inputs.processor import InputProcessor
from trtgen.serve import settings
from trtgen.serve.chat_fields import Conversation, Messages
from trtgen.serve.errors import ApiError
from trtgen.serve.fields import Body, Items, Json


class TokenRequest(Body):
    model: str | None = None

    def respond(self, processor: InputProcessor) -> bytes:
        if len(response := encode(self._answer(processor))) > settings.MAX_TOKEN_RESPONSE:
            limit = settings.MAX_TOKEN_RESPONSE
            raise ApiError(400, f"The response would be over {limit} bytes. Send less at once.")
        return response

    @abstractmethod
    def _answer(self, processor: InputProcessor) -> Json: ...


class TokenizeRequest(TokenRequest, Conversation):
    """It also counts a prompt that is too long for the context."""

    prompt: str | None = None
    messages: Messages | None = None  # type: ignore[assignment]
    add_special_tokens: bool | None = None

    def _answer(self, processor: InputProcessor) -> Json:
        tokenizer = processor.tokenizer
        if (self.prompt is None) == (self.messages is None):
            raise ApiError(400, "Send either prompt or messages.", "prompt")
        if self.prompt is None:
            chat = Chat.of(self.chat_options())
            tokens = list(tokenizer.template.encode(self.for_template(), chat))
        else:
            tokens = tokenizer.split(self.prompt, self.add_special_tokens is not False)
        return {
            "tokens": tokens,
            "count": len(tokens),
            "max_model_len": processor.model.max_context,
        }


class DetokenizeRequest(TokenRequest):
    tokens: Items[int]

    def _answer(self, processor: InputProcessor) -> Json:
        for token in min(self.tokens, default=0), max(self.tokens, default=0):
            whole_number("A token id", token, 0, processor.model.vocabulary - 1)
        return {"prompt": processor.tokenizer.spell(self.tokens)}
