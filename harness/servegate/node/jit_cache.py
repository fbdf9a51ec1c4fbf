"""Compiled kernels, kept between runs for each image."""

import hashlib
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePath

import psutil

from servegate.config.site import Site
from servegate.node.locks import disk_faults, take_first_free
from servegate.node.preflight import DISK_FLOOR, PreflightCheck, detect

# AITER_JIT_DIR is left out: with it set, AITER ignores the modules that the image has prebuilt.
_FOLDERS = {
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TORCH_EXTENSIONS_DIR": "extensions",
    "VLLM_CACHE_ROOT": "vllm",
    "AITER_ROOT_DIR": "aiter",
}
# These builders take the mere existence of a file for a lock, and wait on it for ever.
_LOCK_FILE_FOLDERS = ("aiter", "extensions")
_LOCAL = Path("/var/tmp")
_NETWORK = (
    *("nfs", "cifs", "smb", "afs", "lustre", "gpfs", "beegfs", "ceph", "wekafs", "panfs"),
    *("glusterfs", "sshfs", "juicefs", "quobyte"),
)


def cache_env(folder: PurePath | str) -> dict[str, str]:
    """The variables that point the engines' caches into `folder`, named as the server sees it."""
    return {variable: str(PurePath(folder, name)) for variable, name in _FOLDERS.items()}


def local_substitute(site: Site) -> Path | None:
    """For what containers mount, where the cache is only the default and is on a network file system.

    There root is commonly mapped to a user who may not write, or even enter.
    """
    if "cache" in site.model_fields_set or not _on_network(site.cache.absolute() / "jit"):
        return None
    # Servers run what is in it, so nobody else may be able to write to it or to replace it.
    me = os.geteuid()
    folder = _LOCAL / f"servegate-jit-{me}"
    try:
        parent = _LOCAL.stat()
        protected = parent.st_uid in (0, me) and (parent.st_mode & stat.S_ISVTX or not parent.st_mode & 0o022)
        if not protected or _on_network(_LOCAL) or shutil.disk_usage(_LOCAL).free < DISK_FLOOR:
            return None
        folder.mkdir(mode=0o700, exist_ok=True)
        own = folder.lstat()
    except OSError:
        return None
    return folder if stat.S_ISDIR(own.st_mode) and own.st_uid == me and not own.st_mode & 0o077 else None


def jit_root(site: Site) -> Path:
    return local_substitute(site) or site.cache.absolute() / "jit"


def check_jit(site: Site) -> PreflightCheck | None:
    """None where there is nothing to tell."""
    if not _on_network(usual := site.cache.absolute() / "jit"):
        return None
    if (root := jit_root(site)) == usual:
        outcome = "a container may be unable to write there. Set cache in servegate.toml to a local disk"
    else:
        outcome = f"compiled kernels are kept in {root}"
    return PreflightCheck("jit cache", True, f"{usual} is on a network file system, so {outcome}", note=True)


@contextmanager
def jit_cache(site: Site, image_id: str) -> Iterator[Path]:
    """A folder that no other server is using: cells that run at once on one image get one each.

    Leave the block after the server has stopped. If it ends in an exception, or never ends, the next user
    drops what was written meanwhile, since any of it may be cut short.
    """
    # Nodes of different kinds may share a home folder.
    archs = sorted({gpu.arch for gpu in detect(site).gpus()})
    key = hashlib.sha256(" ".join([image_id, *archs]).encode()).hexdigest()[:16]
    image_cache = jit_root(site) / key
    with ExitStack() as stack:
        with disk_faults(image_cache):
            image_cache.mkdir(parents=True, exist_ok=True)
            folder = take_first_free(image_cache, "", stack).path.with_suffix("")
            in_use = folder.with_suffix(".in-use")
            _repair(folder, in_use)
            in_use.touch()
        yield folder
        with suppress(OSError):
            in_use.unlink()


def _on_network(folder: Path) -> bool:
    real = Path(os.path.realpath(folder))
    # Of several mounts on one point, the last is the one in use.
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    kind = next((kinds[path] for path in (real, *real.parents) if path in kinds), "")
    return kind.removeprefix("fuse.").startswith(_NETWORK)


def _repair(folder: Path, in_use: Path) -> None:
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
    """A build's lock file is `lock` inside its folder, or `lock_<name>` beside it."""
    for lock in [path for name in _LOCK_FILE_FOLDERS for path in (folder / name).rglob("lock*")]:
        if lock.is_file() and lock.name == "lock":
            shutil.rmtree(lock.parent)
        elif lock.is_file() and lock.name.startswith("lock_") and not lock.suffix:
            lock.unlink()
            if (build := lock.with_name(lock.name.removeprefix("lock_"))).is_dir():
                shutil.rmtree(build)


def _drop_written_since(folder: Path, since_ns: int) -> None:
    for path in list(folder.iterdir()):
        status = path.lstat()
        if stat.S_ISDIR(status.st_mode):
            _drop_written_since(path, since_ns)
            if not any(path.iterdir()):
                path.rmdir()
        elif status.st_ctime_ns >= since_ns:
            path.unlink()
