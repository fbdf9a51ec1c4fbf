"""Compiled kernels, kept between runs for each image."""

import hashlib
import itertools
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePath

from servegate.catalog.site import Site
from servegate.node.gpus import detect
from servegate.node.locks import Lock, unusable

# AITER_JIT_DIR is left out: with it set, AITER ignores the modules that the image has prebuilt.
_FOLDERS = {
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TORCH_EXTENSIONS_DIR": "extensions",
    "VLLM_CACHE_ROOT": "vllm",
    "AITER_ROOT_DIR": "aiter",
}
# These builders take the mere existence of a file for a lock, and wait on it for ever.
_BATON_FOLDERS = ("aiter", "extensions")


def cache_env(folder: PurePath | str) -> dict[str, str]:
    """The variables that point the engines' caches into `folder`, named as the server sees it."""
    return {variable: str(PurePath(folder, name)) for variable, name in _FOLDERS.items()}


@contextmanager
def jit_cache(site: Site, image_id: str) -> Iterator[Path]:
    """A folder that no other server is using: cells that run at once on one image get one each.

    Leave the block after the server has stopped. If it ends in an exception, or never ends, the next user
    drops what was written meanwhile, since any of it may be cut short.
    """
    # Nodes of different kinds may share a home folder.
    archs = sorted({gpu.arch for gpu in detect(site).gpus()})
    key = hashlib.sha256(" ".join([image_id, *archs]).encode()).hexdigest()[:16]
    home = site.cache.absolute() / "jit" / key
    with ExitStack() as stack:
        try:
            home.mkdir(parents=True, exist_ok=True)
            folder = _claim(home, stack)
            in_use = folder.with_suffix(".in-use")
            _mend(folder, in_use)
            in_use.touch()
        except OSError as error:
            raise unusable(home, error) from None
        yield folder
        with suppress(OSError):
            in_use.unlink()


def _claim(home: Path, stack: ExitStack) -> Path:
    folders = (home / str(number) for number in itertools.count())
    return next(f for f in folders if stack.enter_context(Lock(f.with_suffix(".lock"))).take())


def _mend(folder: Path, in_use: Path) -> None:
    folder.mkdir(exist_ok=True)
    try:
        _drop_unfinished_builds(folder)
        if in_use.exists():
            _drop_written_since(folder, in_use.stat().st_mtime_ns)
    except OSError:
        # A container's files are root's. We cannot delete those, but the folder around them is ours to move.
        aside = folder.rename(folder.with_name(f"discarded-{uuid.uuid4().hex[:8]}"))
        shutil.rmtree(aside, ignore_errors=True)
        folder.mkdir()


def _drop_unfinished_builds(folder: Path) -> None:
    """A baton is `lock` inside the folder of its build, or `lock_<name>` beside it."""
    for baton in [path for name in _BATON_FOLDERS for path in (folder / name).rglob("lock*")]:
        if baton.is_file() and baton.name == "lock":
            shutil.rmtree(baton.parent)
        elif baton.is_file() and baton.name.startswith("lock_") and not baton.suffix:
            baton.unlink()
            if (build := baton.with_name(baton.name.removeprefix("lock_"))).is_dir():
                shutil.rmtree(build)


def _drop_written_since(folder: Path, since_ns: int) -> None:
    with os.scandir(folder) as entries:
        for entry in list(entries):
            path = Path(entry.path)
            if entry.is_dir(follow_symlinks=False):
                _drop_written_since(path, since_ns)
                if not any(path.iterdir()):
                    path.rmdir()
            elif entry.stat(follow_symlinks=False).st_ctime_ns >= since_ns:
                path.unlink()
