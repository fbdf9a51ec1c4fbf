"""Tool calls and JSON output fit their schemas, streamed and not, and no marker leaks into the text."""

import json
import random
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from jsonschema import Draft202012Validator

from servegate.backends.base import Requested
from servegate.client.client import Body, chat_body
from servegate.client.reply import THINK_TAG, Reply, RequestError
from servegate.gates.loops import loop_in
from servegate.gates.probes.codes import Codes
from servegate.gates.probes.ladder import Condition, Grade, Ladder, Trial
from servegate.gates.probes.sender import Sender, is_corrupt

Schema = dict[str, Any]
Grading = tuple[Grade, str]

_LONG_CHARACTERS = 9000
"""Past the 8 KB at which a parser has cut arguments off."""
_SHORT_TOKENS = 128
_PROMPT_TOKENS, _FEWEST_PROMPT_TOKENS, _TEMPLATE_TOKENS = 32768, 4096, 512
_BATCH, _BATCHES = 4, 6
_CITIES = ("Paris", "Tokyo", "Lima", "Cairo", "Oslo", "Delhi", "Sydney", "Toronto", "Nairobi", "Madrid")
_LONG_WORDS = (
    *("international", "responsibility", "communication", "environmental", "administration", "understanding"),
    *(
        "infrastructure",
        "transportation",
        "recommendation",
        "characteristics",
        "implementation",
        "relationship",
    ),
)
_SPECIAL = re.compile(r"<[|｜][^<>\s]{1,40}[|｜]>|\[TOOL_CALLS\]")  # noqa: RUF001
_TAG = re.compile(
    r"</?(?:[\w-]+:)?(?:tool_calls?|function(?:_calls)?|invoke|parameter|arg_key|arg_value)\b[^<>]*>"
)


def _object(**properties: Schema) -> Schema:
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


_UNIT: Schema = {"type": "string", "enum": ["celsius", "fahrenheit"]}
_WEATHER = _object(city={"type": "string"}, unit=_UNIT)
_NOTE = _object(text={"type": "string", "minLength": _LONG_CHARACTERS})
_STOP = _object(city={"type": "string", "enum": [*_CITIES]}, overnight={"type": "boolean"})
_ROUTE = _object(stops={"type": "array", "items": _STOP, "minItems": 10, "maxItems": 10})


@dataclass(frozen=True)
class _Task:
    label: str
    prompt: Callable[[], str]
    schema: Schema
    tool: str | None = None
    """None asks for a `response_format` instead."""
    tokens: int = _SHORT_TOKENS
    calls: int = 1
    named: bool = False
    """`tool_choice` names the tool."""


def _cities(count: int) -> str:
    return " and in ".join(random.sample(_CITIES, count))


def _note() -> str:
    lines = (f"{n}. {' '.join(random.sample(_LONG_WORDS, 10))}" for n in range(1, _LONG_CHARACTERS // 130))
    return "Save this text with the save_note tool, whole and unchanged:\n\n" + " ".join(lines)


def _route() -> str:
    return f"Plan a route of ten stops from {_cities(1)}. Give each city, and whether we stay overnight."


_CALL = _Task(
    "tool call",
    lambda: f"What is the weather in {_cities(1)}, in celsius? Use the tool.",
    _WEATHER,
    "get_weather",
)
_PARALLEL = replace(
    _CALL,
    label="parallel calls",
    prompt=lambda: f"What is the weather in {_cities(3)}, in celsius? Call the tool for all three at once.",
    tokens=3 * _SHORT_TOKENS,
    calls=2,
)
_LONG = _Task("long arguments", _note, _NOTE, "save_note", _LONG_CHARACTERS // 2)
_NAMED = replace(_CALL, label="named tool call", named=True)
_NAMED_LONG = _Task("long arguments", _route, _ROUTE, "save_route", 4 * _SHORT_TOKENS, named=True)
_JSON = _Task(
    "JSON schema",
    lambda: f"We are in {_cities(1)} and use celsius. Give the city and unit as JSON.",
    _WEATHER,
)
_LONG_JSON = _Task("long JSON schema", lambda: f"{_route()} Reply in JSON.", _ROUTE, tokens=4 * _SHORT_TOKENS)


def probe_tools(ladder: Ladder, sender: Sender, requested: Requested, up_to: int | None = None) -> None:
    """`up_to` is the longest prompt that the model is known to follow."""
    _Tools(ladder, sender, requested).run(up_to or _PROMPT_TOKENS)


class _Tools:
    def __init__(self, ladder: Ladder, sender: Sender, requested: Requested) -> None:
        self._ladder, self._sender, self._requested = ladder, sender, requested
        self._enforced = sender.endpoint.dialect.enforces_schemas
        self._plain = Condition("plain", self._ask_plainly, _BATCHES)

    def run(self, up_to: int) -> None:
        ladder = self._ladder
        if not ladder.require(self._plain):
            return
        called = named = False
        if not self._sender.chat or (self._enforced and not self._requested.tool_parser):
            why = "the cell sets no tool parser" if self._sender.chat else "they need the chat API"
            ladder.notes.append(f"Tool calls were not tried: {why}.")
        elif not (called := self._try(_CALL, _PARALLEL, _LONG)) and not ladder.failures:
            # Named, a tool gets a call even out of a small model.
            called = named = self._try(_NAMED, _NAMED_LONG)
            if not called and self._requested.tool_parser:
                ladder.untold = "the model made too few valid tool calls to judge by"
        if called and not ladder.failures:
            self._after_long_prompt(_NAMED if named else _CALL, up_to)
        if not self._try(_JSON, _LONG_JSON) and not called:
            ladder.untold = ladder.untold or "the model gave neither a valid tool call nor valid JSON"

    def _try(self, easiest: _Task, *harder: _Task) -> bool:
        if can := self._both_ways(easiest):
            for task in harder:
                self._both_ways(task)
        return can

    def _after_long_prompt(self, task: _Task, up_to: int) -> None:
        """As an agent's calls come. A model that has to be made to call may well lose its way there."""
        tokens = min(_PROMPT_TOKENS, up_to, (self._sender.endpoint.context_length or 0) // 2)
        if tokens < _FEWEST_PROMPT_TOKENS:
            return
        tokens -= _TEMPLATE_TOKENS
        codes = Codes(self._sender)
        late = replace(task, prompt=lambda: f"{codes.load(tokens)}\n\n{task.prompt()}")

        def ask() -> list[Trial]:
            # A pool that is smaller than the context is a limit, and no fault.
            return self._ask(late, stream=True, refusal=Grade.VOID)

        condition = Condition(
            "tool call after a long prompt", ask, _BATCHES, lenient=task.named, optional=True
        )
        short = next(each for each in self._ladder.conditions if each.label == f"streamed {task.label}")
        self._ladder.fails(condition, self._plain if task.named else short)
        if condition.refused:
            self._ladder.notes.append(f"The server refused the long prompt{condition.example()}.")

    def _both_ways(self, task: _Task) -> bool:
        """Whether the model can do it. Where it can one way, that is the other way's control."""
        ladder = self._ladder
        whole = Condition(task.label, lambda: self._ask(task, stream=False), _BATCHES, lenient=True)
        streamed = Condition(f"streamed {task.label}", lambda: self._ask(task, stream=True), _BATCHES)
        whole.spare = streamed.spare = 2 * _BATCHES
        if ladder.fails(whole, self._plain):
            return False
        for control, other in ((whole, streamed), (streamed, whole)):
            if ladder.holds(control):
                other.lenient = False
                return not ladder.fails(other, control)
        # A fault may pass for the model's weakness one way, and be plain the other.
        whole.held, streamed.lenient = None, True
        if ladder.fails(streamed, self._plain):
            return False
        streamed.held = None
        ladder.notes.append(
            f"Not judged: {task.label}, which failed streamed and unstreamed{whole.example()}."
        )
        return False

    def _ask_plainly(self) -> list[Trial]:
        budget = _SHORT_TOKENS // 8 + self._sender.thinking
        bodies = [
            self._sender.prompt(f"Name a sight in {city}, in three words.", max_tokens=budget)
            for city in _CITIES
        ]
        trials = []
        for body, reply in zip(bodies, self._sender.all(bodies, _BATCH), strict=True):
            if isinstance(reply, RequestError):
                trials.append(self._sender.failed(body, reply))
            else:
                said = reply.text or reply.reasoning
                grade = Grade.RIGHT if said.strip() and not _runs_on(reply) else Grade.WRONG
                trials.append(Trial(grade, body, said, "expected some text"))
        return trials

    def _ask(self, task: _Task, *, stream: bool, refusal: Grade = Grade.WEAK) -> list[Trial]:
        bodies = [self._body(task, stream) for _ in range(_BATCH)]
        trials = []
        for body, reply in zip(bodies, self._sender.all(bodies, _BATCH), strict=True):
            if isinstance(reply, RequestError):
                # vLLM gives a parser's exception as 400, so a refusal counts if the other way is taken.
                trial = self._sender.failed(body, reply, crowded=False)
                trials.append(replace(trial, grade=refusal) if reply.refused else trial)
                continue
            grade, remark = self._grade(task, reply, int(str(body["max_tokens"])))
            if is_corrupt(reply):
                grade = Grade.CORRUPT
            elif task.named and grade in (Grade.WRONG, Grade.CORRUPT):
                # A model that is made to call may write anything: not every parser holds it to the schema.
                grade = Grade.WEAK
            calls = [f"{call.name}({call.arguments})" for call in reply.tool_calls.values()]
            trials.append(
                Trial(grade, body, " ".join([reply.text, *calls]).strip() or reply.reasoning, remark)
            )
        return trials

    def _body(self, task: _Task, stream: bool) -> Body:
        sender = self._sender
        budget = sender.endpoint.reply_budget(task.tokens + sender.thinking)
        if not task.tool:
            shape: Any = {"type": "json_schema", "json_schema": {"name": "reply", "schema": task.schema}}
            return sender.prompt(task.prompt(), stream=stream, max_tokens=budget, response_format=shape)
        function = {"name": task.tool, "description": task.tool.replace("_", " "), "parameters": task.schema}
        tool: Any = {"type": "function", "function": function}
        fields: Any = {"max_tokens": budget, "tools": [tool], "tool_choice": "auto"}
        if task.named:
            # Without `strict`, SGLang forces a call but not its schema.
            tool["function"]["strict"], fields["parallel_tool_calls"] = True, False
            fields["tool_choice"] = {"type": "function", "function": {"name": task.tool}}
        return sender.body(chat_body(task.prompt()) | fields, stream=stream)

    def _grade(self, task: _Task, reply: Reply, budget: int) -> Grading:
        if _runs_on(reply):
            return Grade.WRONG, "it ends by repeating one token"
        if reply.truncated(budget):
            return Grade.VOID, f"the reply ran into its {budget} tokens"
        marker = _SPECIAL.search(reply.text) or (
            self._requested.reasoning_parser and THINK_TAG.search(reply.text)
        )
        # With no call beside it, a tag may be a model's own bad try at one. With no parser, any marker stays.
        if marker and (reply.tool_calls or self._requested.tool_parser):
            # A tag may be the model's own words, which a special token is not.
            grade = Grade.CORRUPT if _SPECIAL.search(reply.text) else Grade.WRONG
            return grade, f"the marker {marker[0]} is in the text"
        if reply.tool_calls and (tag := _TAG.search(reply.text)):
            return Grade.WRONG, f"the marker {tag[0]} is in the text"
        if task.tool and self._requested.tool_parser and _is_unparsed_call(reply.text, task.tool):
            return Grade.WRONG, "a whole call was left in the text"
        if task.tool:
            return _grade_calls(task, reply)
        try:
            grade, remark = _fit(json.loads(reply.text), task.schema)
        except ValueError:
            grade, remark = Grade.WEAK, "the reply is not JSON"
        return Grade.WRONG if grade is Grade.WEAK and self._enforced else grade, remark


def _is_unparsed_call(text: str, tool: str) -> bool:
    """Between tags, and with nothing in it that a parser could object to."""
    if len(_TAG.findall(text)) < 2 or tool not in text:
        return False
    if "{" not in text:
        return True
    try:
        call = json.loads(text[text.index("{") : text.rindex("}") + 1])
    except ValueError:
        return False
    return bool(call) and ("name" not in call or "arguments" in call)


def _grade_calls(task: _Task, reply: Reply) -> Grading:
    calls = list(reply.tool_calls.values())
    if not calls:
        swallowed = not (reply.text.strip() or reply.reasoning) and (reply.completion_tokens or 0) > 8
        if swallowed or reply.finish_reason == "tool_calls":
            return Grade.WRONG, "the model's call was lost"
        return Grade.WEAK, "no call came"
    if not all(call.name and call.arguments.strip() for call in calls):
        return Grade.WRONG, "a call has no name or no arguments"
    try:
        arguments = [json.loads(call.arguments) for call in calls]
    except ValueError:
        return Grade.WRONG, "the arguments are not whole JSON"
    if wrong := next((call.name for call in calls if call.name != task.tool), None):
        return Grade.WEAK, f"{wrong} is not the tool's name"
    if len(calls) < task.calls:
        return Grade.WEAK, "only one call came"
    fits = [_fit(each, task.schema) for each in arguments]
    return next((fit for fit in fits if fit[0] is not Grade.RIGHT), fits[0])


def _fit(value: Any, schema: Schema) -> Grading:
    error = next(Draft202012Validator(schema).iter_errors(value), None)
    if error is None:
        return Grade.RIGHT, "it fits the schema"
    return Grade.WEAK, f"{error.json_path} does not fit the schema: {error.message[-80:]}"


def _runs_on(reply: Reply) -> bool:
    """As NaN logits make it. Under a grammar, a small model may well run on in blanks or in one word."""
    said = reply.reasoning + reply.text + "".join(call.arguments for call in reply.tool_calls.values())
    return bool(re.search(r"([^\w\s])\1{7}$", said)) and loop_in(said, reply.completion_tokens) == "run"
