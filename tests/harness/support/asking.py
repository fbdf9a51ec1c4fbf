"""Plain requests to a server that has a `url`, with nothing of the harness between."""

import json

import requests


def post(server, **body):
    route = "chat/completions" if "messages" in body else "completions"
    return requests.post(f"{server.url}/v1/{route}", json=body, timeout=60)


def choice(server, **body):
    return post(server, **body).json()["choices"][0]


def choices(server, **body):
    frames = post(server, stream=True, **body).text.split("\n\n")[:-2]
    return [each for frame in frames for each in json.loads(frame[6:]).get("choices", [])]


def user(*texts):
    return [{"role": "user", "content": text} for text in texts]
