"""Waiting for something that happens in the background."""

import asyncio


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)
