"""Runs a workflow's real shell steps here, and imitates the few outside actions that it uses."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from ruamel.yaml import YAML

from support.expressions import EXPRESSION, evaluate, holds, render

ROOT = Path(__file__).resolve().parents[3]
SERVEGATE_REPOSITORY = "example/servegate"


def read(path):
    return YAML(typ="safe").load(path)


@dataclass
class Job:
    workspace: Path
    green: bool = True
    log: str = ""
    summary: str = ""
    outputs: dict = field(default_factory=dict)


class Runner:
    """`repository` is the folder that a checkout gives. Each job gets a workspace of its own."""

    def __init__(self, folder, env, *, repository, install=False):
        self.folder, self.env, self.repository, self.install = Path(folder), env, repository, install
        self.artifacts = self.folder / "artifacts"
        self.artifacts.mkdir(parents=True)

    def workflow(self, path, context, *, only=None):
        """The jobs that ran, by id: one for each row of a matrix."""
        ran, needs = {}, {}
        for name, spec in read(path)["jobs"].items():
            needed = [spec["needs"]] if isinstance(spec.get("needs"), str) else spec.get("needs", [])
            own = context | {"needs": {each: needs[each] for each in needed}}
            green = all(needs[each]["result"] == "success" for each in needed)
            needs[name] = {"result": "skipped"}
            if (only and name not in only) or not holds(spec.get("if"), own, green=green):
                continue
            matrix = spec.get("strategy", {}).get("matrix")
            rows = evaluate(EXPRESSION.fullmatch(matrix)[1], own)["include"] if matrix else [{}]
            jobs = ran[name] = [self.job(name, spec, own | {"matrix": row}) for row in rows]
            result = "success" if all(job.green for job in jobs) else "failure"
            needs[name] = {"result": result, "outputs": jobs[-1].outputs}
        return ran

    def job(self, name, spec, context):
        job = Job(Path(tempfile.mkdtemp(dir=self.folder)))
        github = context.get("github", {}) | {"workspace": str(job.workspace)}
        context = context | {"github": github}
        (self.folder / "event.json").write_text(json.dumps(github.get("event", {})))
        env = {key: render(value, context) for key, value in spec.get("env", {}).items()}
        job.green, context = self._steps(job, spec["steps"], context, env)
        job.outputs = {key: render(value, context) for key, value in spec.get("outputs", {}).items()}
        print(f"==== {name}\n{job.log}")
        return job

    def _steps(self, job, steps, context, env):
        green, context = True, context | {"steps": {}, "env": env}
        for step in steps:
            outcome, outputs = "skipped", {}
            if holds(step.get("if"), context, green=green):
                own = env | {key: render(value, context) for key, value in step.get("env", {}).items()}
                given = {key: render(value, context) for key, value in step.get("with", {}).items()}
                if "run" in step:
                    passed, outputs = self._shell(job, render(step["run"], context), context, own)
                elif step["uses"].startswith("./"):
                    passed, outputs = self._composite(job, job.workspace / step["uses"], given, context, own)
                else:
                    imitate = step["uses"].partition("@")[0].removeprefix("actions/").replace("-", "_")
                    passed = getattr(self, f"_{imitate}")(job.workspace, given)
                passed = passed or render(step.get("continue-on-error", ""), context) == "true"
                green, outcome = green and passed, "success" if passed else "failure"
            context["steps"][step.get("id")] = {"outcome": outcome, "outputs": outputs}
        return green, context

    def _composite(self, job, folder, given, context, env):
        action = read(folder / "action.yml")
        assert given.keys() <= action["inputs"].keys()
        inputs = {name: spec["default"] for name, spec in action["inputs"].items()} | given
        if not self.install:
            inputs["venv"] = inputs["venv"] or sys.prefix
        own = {"github": context["github"], "inputs": inputs}
        green, own = self._steps(job, action["runs"]["steps"], own, env | {"GITHUB_ACTION_PATH": str(folder)})
        return green, {name: render(spec["value"], own) for name, spec in action["outputs"].items()}

    def _shell(self, job, script, context, env):
        output, summary = self.folder / "output", self.folder / "summary"
        for file in (output, summary):
            file.write_text("")
        github = {
            "GITHUB_ACTIONS": "true",
            "GITHUB_EVENT_PATH": self.folder / "event.json",
            "GITHUB_OUTPUT": output,
            "GITHUB_REPOSITORY": context["github"].get("repository", ""),
            "GITHUB_STEP_SUMMARY": summary,
            "GITHUB_WORKSPACE": job.workspace,
            "RUNNER_TEMP": self.folder,
        }
        done = subprocess.run(
            ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", script],
            cwd=job.workspace,
            env=self.env | {name: os.fspath(value) for name, value in github.items()} | env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=900,
        )
        job.log += done.stdout
        job.summary += summary.read_text()
        return done.returncode == 0, dict(line.split("=", 1) for line in output.read_text().splitlines())

    def _checkout(self, workspace, given):
        target = workspace / given.get("path", "")
        if given.get("repository") != SERVEGATE_REPOSITORY:
            shutil.copytree(self.repository, target, dirs_exist_ok=True)
        elif not target.exists():
            target.symlink_to(ROOT)
        return True

    def _upload_artifact(self, workspace, given):
        found, target = list(workspace.glob(given["path"])), self.artifacts / given["name"]
        for path in found:
            target.mkdir(exist_ok=True)
            shutil.copytree(path, target, dirs_exist_ok=True) if path.is_dir() else shutil.copy(path, target)
        return bool(found) or given["if-no-files-found"] != "error"

    def _download_artifact(self, workspace, given):
        found = list(self.artifacts.glob(given.get("name") or given["pattern"]))
        for path in found:
            shutil.copytree(path, workspace / given["path"] / ("" if "name" in given else path.name))
        return bool(found) or "pattern" in given
