"""An entry under a cell's `accuracy`."""

from typing import Literal

from pydantic import Field, JsonValue, NonNegativeInt, PositiveFloat, PositiveInt

from servegate.catalog.spec import Spec


class AccuracyTask(Spec):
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
    early_stop: bool = True
    """End the evaluation once the threshold is plainly out of reach."""
    optional: bool = False
    """Leave this task out, instead of failing, where its data cannot be had."""
