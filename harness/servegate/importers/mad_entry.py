"""One entry of a MAD config."""

from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveInt,
    StringConstraints,
)


def _words(value: Any) -> Any:
    words = value if isinstance(value, list | tuple) else [] if value is None else str(value).split()
    return list(dict.fromkeys(map(str, words)))


Sweep = Annotated[tuple[PositiveInt, ...], BeforeValidator(_words)]
"""Written as space-separated values, each of which is run."""
Settings = Annotated[dict[str, JsonValue], BeforeValidator(lambda value: {} if value is None else value)]


class Tuning(BaseModel):
    """An entry of perf.yaml, whose settings fill the gaps in a config's entries for the same model."""

    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True)

    model: Annotated[tuple[str, ...], BeforeValidator(_words), Field(min_length=1)]
    env: Settings = Field(default_factory=dict)
    extra_args: Settings = Field(default_factory=dict)
    bench_args: Settings = Field(default_factory=dict)
    bench_serving: Settings = Field(default_factory=dict)


class MadEntry(Tuning):
    """The accuracy defaults are those of scripts/atom/run_atom.py."""

    benchmark: Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True)] = "serving"
    variant: str = ""
    tp: Sweep = Field(min_length=1)
    dtype: str | None = None
    kv_cache_dtype: str | None = None
    arch_overrides: dict[str, dict[str, JsonValue]] = Field(default_factory=dict)

    inp: Sweep = ()
    out: Sweep = ()
    max_concurrency: Sweep = ()
    num_prompts: Sweep = ()

    num_fewshot: NonNegativeInt = 3
    num_concurrent: PositiveInt = 64
    max_gen_toks: PositiveInt = 2048
    limit: PositiveInt | None = None
    apply_chat_template: bool = True

    def filled_from(self, tunings: list[Tuning]) -> "MadEntry":
        """The first tuning that shares a model applies to all the entry's models, as in MAD."""
        tuning = next((tuning for tuning in tunings if set(tuning.model) & set(self.model)), None)
        if tuning is None:
            return self
        filled = {}
        for name in ("env", "extra_args", "bench_args", "bench_serving"):
            own = getattr(self, name)
            filled[name] = own | {
                key: value for key, value in getattr(tuning, name).items() if key not in own
            }
        return self.model_copy(update=filled)

    def on(self, arch: str) -> "MadEntry":
        """An override replaces whole keys."""
        return MadEntry.model_validate(self.model_dump() | self.arch_overrides[arch])
