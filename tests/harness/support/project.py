"""A user's folder, with a site file and a catalog, in which the real commands are run."""

import json
import os
import subprocess
import sys
import time
import xml.etree.ElementTree as ET
from dataclasses import dataclass
from pathlib import Path

import psutil

from support.gpu_tree import GpuTree
from support.images import docker, standin_image
from support.standin import STANDIN, engine_env, read_lines, settings_env

SERVEGATE = (sys.executable, "-m", "servegate")
POINT = {"input": 32, "output": 8, "concurrency": [2], "requests": 4, "warmup": 0}
THEN_SERVE = "; exec vllm serve /tmp --host 127.0.0.1 --port {port} --served-model-name {model}"
"""Ends a custom cell's shell command."""
SUMS = {"task": "servegate_arithmetic", "max_tokens": 16, "limit": 20, "threshold": 0.9}


@dataclass
class Case:
    """One junit testcase."""

    name: str
    status: str
    text: str
    properties: dict

    def __getitem__(self, name):
        return self.properties[name]


@dataclass
class Run:
    status: int
    output: str
    cases: list

    def of(self, cell):
        return [case for case in self.cases if case.properties.get("cell", "").partition("-")[2] == cell]

    def verdicts(self, cell):
        return [case["verdict"] for case in self.of(cell)]


def read_junit(path):
    def case(element):
        marks = [child for child in element if child.tag in ("failure", "error", "skipped")]
        text = "\n".join(f"{mark.get('message')}\n{mark.text}" for mark in marks)
        properties = {each.get("name"): each.get("value") for each in element.iter("property")}
        return Case(element.get("name"), "+".join(mark.tag for mark in marks) or "passed", text, properties)

    return [case(element) for element in ET.parse(path).iter("testcase")]


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return value


class Project:
    """Its model's name is its own, so that what it leaves behind can be told from other tests' servers."""

    def __init__(self, root, *, gpus=0, site="", node=""):
        self.root = Path(root)
        self.model = f"m{os.getpid()}_{time.monotonic_ns() % 10**9}"
        self.tree = GpuTree(self.root / "node", gpus)
        self.results = self.root / "results"
        self.catalog = self.root / "cells.yaml"
        self.weights = self.checkpoint("acme/tiny")
        self.starts_file = self.root / "starts.jsonl"
        # Each project leases ports on its own, so each has a range of its own.
        first = 10000 + 1000 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw9")[2:]) % 10000
        (self.root / "servegate.toml").write_text(
            f'cache = "cache"\nweights = ["weights"]\n{site}\n'
            f'[node]\nroot = "node"\nlocks = "locks"\nports = [{first}, {first + 999}]\n{node}\n'
        )
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        self.env |= {
            "SERVEGATE_SITE": str(self.root / "servegate.toml"),
            "HF_HUB_OFFLINE": "1",
            "COLUMNS": "120",
        }

    def checkpoint(self, repo, revision="a" * 40):
        """An empty checkpoint, laid out as the Hugging Face cache has it."""
        home = self.root / "weights" / f"models--{repo.replace('/', '--')}"
        folder = home / "snapshots" / revision
        for made in (folder, home / "blobs", home / "refs"):
            made.mkdir(parents=True, exist_ok=True)
        (home / "refs" / "main").write_text(revision)
        (folder / "config.json").write_text("{}")
        (folder / "model.safetensors").write_bytes(b"weights")
        return folder

    def process(self, *, accuracy=None, perf=None, standin=None, **fields):
        """A cell whose server is the stand-in, as a process. By default it has one perf point."""
        command = [sys.executable, str(STANDIN), "--dialect", "vllm", "--port", "{port}"]
        cell = {
            "backend": "custom",
            "runtime": "process",
            "command": [*command, "--served-model-name", "{model}"],
        }
        return self._cell(cell, accuracy, perf, {"starts": self.starts_file, **(standin or {})}, fields)

    def engine(self, backend="vllm", *, accuracy=None, perf=None, standin=None, **fields):
        """The same as a process that the engine's own command starts."""
        fields["env"] = engine_env() | fields.get("env", {})
        cell = {"backend": backend, "runtime": "process"}
        return self._cell(cell, accuracy, perf, {"starts": self.starts_file, **(standin or {})}, fields)

    def container(self, *, accuracy=None, perf=None, standin=None, **fields):
        """The same in a container, started by the engine's own command."""
        return self._cell(
            {"backend": "vllm", "image": standin_image()}, accuracy, perf, standin or {}, fields
        )

    def _cell(self, cell, accuracy, perf, standin, fields):
        perf = {"short": POINT} if perf is None else perf
        env = settings_env(**standin) | fields.pop("env", {})
        timeouts = {"start": 120, "stop": 20} | fields.pop("timeouts", {})
        return cell | {"env": env, "accuracy": accuracy or {}, "perf": perf, "timeouts": timeouts} | fields

    def write(self, **cells):
        model = {"name": self.model, "repo": "acme/tiny"}
        self.catalog.write_text(json.dumps({"model": model, "cells": cells}, indent=1))

    def id(self, key):
        return f"{self.model}-{key}"

    def selection(self, *keys):
        named = [f"--cell={self.id(key)}" for key in keys] or ["-m", self.model]
        return [f"--cell-catalog={self.catalog}", *named]

    def start(self, *arguments, env=None, program=SERVEGATE):
        return subprocess.Popen(
            [*program, *map(str, arguments)],
            cwd=self.root,
            env=self.env | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )

    def finish(self, process, *, results=None, timeout=300):
        try:
            output, _ = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            process.terminate()
            raise AssertionError(f"it did not end:\n{process.communicate(timeout=120)[0]}") from None
        print(output)
        assert "Traceback (most recent call last)" not in output or "servegate/" not in output
        junit = (results or self.results) / "junit.xml"
        return Run(process.returncode, output, read_junit(junit) if junit.exists() else [])

    def servegate(self, *arguments, env=None, timeout=300):
        (self.results / "junit.xml").unlink(missing_ok=True)
        return self.finish(self.start(*arguments, env=env), timeout=timeout)

    def run(self, *arguments, **options):
        """All of the project's cells."""
        return self.servegate("run", *self.selection(), *arguments, **options)

    def result(self, key):
        return json.loads((self.results / self.id(key) / "result.json").read_text())

    def log(self, key):
        path = self.results / self.id(key) / "server.log"
        return path.read_text(errors="replace") if path.exists() else ""

    def starts(self):
        return [event for event in read_lines(self.starts_file) if event["event"] == "start"]

    def containers(self, prefix=None):
        listed = docker(
            "ps", "-a", "--filter=label=servegate.cell", '--format={{.ID}} {{.Label "servegate.cell"}}'
        )
        return [line.split()[0] for line in listed.splitlines() if f" {prefix or self.model}" in line]

    def processes(self):
        """All that run with this project's site file."""
        everyone = psutil.process_iter(["environ", "cmdline"])
        site = self.env["SERVEGATE_SITE"]
        return [
            each.info["cmdline"]
            for each in everyone
            if (each.info["environ"] or {}).get("SERVEGATE_SITE") == site
        ]

    def held_locks(self):
        inodes = {f":{path.stat().st_ino} " for path in (self.root / "locks").rglob("*")}
        return [
            line for line in Path("/proc/locks").read_text().splitlines() if any(i in line for i in inodes)
        ]

    def assert_clean(self, *, containers=True):
        until(lambda: not self.processes(), 20)
        assert self.held_locks() == []
        assert not containers or self.containers() == []
