"""ROCm/MAD's files: a benchmark config, or a models.json that points at configs."""

from pathlib import Path

from pydantic import BaseModel

from servegate.catalog.command_line import parse_flags
from servegate.errors import InputError
from servegate.importers.cells import ImportedCells
from servegate.importers.document import read_document, reading
from servegate.importers.mad_config import Choice, import_config

_READ = ("--config", "--model_repo", "--variant", "--benchmark")
_ENGINES = ("vllm", "sglang", "atom")


class MadModel(BaseModel):
    """An entry of models.json. Its other keys are for MAD's own builds and reports."""

    name: str
    dockerfile: str = ""
    scripts: str = ""
    args: str = ""
    skip_gpu_arch: str = ""


def import_mad(file: Path, imported: ImportedCells) -> None:
    data = read_document(file)
    first = data[0] if isinstance(data, list) and data else None
    if not (isinstance(first, dict) and "name" in first and "model" not in first):
        import_config(file, data, imported, Choice())
        return
    for number, given in enumerate(data, 1):
        with reading(f"{file}: entry {number}"):
            _follow(MadModel.model_validate(given), file, imported)


def _follow(listing: MadModel, file: Path, imported: ImportedCells) -> None:
    note = imported.noter(listing.name)
    named = [engine for engine in _ENGINES if engine in f"{listing.dockerfile} {listing.scripts}"]
    if named and imported.engine not in named:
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
    if not import_config(config, read_document(config), imported, choice):
        note(f"not imported: {config.name} has no entry for {repo or 'it'}")


def _find(config: str, listing: MadModel, file: Path) -> Path | None:
    """As in MAD's tree, else in a flat copy of it: `x_default.yaml` goes with `x_models.json`."""
    name = Path(config).name
    places = (
        Path(listing.scripts).parent / config,
        config,
        file.name.removesuffix("models.json") + name,
        name,
    )
    return next((path for place in places if (path := file.parent / place).is_file()), None)
