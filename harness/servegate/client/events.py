"""What the events of a streamed reply mean, for both of its readers. The load client imports this."""

from typing import Any

_OUTPUT_FIELDS = ("content", "reasoning", "reasoning_content", "tool_calls")
# ATOM's completions carry its scheduler's own words, such as `aborted` and `unschedulable: <why>`.
_GAVE_UP = ("abort", "cancel", "error", "unschedulable")


def announces_error(line: bytes) -> bool:
    """For an `event:` line: whether the data that follows is an error, whatever it holds."""
    return line.removeprefix(b"event:").strip() == b"error"


def is_error(event: dict[str, Any]) -> bool:
    return bool(event.get("error")) or event.get("object") == "error"


def output(choice: dict[str, Any]) -> object:
    """What the model made. None for a role alone, and for the empty chunk that keeps a stream open."""
    delta = choice.get("delta") or {}
    return choice.get("text") or next(filter(None, map(delta.get, _OUTPUT_FIELDS)), None)


def gave_up(finish_reason: str) -> bool:
    return finish_reason.startswith(_GAVE_UP)
