"""Keeping finished responses in memory, so that later requests can refer to them."""

import uuid
from typing import NamedTuple

from cachetools import TTLCache

from trtgen.serve import limits
from trtgen.serve.errors import ApiError
from trtgen.serve.processes.pickled import out_of_band

RESPONSE_PREFIX = "resp_"
ENTRY_OVERHEAD_BYTES = 1024  # This is about what Python's objects take beside the JSON.
ITEM_OVERHEAD_BYTES = 64


@out_of_band
class StoredItems(NamedTuple):
    """The JSON of some items, with commas between. A worker joins the parts, as that takes long."""

    inputs: bytes
    outputs: bytes

    def num_bytes(self) -> int:
        return len(self.inputs) + len(self.outputs)

    def joined(self) -> bytes:
        return b",".join(filter(None, self))


class StoredResponse(NamedTuple):
    """A finished response, as the store keeps it.

    Each entry has its whole conversation, so dropping an early turn breaks no later one.
    """

    id: str
    body: bytes  # The response as it was sent.
    input_items: bytes  # The JSON of each item, joined with commas.
    output_items: dict[str, bytes]  # The JSON of each item, by its id.

    def conversation(self) -> StoredItems:
        return StoredItems(self.input_items, b",".join(self.output_items.values()))

    def num_bytes(self) -> int:
        output = sum(len(item) + ITEM_OVERHEAD_BYTES for item in self.output_items.values())
        return ENTRY_OVERHEAD_BYTES + len(self.body) + len(self.input_items) + output


def new_response_id() -> str:
    return f"{RESPONSE_PREFIX}{uuid.uuid4().hex}"


def item_id(prefix: str, response_id: str, index: int) -> str:
    """Make the id of one of a response's items.

    An item's id contains that of its response, which is how the store finds the item.
    """
    return f"{prefix}_{response_id.removeprefix(RESPONSE_PREFIX)}_{index}"


class ResponseStore:
    """The stored responses of all clients.

    Only the `owner` of a response can reach it. The least recently used are dropped first.
    """

    def __init__(self) -> None:
        self._responses = TTLCache[tuple[str, str], StoredResponse](
            maxsize=limits.MAX_STORED_BYTES,
            ttl=limits.STORE_SECONDS,
            getsizeof=StoredResponse.num_bytes,
        )

    @property
    def num_bytes(self) -> float:
        return self._responses.currsize

    def add(self, owner: str, response: StoredResponse) -> None:
        if response.num_bytes() <= self._responses.maxsize:
            self._responses[owner, response.id] = response

    def get(self, owner: str, response_id: str) -> StoredResponse:
        response = self._responses.get((owner, response_id))
        if response is None:
            raise ApiError(404, _not_stored(f"The response {response_id!r:.80}"))
        return response

    def delete(self, owner: str, response_id: str) -> None:
        self.get(owner, response_id)
        self._responses.pop((owner, response_id), None)

    def drop_expired(self) -> None:
        self._responses.expire()

    def look_up(
        self, owner: str, ids: list[str], takes_images: bool = False
    ) -> dict[str, StoredItems]:
        """Return the JSON of each item's id, and the conversation of each response's id."""
        limit = limits.MAX_BYTES_WITH_IMAGES if takes_images else limits.MAX_CONVERSATION_BYTES
        found = {}
        num_bytes = 0
        for stored_id in ids:
            if stored_id.startswith(RESPONSE_PREFIX):
                found[stored_id] = self._conversation(owner, stored_id)
            else:
                found[stored_id] = StoredItems(b"", self._item(owner, stored_id))
            num_bytes += found[stored_id].num_bytes()
            if num_bytes > limit:
                message = f"The stored items of this request pass {limit >> 20} MiB."
                raise ApiError(400, message, "input")
        return found

    def _conversation(self, owner: str, response_id: str) -> StoredItems:
        response = self._responses.get((owner, response_id))
        if response is None:
            raise previous_response_not_found(response_id)
        return response.conversation()

    def _item(self, owner: str, wanted_id: str) -> bytes:
        response_id = RESPONSE_PREFIX + wanted_id.partition("_")[2].partition("_")[0]
        response = self._responses.get((owner, response_id))
        if response is None or wanted_id not in response.output_items:
            raise item_not_found(wanted_id)
        return response.output_items[wanted_id]


def previous_response_not_found(response_id: str) -> ApiError:
    message = _not_stored(f"The previous response {response_id!r:.80}")
    return ApiError(400, message, "previous_response_id", "previous_response_not_found")


def item_not_found(wanted_id: str) -> ApiError:
    return ApiError(404, _not_stored(f"The item {wanted_id!r:.80}"), "input")


def _not_stored(subject: str) -> str:
    return (
        f"{subject} was not found. It has expired, or was sent with store=false, with another "
        "API key or to another replica. Send the whole conversation as input, with store=false."
    )
