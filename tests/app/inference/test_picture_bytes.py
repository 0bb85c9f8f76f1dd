"""The bound on the pictures of a key's unanswered requests."""

import asyncio

import pytest
from fastapi import Response

from app.inference.pictures import MAX_BYTES_PER_KEY, holding
from loraworks.errors import BusyError


def test_a_keys_pictures_count_until_their_request_ends_and_only_against_that_key():
    async def ask(key, size, respond):
        await holding(key, size, respond)({"type": "http"}, asyncio.Future, (sent := asyncio.Queue()).put)
        return (await sent.get())["status"]

    async def at_once(stack):
        return Response()

    async def after_others(stack):
        with pytest.raises(BusyError, match="of pictures"):
            await ask("a", 1, at_once)
        assert await ask("a", 0, at_once) == await ask("b", 1, at_once) == 200
        return Response()

    for _ in range(2):
        assert asyncio.run(ask("a", MAX_BYTES_PER_KEY, after_others)) == 200
