"""A model's file in vllm-project/recipes, as the command that its site shows for one AMD node."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, Field, PositiveInt, model_validator

from servegate.catalog.checks import arch_of
from servegate.catalog.command_line import split_words
from servegate.catalog.parallel import DATA_PARALLEL, TENSOR_PARALLEL
from servegate.errors import InputError
from servegate.importers.cells import ImportedCells, Note, ServerFlags, Target
from servegate.importers.document import YAML_1_2, Word, read_document, reading, sound

# From its taxonomy.yaml and strategies/.
VRAM_GB = {"mi355x": 288, "mi325x": 256, "mi300x": 192}
_NODE_GPUS = 8
_TP = "single_node_tp"
_STRATEGIES = {
    _TP: [TENSOR_PARALLEL],
    "single_node_tep": ["--enable-expert-parallel", TENSOR_PARALLEL],
    "single_node_dep": ["--enable-expert-parallel", DATA_PARALLEL],
}
"""The flags of each, up to its size."""

T = TypeVar("T")


def _apart(words: list[str]) -> list[str]:
    """A flag and its value in one item, which the site prints without quotes."""
    return [
        part for word in words for part in (split_words(word) if re.match(r"--[\w.-]+ ", word) else [word])
    ]


Words = Annotated[list[Word], AfterValidator(_apart)]


class Part(BaseModel):
    """A map in a recipe, where a key without a value is as good as absent."""

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


class Layer(Part):
    """Flags and variables that apply in some case."""

    args: Words | None = None
    extra_args: Words = []
    vllm_args: Words = []
    env: dict[str, Word] = {}
    extra_env: dict[str, Word] = {}
    hardware_overrides: dict[str, "Layer"] = {}
    tp: PositiveInt | dict[str, PositiveInt] = {}


class Variant(Layer, protected_namespaces=()):
    model_id: str = ""
    precision: str = ""
    precision_hardware: dict[str, str] | None = None
    supported_hardware: list[str] = []
    vram_minimum_gb: float = 0
    default_modes: dict[str, Word] = {}


class Mode(Layer):
    variants: list[str] = []
    hardware: dict[str, str] = {}


class Feature(Layer):
    strategies: list[str] = []
    modes: dict[str, Mode] = {}
    default_mode: Word = ""
    companion: Any = None


class Checkpoint(Part, protected_namespaces=()):
    model_id: str = Field(min_length=1)
    base_args: Words = []
    base_env: dict[str, Word] = {}


class Meta(Part):
    tasks: list[str] = []
    hardware: dict[str, str] = {}


class Dependency(Part):
    command: str = ""
    optional: bool = False
    brand: str | list[str] = "AMD"


class Recipe(Part):
    model: Checkpoint
    meta: Meta = Meta()
    variants: dict[str, Any] = {"default": {}}
    features: dict[str, Any] = {}
    opt_in_features: list[str] = []
    hardware_opt_in_features: dict[str, list[str]] = {}
    hardware_overrides: dict[str, Layer] = {}
    dependencies: list[Dependency] = []
    default_strategy: str = ""
    compatible_strategies: list[str] = []
    strategy_hardware: dict[str, dict[str, str]] = {}
    strategy_min_gpus: int | dict[str, int | dict[str, int]] = 0
    strategy_overrides: dict[str, Any] = {}


def import_recipe(file: Path, imported: ImportedCells, image: str, gpu: str, variant_name: str) -> None:
    data = read_document(file, booleans=YAML_1_2)
    with reading(str(file)):
        recipe = Recipe.model_validate(sound(data))
        variant, strategy = _variant(recipe, variant_name, gpu), _strategy(recipe, gpu)
        note = imported.note_for(file.stem)
        server = ServerFlags(Target("vllm", image), note)
        for layer in _layers(recipe, variant, strategy, gpu):
            server.add_words([*layer.extra_args, *layer.vllm_args])
            server.add_env(layer.env | layer.extra_env)
        for name, feature in _features(recipe, variant, gpu, note):
            if strategy in (feature.strategies or [strategy]):
                server.add_words(_feature_args(feature, variant.default_modes.get(name), variant_name, gpu))
        for dependency in recipe.dependencies:
            if not dependency.optional and "AMD" in dependency.brand:
                note(f"the image must have what this installs: {' '.join(dependency.command.split())}")
        if others := [name for name in recipe.variants if name != variant_name]:
            note(f"other variants need --variant: {', '.join(others)}")
        note("a recipe has no tests; add `accuracy` or `perf`")
        imported.add(
            variant.model_id or recipe.model.model_id,
            ["recipe", "vllm", gpu, "" if variant_name == "default" else variant_name],
            server,
            (arch_of(gpu) or "",),
            source=f"vllm-project/recipes, {file.name}: variant {variant_name}, {strategy}",
            tags=("vllm_recipes",),
            quick_check="embedding" not in recipe.meta.tasks,
        )


def _by_hardware(values: Mapping[str, T], gpu: str) -> T | None:
    return next((values[key] for key in (gpu, "amd", "default") if key in values), None)


def _variant(recipe: Recipe, name: str, gpu: str) -> Variant:
    if "omni" in recipe.meta.tasks:
        raise InputError("this is a recipe for vLLM-Omni, which servegate does not start")
    if recipe.meta.hardware.get(gpu) == "unsupported":
        raise InputError(f"meta.hardware: the recipe marks {gpu} as unsupported")
    others = ", ".join(other for other in recipe.variants if other != name)
    advice = f"; try --variant with one of: {others}" if others else ""
    if name not in recipe.variants:
        raise InputError(f"there is no variant {name}{advice}")
    with reading(f"variants.{name}"):
        variant = Variant.model_validate(recipe.variants[name])
        if reason := _not_offered(variant, gpu):
            raise InputError(reason + advice)
    return variant


def _not_offered(variant: Variant, gpu: str) -> str | None:
    if gpu not in (variant.supported_hardware or [gpu]):
        return f"it is only for {', '.join(variant.supported_hardware)}"
    needs = variant.precision_hardware
    if needs is None:
        needs = {"brand": "NVIDIA"} if variant.precision in ("nvfp4", "fp4") else {}
    if (needs.get("brand", "AMD"), needs.get("generation", "amd")) != ("AMD", "amd"):
        return f"its precision, {variant.precision}, is not offered on {gpu}"
    if variant.vram_minimum_gb > VRAM_GB[gpu] * _NODE_GPUS:
        return f"it needs {variant.vram_minimum_gb:g} GB, which is more than one node of {gpu} has"
    return None


def _strategy(recipe: Recipe, gpu: str) -> str:
    for name in (recipe.default_strategy or _TP, *recipe.compatible_strategies, *recipe.strategy_hardware):
        gate = _by_hardware(recipe.strategy_hardware.get(name, {}), gpu)
        allowed = name in recipe.compatible_strategies if gate is None else gate != "unsupported"
        if name in _STRATEGIES and allowed and _fewest_gpus(recipe, name, gpu) <= _NODE_GPUS:
            return name
    if not recipe.compatible_strategies:
        return _TP
    raise InputError(f"compatible_strategies: none of them runs on one node of {gpu}")


def _fewest_gpus(recipe: Recipe, strategy: str, gpu: str) -> int:
    floors = recipe.strategy_min_gpus
    if isinstance(floors, int):
        return floors
    own = floors.get(gpu, 0)
    found = (floors.get(strategy), own if isinstance(own, int) else own.get(strategy))
    return max((floor for floor in found if isinstance(floor, int)), default=0)


def _layers(recipe: Recipe, variant: Variant, strategy: str, gpu: str) -> Iterator[Layer]:
    """In the order of the site's builder, src/lib/command-synthesis.js."""
    with reading(f"strategy_overrides.{strategy}"):
        override = Layer.model_validate(recipe.strategy_overrides.get(strategy) or {})
    size = _tensor_size(variant, override, gpu) if strategy == _TP else _NODE_GPUS
    yield Layer(extra_args=recipe.model.base_args, env=recipe.model.base_env)
    yield variant
    yield variant.hardware_overrides.get(gpu, Layer())
    yield Layer(extra_args=[*_STRATEGIES[strategy], str(size)])
    yield override
    for owner in (override,) if "amd" in override.hardware_overrides else (recipe, variant):
        yield owner.hardware_overrides.get("amd", Layer())
    yield override.hardware_overrides.get(gpu, Layer())


def _tensor_size(variant: Variant, override: Layer, gpu: str) -> int:
    for given in (variant.tp, override.tp):
        if size := given if isinstance(given, int) else _by_hardware(given, gpu):
            return min(size, _NODE_GPUS)
    return 1 if 0 < variant.vram_minimum_gb <= VRAM_GB[gpu] else _NODE_GPUS


def _features(recipe: Recipe, variant: Variant, gpu: str, note: Note) -> Iterator[tuple[str, Feature]]:
    """Those that the site turns on by itself."""
    off = {*recipe.opt_in_features, *recipe.hardware_opt_in_features.get(gpu, ())}
    for name, given in recipe.features.items():
        if name in off and name not in variant.default_modes:
            note(f"the feature {name} is opt-in, so its flags are left out")
            continue
        with reading(f"features.{name}"):
            feature = Feature.model_validate(given)
        if feature.companion:
            note(f"the feature {name} needs a second process, which is left out")
        yield name, feature


def _feature_args(feature: Feature, wanted: str | None, variant: str, gpu: str) -> list[str]:
    chosen: Layer = feature
    special = feature.hardware_overrides.get("amd")
    if feature.modes:
        allowed = [
            name
            for name, mode in feature.modes.items()
            if variant in (mode.variants or [variant])
            and "unsupported" not in (mode.hardware.get("amd"), mode.hardware.get(gpu))
        ]
        if not allowed:
            return []
        chosen = feature.modes[
            next(name for name in (wanted, feature.default_mode, *allowed) if name in allowed)
        ]
        special = _by_hardware(chosen.hardware_overrides, gpu)
    return special.args if special and special.args is not None else chosen.args or []
