"""The bound on the memory that the pictures of a key's unanswered requests take in the API."""

from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

from fastapi import Response

from app.inference.completions import CancelOnDisconnect
from loraworks.errors import BusyError
from loraworks.system.sizes import MIB, format_size

MAX_BYTES_PER_KEY = 256 * MIB

_held = Counter[str]()  # bytes, by the key's id


def holding(key_id: str, size: int, respond: Callable[[AsyncExitStack], Awaitable[Response]]) -> Response:
    """Return the response of `respond`. Until it ends, `size` bytes of pictures count against the key."""

    async def counted(stack: AsyncExitStack) -> Response:
        if _held[key_id] + size > MAX_BYTES_PER_KEY:
            raise BusyError(
                f"This key's unanswered requests would have more than {format_size(MAX_BYTES_PER_KEY)} of "
                "pictures. Try again shortly."
            )
        _held.update({key_id: size})
        stack.callback(_held.subtract, {key_id: size})
        return await respond(stack)

    return CancelOnDisconnect(counted)
