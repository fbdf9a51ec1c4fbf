"""Generations on asyncio, for hundreds at once: a thread for each, as `Client` has, cannot keep up."""

from collections.abc import Callable

import aiohttp

from servegate.client.client import Body, route
from servegate.client.endpoint import Endpoint
from servegate.client.reply import Reply, ReplyReader, RequestError
from servegate.client.tls import tls_context


def open_session(endpoint: Endpoint) -> aiohttp.ClientSession:
    tls = tls_context() if endpoint.url.lower().startswith("https:") else True
    return aiohttp.ClientSession(
        # A fresh connection for each request cannot be stale, so nothing ever needs a second try.
        connector=aiohttp.TCPConnector(limit=0, force_close=True, ssl=tls),
        headers=endpoint.headers,
        timeout=aiohttp.ClientTimeout(),
    )


async def complete(
    session: aiohttp.ClientSession, endpoint: Endpoint, body: Body, beat: Callable[[], None]
) -> Reply:
    """Sends the body as it is, and calls `beat` as tokens come. Raises `RequestError`."""
    try:
        async with session.post(endpoint.url + route(body), json=body, allow_redirects=False) as response:
            reader = ReplyReader(response.status)
            async for data in response.content.iter_any():
                if reader.feed(data):
                    beat()
                if reader.done:
                    break
            return reader.finish()
    except aiohttp.ClientError as error:
        raise RequestError.broken(error) from None
