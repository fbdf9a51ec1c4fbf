"""ROCm/MAD's files: a benchmark config, or a models.json that points at configs."""

from pathlib import Path

from pydantic import BaseModel

from servegate.catalog.command_line import parse_flags
from servegate.catalog.importers.document import read_document, reading
from servegate.catalog.importers.intake import Intake
from servegate.catalog.importers.mad_config import Choice, import_config
from servegate.errors import InputError

_READ = ("--config", "--model_repo", "--variant", "--benchmark")
_ENGINES = ("vllm", "sglang", "atom")


class Listing(BaseModel):
    """An entry of models.json. Its other keys are for MAD's own builds and reports."""

    name: str
    dockerfile: str = ""
    scripts: str = ""
    args: str = ""
    skip_gpu_arch: str = ""


def import_mad(file: Path, intake: Intake) -> None:
    data = read_document(file)
    first = data[0] if isinstance(data, list) and data else None
    if not (isinstance(first, dict) and "name" in first and "model" not in first):
        import_config(file, data, intake, Choice())
        return
    for number, given in enumerate(data, 1):
        with reading(f"{file}: entry {number}"):
            _follow(Listing.model_validate(given), file, intake)


def _follow(listing: Listing, file: Path, intake: Intake) -> None:
    note = intake.noter(listing.name)
    named = [engine for engine in _ENGINES if engine in f"{listing.dockerfile} {listing.scripts}"]
    if named and intake.engine not in named:
        note(f"not imported: it runs on {named[0]}, so it needs --backend {named[0]}")
        return
    try:
        options = {flag: str(value) for flag, value in parse_flags(listing.args).items()}
    except InputError as error:
        note(f"not imported: args: {error}")
        return
    if "--config" not in options:
        note("not imported: its args name no --config, which is where flags and workloads are")
        return
    wanted, repo = options["--config"], options.get("--model_repo", "")
    config = _find(wanted, listing, file)
    if config is None:
        note(f"not imported: {wanted} is not beside {file.name}; import that file itself")
        return
    for flag in options:
        if flag not in _READ:
            note(f"args {flag} is left out")
    skipped = tuple(arch.strip() for arch in listing.skip_gpu_arch.split(","))
    choice = Choice(repo, options.get("--variant", ""), options.get("--benchmark", ""), skipped)
    if not import_config(config, read_document(config), intake, choice):
        note(f"not imported: {config.name} has no entry for {repo or 'it'}")


def _find(config: str, listing: Listing, file: Path) -> Path | None:
    """As in MAD's tree, else in a flat copy of it: `x_default.yaml` goes with `x_models.json`."""
    name = Path(config).name
    places = (
        Path(listing.scripts).parent / config,
        config,
        file.name.removesuffix("models.json") + name,
        name,
    )
    return next((path for place in places if (path := file.parent / place).is_file()), None)
