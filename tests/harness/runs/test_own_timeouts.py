"""A timeout in a user's own test is the server's only if the test was waiting for a reply."""

import asyncio
import socket
from urllib.request import ProxyHandler, build_opener

import aiohttp
import pytest
import requests

from servegate.plugin.blame import is_servers

SOON = 0.05


async def fetch(url, seconds=None):
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(seconds)) as session:
        await session.get(url)


def get(url):
    with requests.Session() as session:
        session.trust_env = False
        session.get(url, timeout=SOON)


WAITS = {
    "sleep": lambda _: asyncio.run(asyncio.wait_for(asyncio.sleep(5), SOON)),
    "wait_for": lambda url: asyncio.run(asyncio.wait_for(fetch(url), SOON)),
    "aiohttp": lambda url: asyncio.run(fetch(url, SOON)),
    "urllib": lambda url: build_opener(ProxyHandler({})).open(url, timeout=SOON),
    "requests": get,
}


@pytest.mark.parametrize("wait", WAITS)
def test_only_a_wait_for_a_reply_is_blamed_on_the_server(wait):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises((TimeoutError, requests.Timeout)) as raised:
            WAITS[wait](url)
    assert is_servers(raised.value, url) is (wait != "sleep")
