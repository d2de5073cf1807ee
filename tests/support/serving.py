"""Serves an aiohttp application beside a test."""

import asyncio
import threading
from contextlib import contextmanager

from aiohttp import web


@contextmanager
def serving(app):
    """On a thread and a free port. Yields the address, and a function that runs a call between two requests."""
    loop = asyncio.new_event_loop()
    runner = web.AppRunner(app, shutdown_timeout=0.1)
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    asyncio.run_coroutine_threadsafe(runner.setup(), loop).result()
    asyncio.run_coroutine_threadsafe(web.TCPSite(runner, "127.0.0.1", 0).start(), loop).result()

    def between_requests(function):
        async def call():
            return function()

        return asyncio.run_coroutine_threadsafe(call(), loop).result()

    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}", between_requests
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
