"""A few seconds of questions that a plainly broken server fails, before anything long."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import JsonValue

from servegate.backends.base import Requested
from servegate.client.client import Body, Client, chat_body
from servegate.client.endpoint import Endpoint, Watch
from servegate.client.reply import KEY_ADVICE, THINK_TAG, Reply, RequestError
from servegate.client.stop_strings import PromptClient, try_stop_strings
from servegate.record.verdict import FaultError, Verdict, fault_error

_SUM = "What is 17 + 25?"
_RIGHT = re.compile(r"(?<![\d.])42(?!\.?\d)|42\.0|forty.two", re.IGNORECASE)
_EXAMPLES = "Question: What is 3 + 4?\nAnswer: 7\n\nQuestion: What is 12 + 19?\nAnswer: 31\n\n"
_RIDDLE = "How many whole numbers below 30 are sums of two different primes? Think, then answer briefly."
_THOUGHT_TOKENS = 256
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
    check = _QuickCheck(endpoint, watch)
    check.basics()
    if "stop" not in endpoint.dialect.unsupported:
        check.stop()
    if requested.reasoning_parser:
        check.reasoning()
    if requested.tool_parser:
        check.tool_call()
    return check.notes


class _QuickCheck:
    """Each public method is one check, and raises `FaultError` if the server fails it."""

    def __init__(self, endpoint: Endpoint, watch: Watch) -> None:
        self._endpoint = endpoint
        self._watch = watch
        self._client = Client(endpoint)
        self._prompts = PromptClient(endpoint, watch)
        self._chat_tokens = endpoint.reply_budget(_CHAT_TOKENS)
        self.notes: list[str] = []

    def basics(self) -> None:
        with self._requests_of("17 + 25"):
            reply = self._prompts.complete(f"{_EXAMPLES}Question: {_SUM}\nAnswer:")
        if not reply.streamed:
            raise self._failed("streaming", "a streamed request was answered in one piece")
        if not reply.prompt_tokens or not reply.completion_tokens:
            raise self._failed("usage", "the stream has no prompt_tokens or no completion_tokens")
        if _RIGHT.search(reply.text):
            return
        # A reasoning model may start to think aloud on a bare prompt, so it gets a fair second go.
        with self._requests_of("17 + 25"):
            try:
                reply = self._client.complete(self._chat(_SUM), self._watch)
            except RequestError as error:
                if not error.refused:
                    raise
        self._check_sum(reply)

    def stop(self) -> None:
        with self._requests_of("stop"):
            result = try_stop_strings(self._prompts)
        if result.works is None:
            why = "the reply was too short, or varied"
            self.notes.append(f"The quick check could not tell whether stop strings work: {why}.")
        elif not result.works:
            raise self._failed("stop", f"the reply went on past the stop string {result.stop!r}", result.text)

    def reasoning(self) -> None:
        reply = self._complete("reasoning", self._chat(_SUM))
        if THINK_TAG.search(reply.text):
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
        reply = self._complete("reasoning", body)
        if not reply.reasoning.strip():
            raise self._failed("reasoning", "a parser is set, but no reasoning field came", reply.text)

    def tool_call(self) -> None:
        body = self._chat(f"What is the weather in Paris? Use the {_TOOL_NAME} tool.")
        reply = self._complete("tool call", body | {"tools": [_TOOL], "tool_choice": "auto"})
        if not reply.tool_calls:
            said = reply.text or reply.reasoning
            raise self._failed("tool call", "a parser is set, but no call came", said)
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

    def _chat(self, question: str) -> Body:
        return chat_body(question) | {"max_tokens": self._chat_tokens}

    def _complete(self, check: str, body: Body) -> Reply:
        with self._requests_of(check):
            return self._client.complete(body, self._watch)

    @contextmanager
    def _requests_of(self, check: str) -> Iterator[None]:
        """A request that fails in the block fails the check, unless the watchdog knows better."""
        try:
            yield
        except RequestError as error:
            self._watch.check()
            if not error.unauthorized:
                raise self._failed(check, f"the request failed: {error}", error.evidence) from None
            cause, evidence = f"quick check: {error}", self._endpoint.excerpt(error.evidence)
            raise fault_error(Verdict.CONFIG, cause, evidence=evidence, advice=KEY_ADVICE) from None

    def _failed(self, check: str, what: str, evidence: str = "") -> FaultError:
        return fault_error(
            Verdict.REGRESSED,
            f"quick check, {check}: {what}",
            evidence=self._endpoint.excerpt(" ".join(evidence.split())),
            advice="Nothing longer was run. `servegate serve CELL` leaves the server up to try by hand.",
        )
