"""Stands in for sbatch, squeue, scancel, sinfo and scontrol, by the name under which it is called.

It refuses the flags that Spur lacks. Where a file `spur` lies beside it, it also cancels a job as Spur does.

`fates.json` maps a word in a job's name to what becomes of its first, second, ... job: `run` (the
default), `refuse`, `mute` (sbatch reports a timeout, and two polls later it is there, as TIMEOUT), or
the state that squeue shows, and after a space its reason.
"""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

HOME = Path(sys.argv[0]).parent
NODES = ("n1", "n2", "n3")
OPTIONS = dict(word.partition("=")[::2] for word in sys.argv[1:] if word.startswith("--"))
# Those that both have. Spur's are in crates/spur-cli/src/<program>.rs of ROCm/spur at 4cc3da8.
FLAGS = {
    "sbatch": "--account --comment --constraint --cpus-per-task --deadline --error --exclude --exclusive "
    "--export --gres --job-name --mem --nodelist --nodes --ntasks --output --parsable "
    "--partition --qos --requeue --reservation --time",
    "squeue": "--format --jobs --name --noheader --partition --states --user",
    "scancel": "--batch --name --quiet --signal --user",
    "sinfo": "-N --format --nodes --noheader --partition --states",
}


def jobs():
    return [json.loads(path.read_text()) for path in sorted(HOME.glob("job-*.json"))]


def store(job):
    (HOME / "new").write_text(json.dumps(job))
    (HOME / "new").replace(HOME / f"job-{job['id']}.json")


def state(job):
    if not job["pid"] or job["fate"] == "CANCELLED":
        return job["fate"]
    try:
        running = Path(f"/proc/{job['pid']}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        running = False
    return "RUNNING" if running else "COMPLETED"


def sbatch():
    name, fates = OPTIONS["--job-name"], json.loads((HOME / "fates.json").read_text())
    word = next((word for word in fates if word in name), None)
    earlier = sum(job["word"] == word for job in jobs())
    fate, _, reason = (fates.get(word, [])[earlier:] or ["run"])[0].partition(" ")
    if fate == "refuse":
        sys.exit("sbatch: error: Batch job submission failed: Invalid account")
    node = next(node for node in NODES if node not in OPTIONS.get("--exclude", "").split(","))
    job = {"id": str(100 + len(jobs())), "name": name, "word": word, "fate": fate, "pid": None}
    job |= {"node": "" if fate == "PENDING" else node, "options": OPTIONS}
    job["variables"] = {key: value for key, value in os.environ.items() if key.startswith("SBATCH_")}
    job |= {"reason": reason or ("Resources" if fate == "PENDING" else "None"), "unseen": 0}
    if fate == "mute":
        job |= {"fate": "TIMEOUT", "unseen": 2}
    job["beside"] = sum(state(other) in ("RUNNING", "PENDING") for other in jobs())
    if fate == "run":
        env = os.environ | {"SLURM_JOB_ID": job["id"], "SLURMD_NODENAME": node}
        with Path(OPTIONS["--output"].replace("%%", "%")).open("w") as log:
            argv = ["bash", sys.argv[-1]]
            job["pid"] = subprocess.Popen(argv, env=env, stdout=log, stderr=log, start_new_session=True).pid
    store(job)
    if fate == "mute":
        sys.exit("sbatch: error: Batch job submission failed: Socket timed out on send/recv operation")
    print(f"{job['id']};cluster")


def squeue():
    if (HOME / "silent").exists():
        sys.exit("slurm_load_jobs error: Unable to contact slurm controller (connect failure)")
    for job in jobs():
        now = state(job)
        forgotten = now == "COMPLETED" and (HOME / "forgetful").exists()
        if job["unseen"]:
            store(job | {"unseen": job["unseen"] - 1})
        elif job["name"] in OPTIONS["--name"].split(",") and not forgotten:
            partition = job["options"].get("--partition", "main")
            print(job["name"], job["id"], now, job["node"], partition, job["reason"], sep="|")


def scancel():
    job = next(job for job in jobs() if job["id"] == sys.argv[-1])
    if not job["pid"]:
        store(job | {"fate": "CANCELLED"})
    elif state(job) == "RUNNING" and (HOME / "spur").exists():
        # Whatever the flags (spurctld's cancel_job), and to the whole group (spurd's graceful_cancel).
        store(job | {"fate": "CANCELLED"})
        os.killpg(job["pid"], signal.SIGTERM)
    elif state(job) == "RUNNING":
        os.kill(job["pid"], signal.SIGTERM)


def sinfo():
    print(*NODES, sep="\n")


if __name__ == "__main__":
    program = Path(sys.argv[0]).name
    for flag in (word.partition("=")[0] for word in sys.argv[1:] if word.startswith("-")):
        if flag not in FLAGS.get(program, "").split():
            sys.exit(f"error: unexpected argument '{flag}' found")
    if program not in FLAGS:
        sys.exit(f"{program}: Spur's cannot do what Slurm's does")
    globals()[program]()
