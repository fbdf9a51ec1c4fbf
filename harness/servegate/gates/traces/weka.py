"""The WEKA trace format, held at least as strictly as AgentX holds it."""

import codecs
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    model_validator,
)

from servegate.diagnosis.log import clip
from servegate.record.verdict import FaultError, Verdict, fault_error

_SUFFIXES = (".json", ".jsonl")


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Request(_Part):
    t: NonNegativeFloat
    type: Literal["n", "s"]
    model: str
    input: PositiveInt = Field(alias="in")
    output: NonNegativeInt = Field(alias="out")
    hash_ids: list[Annotated[int, Field(ge=-(2**63), lt=2**64)]] = []
    input_types: list[str] = []
    output_types: list[str] = []
    stop: str = ""
    api_time: float | None = None
    think_time: float | None = None
    ttft: float | None = None

    @model_validator(mode="after")
    def _only_streams_have_ttft(self) -> Self:
        if self.type == "n" and "ttft" in self.model_fields_set:
            raise ValueError('ttft belongs only to a request of type "s"')
        return self


class Subagent(_Part):
    t: NonNegativeFloat
    type: Literal["subagent"]
    agent_id: str
    subagent_type: str
    status: str
    models: list[str]
    requests: list[Request]
    duration_ms: int | None = None
    total_tokens: int | None = None
    tool_use_count: int | None = None
    tool_tokens: NonNegativeInt = 0
    system_tokens: NonNegativeInt = 0


class Trace(_Part):
    id: str = Field(min_length=1)
    models: list[str]
    block_size: PositiveInt
    hash_id_scope: Literal["local"]
    tool_tokens: NonNegativeInt = 0
    system_tokens: NonNegativeInt = 0
    requests: list[Annotated[Request | Subagent, Field(discriminator="type")]]
    totals: dict[str, JsonValue] | None = None

    @model_validator(mode="after")
    def _can_be_replayed(self) -> Self:
        first = next((i for i, entry in enumerate(self.requests) if isinstance(entry, Request)), None)
        if first is None:
            raise ValueError("requests: it has no request of its own")
        agents = Counter(entry.agent_id for entry in self.requests[first:] if isinstance(entry, Subagent))
        if twice := [name for name, count in agents.items() if count > 1]:
            raise ValueError(f"requests: agent_id {twice[0]!r} is used twice")
        return self

    def in_order(self) -> list[Request]:
        """Its own requests and its subagents', by the time at which they start."""
        timed: list[tuple[float, Request]] = []
        for entry in self.requests:
            if isinstance(entry, Request):
                timed.append((entry.t, entry))
            elif entry.requests:
                # Some recorders count a subagent's time from its spawn, others from the session's start.
                origin = entry.t if entry.requests[0].t < entry.t - 1e-6 else 0
                timed += [(origin + request.t, request) for request in entry.requests]
        return [request for _, request in sorted(timed, key=lambda pair: pair[0])]


def read_traces(path: Path) -> Iterator[Trace]:
    """The traces of a file or a folder, one at a time, since a corpus runs to gigabytes."""
    seen: dict[str, str] = {}
    try:
        files = [path]
        if path.is_dir():
            files = sorted(f for f in path.iterdir() if f.suffix in _SUFFIXES and f.name[0] != ".")
        for file in files:
            before = len(seen)
            for where, record in _records(file):
                trace = _trace(record, where)
                if trace.id in seen:
                    raise _refusal(where, f"id: {trace.id!r} is also the id in {seen[trace.id]}")
                seen[trace.id] = where
                yield trace
            if len(seen) == before:
                raise _refusal(str(file), "it holds no trace")
    except OSError as error:
        raise _refusal(str(error.filename or path), str(error.strerror)) from None
    if not seen:
        raise _refusal(str(path), "it holds no .json or .jsonl file")


def _records(file: Path) -> Iterator[tuple[str, object]]:
    """A file holds one trace, laid out in any way, or one trace on each line."""
    with file.open("rb") as stream:
        count = 0
        for number, raw in enumerate(stream, start=1):
            if not (line := raw.removeprefix(codecs.BOM_UTF8).strip()):
                continue
            count += 1
            where = f"{file}:{number}: record {count}"
            try:
                record = _parse(line, where)
            except FaultError:
                if count > 1 or file.suffix == ".jsonl":
                    raise
                yield f"{file}: record 1", _parse(file.read_bytes(), f"{file}: record 1")
                return
            yield where, record


def _parse(text: bytes, where: str) -> object:
    try:
        return json.loads(text.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise _refusal(where, f"not valid JSON ({error})") from None


def _trace(record: object, where: str) -> Trace:
    if not isinstance(record, dict):
        raise _refusal(where, "expected a JSON object")
    try:
        return Trace.model_validate(record)
    except ValidationError as error:
        problem = error.errors()[0]
        parts = [part for part in problem["loc"] if part not in ("n", "s", "subagent")]
        field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts).lstrip(".")
        message = problem["msg"].removeprefix("Value error, ")
        raise _refusal(where, f"{field}: {message}" if field else message) from None


def _refusal(where: str, problem: str) -> FaultError:
    advice = "Give WEKA traces: a JSON object for each session, one to a file or one to a line."
    return fault_error(Verdict.CONFIG, f"{where}: {clip(problem)}", advice=advice)
