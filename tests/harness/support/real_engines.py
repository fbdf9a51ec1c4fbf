"""Runs of the shipped CPU cells on real vLLM and real SGLang."""

import json
import shutil
from pathlib import Path

import numpy as np
import psutil

from support.data import shared_data
from support.images import docker, engine_image
from support.project import Project, until
from support.protocol import CHECKS, GATES, run_pytest

ENDLESS = "{input: 32, output: 3000, concurrency: [1], requests: 50, warmup: 0}"
SOUND_CODE = "from transformers import PreTrainedTokenizerFast as Base\n"
BROKEN_CODE = "from transformers.tokenization_utils_base import a_name_that_was_removed as Base\n"


def real_project(folder):
    """A project that has the hub, and this user's own caches: engines and weights are large."""
    project = Project(folder)
    (project.root / "servegate.toml").write_text('[node]\nlocks = "locks"\n')
    project.env.pop("HF_HUB_OFFLINE")
    project.model = "smollm2"
    return project


def shipped(engine):
    return [f"--cell=smollm2-{engine}", f"--cell-image={engine_image(engine)}"]


def main_job(real, engine, *flags, env=None):
    """As a user types it in the checkout. The protocol checks share its server."""
    selection = (
        "-m",
        f"cpu_{engine}",
        f"--cell-image={engine_image(engine)}",
        f"--cell-data={shared_data()}",
    )
    return run_pytest(real, *GATES, CHECKS, *selection, *flags, env=env, timeout=1500)


def strike(real, engine, title, how, *flags, at_work):
    """A run whose last point never ends, because the process with this title gets the signal `how`."""
    changes = ["accuracy.gsm8k=null", "perf.short=null", f"perf.zz={ENDLESS}", "rehearse=false"]
    changes += ["timeouts.stall=45", "timeouts.stop=10"]
    process = real.start("run", *shipped(engine), *flags, *(f"--cell-set={change}" for change in changes))

    def last_point_runs():
        assert process.poll() is None, process.stdout.read()
        result = real.result(engine) if (real.results / real.id(engine) / "result.json").exists() else {}
        return (
            "zz-c1" in result.get("planned", [])
            and not result["finished"]
            and len(result["outcomes"]) == len(result["planned"]) - 1
        )

    try:
        until(last_point_runs, 1200)
        seen = len(real.log(engine))
        until(lambda: at_work in real.log(engine)[seen:], 600)
        (container,) = real.containers()
        family = psutil.Process(int(docker("inspect", "--format={{.State.Pid}}", container))).children(
            recursive=True
        )
        next(each for each in family if title in " ".join(each.cmdline())).send_signal(how)
    except BaseException:
        process.terminate()
        real.finish(process)
        raise
    return real.finish(process)


def with_tokenizer_code(checkpoint, folder, base):
    """A copy of a checkpoint whose tokenizer is code of its own, in two files, as Kimi's is."""
    shutil.copytree(checkpoint, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "model.safetensors").symlink_to(Path(checkpoint, "model.safetensors").resolve())
    (folder / "base_own.py").write_text(base)
    (folder / "tokenization_own.py").write_text(
        "from .base_own import Base\n\n\nclass Own(Base):\n    pass\n"
    )
    names = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["tokenization_own.Own"] * 2}}
    rewrite(folder / "tokenizer_config.json", **names)
    return folder


def with_noise(checkpoint, folder, share):
    """A copy of a checkpoint with seeded noise on its MLP weights, as a share of each tensor's own spread."""
    shutil.copytree(checkpoint, folder)
    data = bytearray((folder / "model.safetensors").read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    random = np.random.default_rng(0)
    for name, tensor in json.loads(data[8:start]).items():
        if ".mlp." in name:
            low, high = tensor["data_offsets"]
            bfloat = np.frombuffer(data, np.uint16, (high - low) // 2, start + low)
            values = (bfloat.astype(np.uint32) << 16).view(np.float32)
            values += random.normal(0, share * values.std(), values.size).astype(np.float32)
            bfloat[:] = (values.view(np.uint32) + 0x8000) >> 16
    (folder / "model.safetensors").chmod(0o644)
    (folder / "model.safetensors").write_bytes(data)
    return folder


def rewrite(file, **fields):
    content = json.loads(file.read_text()) | fields
    file.unlink()
    file.write_text(json.dumps(content))
