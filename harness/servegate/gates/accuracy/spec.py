"""An entry under a cell's `accuracy`."""

from typing import Literal

from pydantic import Field, JsonValue, NonNegativeInt, PositiveFloat, PositiveInt

from servegate.catalog.spec import Problems, Spec

SET_ELSEWHERE = {
    **dict.fromkeys(("max_tokens", "max_gen_toks", "max_completion_tokens"), "set the task's own max_tokens"),
    **dict.fromkeys(("stop", "until"), "set the task's own stop"),
    **dict.fromkeys(("prompt", "messages"), "the task sets it"),
    **dict.fromkeys(("model", "stream", "stream_options"), "servegate sets it"),
    "n": "each question gets one answer",
}
"""What `gen_kwargs` cannot hold, and why."""


class AccuracyTask(Spec):
    name_field = "task"

    task: str
    """An lm-eval generation task, `gsm8k_inferencex` or `servegate_arithmetic`. Defaults to its key."""
    api: Literal["completions", "chat"] = "completions"
    shots: NonNegativeInt | None = None
    """Defaults to the task's own."""
    max_tokens: PositiveInt = 256
    concurrency: PositiveInt = 16
    limit: PositiveInt | None = None
    """Ask only the first questions."""
    stop: tuple[str, ...] | None = None
    """Replaces the task's stop strings."""
    gen_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """More fields for each request's body."""
    timeout: PositiveFloat | None = None
    """Seconds for one request. Defaults to a time that grows with `max_tokens`."""
    filter: str | None = None
    """The lm-eval filter that is gated. Defaults to flexible-extract, where the task has it."""
    seed: int = 1234
    threshold: float | None = Field(default=None, ge=0, le=1)
    """The lowest score that passes."""
    threshold_limit: NonNegativeInt | None = None
    """The `limit` that the threshold was set for, or 0 for all questions. Defaults to `limit`."""
    early_stop: bool = True
    """End the evaluation once the threshold is plainly out of reach."""
    optional: bool = False
    """Leave this task out, instead of failing, where its data cannot be had."""

    @property
    def shortened(self) -> bool:
        """Its limit is below the one that the threshold was set for."""
        if self.limit is None or self.threshold_limit is None:
            return False
        return self.threshold_limit == 0 or self.limit < self.threshold_limit

    def problems(self) -> Problems:
        for key in self.gen_kwargs:
            if key in SET_ELSEWHERE:
                yield ("gen_kwargs", key), f"cannot be set here; {SET_ELSEWHERE[key]}"
