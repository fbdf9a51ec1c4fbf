"""What the faulty proxy can do to a request. Most change a choice in place, whole or one event's."""

from collections.abc import Callable
from dataclasses import dataclass

from aiohttp import web

THOUGHTS = ("reasoning", "reasoning_content")


@dataclass
class BeforeEngine:
    """A damage to the request, and not to its reply."""

    apply: Callable


def message_of(choice):
    return choice.get("message") or choice.get("delta") or {}


def overwritten(pattern):
    """Text, reasoning and arguments all become `pattern`, repeated to about their own length."""

    def damage(call, choice):
        message = message_of(choice)
        places = [(choice, "text"), *((message, name) for name in ("content", *THOUGHTS))]
        places += [(each["function"], "arguments") for each in message.get("tool_calls") or []]
        for holder, name in places:
            if holder.get(name):
                holder[name] = pattern * max(1, len(holder[name]) // max(1, len(pattern)))

    return damage


garbage = overwritten(" ]ock的 ér")
bangs = overwritten("!")
loop = overwritten(" and so on")


def empty(call, choice):
    dropped_calls(call, choice)
    overwritten("")(call, choice)


def bangs_as_reasoning(call, choice):
    """A chat gets no content. A completion has no parser, so its text is the `!`."""
    dropped_calls(call, choice)
    bangs(call, choice)
    if said := message_of(choice).pop("content", None):
        message_of(choice)["reasoning_content"] = said


def anothers_text(call, choice):
    """The reply is what the engine said to the request that ended last."""
    empty(call, choice)
    if not call.damaged["replaced"]:
        call.damaged["replaced"] = 1
        _append(choice, call.proxy.last_said)


def dropped_calls(call, choice):
    message_of(choice).pop("tool_calls", None)
    if choice.get("finish_reason") == "tool_calls":
        choice["finish_reason"] = "stop"


def calls_as_text(call, choice):
    for each in message_of(choice).get("tool_calls") or []:
        name = each["function"].get("name")
        opening = f"<|tool_call_begin|>functions.{name}:0<|tool_call_argument_begin|>" if name else ""
        _append(choice, opening + (each["function"].get("arguments") or ""))
    dropped_calls(call, choice)


def cut_arguments(most):
    """Each call keeps that many characters of its arguments."""

    def damage(call, choice):
        for place, each in enumerate(message_of(choice).get("tool_calls") or []):
            index, function = each.get("index", place), each["function"]
            function["arguments"] = (function.get("arguments") or "")[: most - call.damaged[index]]
            call.damaged[index] += len(function["arguments"])

    return damage


def leaked(marker):
    def damage(call, choice):
        if choice.get("finish_reason"):
            _append(choice, marker)

    return damage


def shifted_logprobs(by):
    """Lowers those of generated tokens, and leaves a prompt's alone."""

    def damage(call, choice):
        logprobs = choice.get("logprobs") or {}
        if "token_logprobs" in logprobs and not call.body.get("echo"):
            logprobs["token_logprobs"] = [value - by for value in logprobs["token_logprobs"]]
        for entry in logprobs.get("content") or []:
            entry["logprob"] -= by

    return damage


def crash(call, choice):
    """The port closes, and every connection breaks."""
    call.proxy.gone.set()


def hang(call, choice):
    """No generation moves again, while the other routes still answer."""
    call.proxy.hung = True


def changed(**fields):
    """The engine gets these values: `temperature=0`, `stop=[]` or `max_tokens=200`."""
    return BeforeEngine(lambda call: call.body.update(fields))


def _answered(error):
    def damage(call):
        raise error(text='{"error": {"message": "planted"}}', content_type="application/json")

    return BeforeEngine(damage)


http_400 = _answered(web.HTTPBadRequest)
http_500 = _answered(web.HTTPInternalServerError)
http_503 = _answered(web.HTTPServiceUnavailable)


def _append(choice, text):
    if "text" in choice:
        choice["text"] += text
    else:
        message = choice["message" if "message" in choice else "delta"]
        message["content"] = (message.get("content") or "") + text
