"""A few seconds of questions that a plainly broken server fails, before anything long."""

import json
import re

from pydantic import JsonValue

from servegate.backends.base import Requested
from servegate.client.completions import complete
from servegate.client.endpoint import Endpoint, Watch
from servegate.client.reply import KEY_ADVICE, Reply, RequestError, excerpt
from servegate.client.stop_strings import candidates, goes_on
from servegate.record.verdict import FaultError, Verdict, fault_error

_SUM = "What is 17 + 25?"
_RIGHT = re.compile(r"(?<![\d.])42(?!\.?\d)|42\.0|forty.two", re.IGNORECASE)
_EXAMPLES = "Question: What is 3 + 4?\nAnswer: 7\n\nQuestion: What is 12 + 19?\nAnswer: 31\n\n"
_COUNTING = "Go on counting: one, two, three, four,"
_RIDDLE = "How many whole numbers below 30 are sums of two different primes? Think, then answer briefly."
_THINK_TAG = re.compile(r"[<◁\[]/?think[>▷\]]", re.IGNORECASE)
_WENT_ON = "the reply went on past the stop string"
_SHORT_TOKENS = 24
_THOUGHT_TOKENS = 256
_STOP_TOKENS = 1024
"""Room to think first, and then to count."""
_CHAT_TOKENS = 4096
_TOOL_NAME = "get_weather"
_TOOL: JsonValue = {
    "type": "function",
    "function": {
        "name": _TOOL_NAME,
        "description": "Gives the weather in a city.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}


def quick_check(endpoint: Endpoint, requested: Requested, watch: Watch) -> list[str]:
    """Raises `FaultError`, naming the check that failed. Gives a note for a check that could not tell."""
    probe = _Probe(endpoint, watch)
    probe.basics()
    if "stop" not in endpoint.dialect.unsupported:
        probe.stop()
    if requested.reasoning_parser:
        probe.reasoning()
    if requested.tool_parser:
        probe.tool_call()
    return probe.notes


def stops_work(endpoint: Endpoint, watch: Watch, *, chat: bool = False) -> bool | None:
    """Whether any stop string ends a reply, on chat or on completions. None where that cannot be told."""
    probe = _Probe(endpoint, watch, chat_only=chat)
    try:
        probe.stop()
    except FaultError as error:
        watch.check()
        return False if _WENT_ON in error.fault.cause else None
    return None if probe.notes else True


class _Probe:
    def __init__(self, endpoint: Endpoint, watch: Watch, *, chat_only: bool = False) -> None:
        self._endpoint = endpoint
        self._watch = watch
        self._chat_tokens = min(_CHAT_TOKENS, (endpoint.context_length or 2 * _CHAT_TOKENS) // 2)
        self._chat_only = chat_only
        self.notes: list[str] = []

    def basics(self) -> None:
        reply = self._short("17 + 25", f"{_EXAMPLES}Question: {_SUM}\nAnswer:")
        if not reply.streamed:
            raise self._failed("streaming", "a streamed request was answered in one piece")
        if not reply.prompt_tokens or not reply.completion_tokens:
            raise self._failed("usage", "the stream has no prompt_tokens or no completion_tokens")
        if _RIGHT.search(reply.text):
            return
        # A reasoning model may start to think aloud on a bare prompt, so it gets a fair second go.
        try:
            reply = complete(self._endpoint, self._watch, self._chat(_SUM))
        except RequestError as error:
            if not error.refused:
                raise self._broken("17 + 25", error) from None
        self._check_sum(reply)

    def stop(self) -> None:
        """One stop string that ends the reply is proof, since an engine may miss others by their tokens."""
        ignored: list[tuple[str, str]] = []
        room = _SHORT_TOKENS
        reply = self._short("stop", _COUNTING)
        if reply.reasoning and not candidates(_COUNTING, reply):
            room = min(_STOP_TOKENS, self._chat_tokens)
            reply = self._short("stop", _COUNTING, max_tokens=room)
        for stop, end in candidates(_COUNTING, reply).items():
            text = self._short("stop", _COUNTING, stop=[stop], max_tokens=room).text
            _, found, rest = text.partition(stop)
            if not goes_on(text[end:]) or (found and not goes_on(rest)):
                return
            if found:
                ignored.append((stop, text))
        if ignored:
            stop, text = ignored[0]
            raise self._failed("stop", f"{_WENT_ON} {stop!r}", text)
        self.notes.append(
            "The quick check could not tell whether stop strings work: the reply was too short, or varied."
        )

    def reasoning(self) -> None:
        reply = self._ask("reasoning", self._chat(_SUM))
        if _THINK_TAG.search(reply.text):
            raise self._failed("reasoning", "think tags are left in the answer", reply.text)
        if reply.reasoning and not reply.text.strip() and not reply.truncated(self._chat_tokens):
            raise self._failed("reasoning", "the whole reply is in the reasoning field", reply.reasoning)
        self._check_sum(reply)
        if reply.reasoning.strip():
            return
        # Some models think only when told to, or only about what is hard.
        body = self._chat(_RIDDLE)
        body["chat_template_kwargs"] = {"thinking": True, "enable_thinking": True}
        body["max_tokens"] = min(_THOUGHT_TOKENS, self._chat_tokens)
        reply = self._ask("reasoning", body)
        if not reply.reasoning.strip():
            raise self._failed("reasoning", "a parser is set, but no reasoning field came", reply.text)

    def tool_call(self) -> None:
        body = self._chat(f"What is the weather in Paris? Use the {_TOOL_NAME} tool.")
        reply = self._ask("tool call", body | {"tools": [_TOOL], "tool_choice": "auto"})
        if not reply.tool_calls:
            raise self._failed(
                "tool call", "a parser is set, but no call came", reply.text or reply.reasoning
            )
        call = next(iter(reply.tool_calls.values()))
        try:
            city = json.loads(call.arguments)["city"]
        except (ValueError, LookupError, TypeError):
            city = None
        if call.name != _TOOL_NAME or not isinstance(city, str):
            what = f"the call is not {_TOOL_NAME} with a city in JSON"
            raise self._failed("tool call", what, f"{call.name}({call.arguments})")

    def _check_sum(self, reply: Reply) -> None:
        # Greedy decoding can keep a healthy model checking its sum until the budget ends.
        said = reply.reasoning + " " + reply.text if reply.truncated(self._chat_tokens) else reply.text
        if not _RIGHT.search(said):
            raise self._failed("17 + 25", "the answer is not 42", said if said.strip() else "(nothing)")

    def _chat(self, question: str) -> dict[str, JsonValue]:
        return {"messages": [{"role": "user", "content": question}], "max_tokens": self._chat_tokens}

    def _short(self, check: str, prompt: str, **more: JsonValue) -> Reply:
        """On completions, which every model can do, unless the server has only chat."""
        fields: dict[str, JsonValue] = {"max_tokens": _SHORT_TOKENS, **more}
        if not self._chat_only:
            try:
                return complete(self._endpoint, self._watch, {"prompt": prompt, **fields})
            except RequestError as error:
                if error.status not in (404, 405):
                    raise self._broken(check, error) from None
                self._chat_only = True
        return self._ask(check, self._chat(prompt) | fields)

    def _ask(self, check: str, body: dict[str, JsonValue]) -> Reply:
        try:
            return complete(self._endpoint, self._watch, body)
        except RequestError as error:
            raise self._broken(check, error) from None

    def _broken(self, check: str, error: RequestError) -> FaultError:
        self._watch.check()
        if error.unauthorized:
            evidence = excerpt(error.evidence, self._endpoint)
            return fault_error(Verdict.CONFIG, f"quick check: {error}", evidence=evidence, advice=KEY_ADVICE)
        return self._failed(check, f"the request failed: {error}", error.evidence)

    def _failed(self, check: str, what: str, evidence: str = "") -> FaultError:
        return fault_error(
            Verdict.REGRESSED,
            f"quick check, {check}: {what}",
            evidence=excerpt(" ".join(evidence.split()), self._endpoint),
            advice="Nothing longer was run. `servegate serve CELL` leaves the server up to try by hand.",
        )
