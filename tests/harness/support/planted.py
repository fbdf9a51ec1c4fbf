"""A fault for each trigger of the probes, for the proxy to plant before the stand-in or a real engine."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from support import damages
from support.faulty_proxy import faulty_proxy


@dataclass
class Planted:
    probe: str
    trigger: str
    when: Callable
    damage: Callable


def _always(call):
    return True


def was_loaded(call):
    """Once the burst has come and gone."""
    call.proxy.loaded = getattr(call.proxy, "loaded", False) or call.in_flight > 12
    return call.proxy.loaded and call.in_flight <= 8


PLANTED = [
    Planted("sampling", "temperature", _always, damages.changed(temperature=0)),
    Planted("sampling", "stop string", _always, damages.changed(stop=[])),
    Planted(
        "sampling", "max_tokens", lambda call: call.body["max_tokens"] < 6, damages.changed(max_tokens=16)
    ),
    Planted("logprobs", "decode", _always, damages.shifted_logprobs(0.3)),
    Planted(
        "tools",
        "streamed JSON schema",
        lambda call: call.streamed and "response_format" in call.body,
        damages.bangs,
    ),
    Planted("cache", "cache hit", lambda call: call.repeats, damages.empty),
    Planted("cache", "extended turn", lambda call: call.extends, damages.garbage),
    Planted("concurrency", "4", lambda call: call.in_flight == 4, damages.garbage),
    Planted("length", "288", lambda call: call.prompt_tokens > 240, damages.garbage),
    Planted("after_load", "during load", lambda call: call.in_flight > 12, damages.loop),
    Planted("after_load", "after load", was_loaded, damages.bangs),
]


def run_behind(project, url, planted, *selection, settings=None):
    """The one testcase of its probe, on the server at `url`."""
    probes = json.dumps({planted.probe: settings or {}})
    with faulty_proxy(url, planted.when, planted.damage) as proxy:
        flags = (
            f"--cell-url={proxy.url}",
            f"--cell-set=probes={probes}",
            f"--cell-test=probe-{planted.probe}",
        )
        (case,) = project.servegate("run", *selection, *flags, timeout=900).cases
    return case
