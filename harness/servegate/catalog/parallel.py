"""How many GPUs the parallel sizes on an engine's command line take."""

from collections.abc import Mapping
from typing import Literal, get_args

from pydantic import JsonValue

from servegate.catalog.cell import Gpus
from servegate.catalog.tree import same_key
from servegate.errors import InputError

EngineName = Literal["vllm", "sglang", "atom"]
ENGINES: tuple[EngineName, ...] = get_args(EngineName)

TENSOR_PARALLEL = "--tensor-parallel-size"
DATA_PARALLEL, PIPELINE_PARALLEL = "--data-parallel-size", "--pipeline-parallel-size"
TENSOR_ALIASES = dict.fromkeys(("-tp", "--tp", "--tp-size", "--tensor-parallel"), TENSOR_PARALLEL)
PARALLEL_ALIASES = {
    **dict.fromkeys(("-dp", "--dp", "--dp-size"), DATA_PARALLEL),
    **dict.fromkeys(("-pp", "--pp", "--pp-size"), PIPELINE_PARALLEL),
}


def long_name(flag: str) -> str:
    """One spelling for each size, and dashes for underscores in any flag."""
    name = same_key(flag)
    return TENSOR_ALIASES.get(name) or PARALLEL_ALIASES.get(name, name)


def gpus_for(engine: str, args: Mapping[str, JsonValue]) -> Gpus | None:
    """None where the flags give no size."""
    flags = {long_name(flag): (flag, value) for flag, value in args.items()}
    names = (TENSOR_PARALLEL, PIPELINE_PARALLEL, DATA_PARALLEL)
    if flags.keys().isdisjoint(names):
        return None
    tensor, pipeline, data = (_size(*flags.get(name, (name, 1))) for name in names)
    # SGLang's attention ranks are carved out of its tensor-parallel group.
    shared = engine == "sglang" and "--enable-dp-attention" in flags
    count = tensor * pipeline * (1 if shared else data)
    return Gpus(count=count, tensor_parallel=None if count == tensor else tensor)


def _size(flag: str, size: JsonValue) -> int:
    if isinstance(size, bool) or not isinstance(size, int) or size < 1:
        raise InputError(f"{flag} needs a whole number of 1 or more")
    return size
