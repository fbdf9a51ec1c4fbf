import json
import subprocess
import sys

HEAD = "model: {name: m, repo: r}\ncells:\n"
CAPPED = """
import json, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (400_000_000, 400_000_000))
from pathlib import Path
from servegate.catalog.load import load_catalog
found = {}
for name in sys.argv[1:]:
    entries = load_catalog([Path(name)], bundled=False).entries.values()
    found[name] = " ".join({problem.message for entry in entries for problem in entry.problems})
print(json.dumps(found))
"""


def doubling(first, levels, width):
    rows = [f"      - &l{n + 1} [{', '.join([f'*l{n}'] * width)}]\n" for n in range(levels)]
    return f"{HEAD}  a:\n    note:\n      - &l0 {first}\n{''.join(rows)}"


def test_runaway_files_are_refused_under_a_memory_cap(tmp_path):
    values = list(range(200))
    files = {
        "big": ("#" * 1_000_001, "limit of 1,000,000 bytes"),
        "deep": (HEAD + "  a: " + "[" * 100_000, "deeper than 32"),
        "deep_aliases": (doubling("x", 100, 1), "deeper than 32"),
        "aliases": (doubling("x", 12, 10), "aliases expand past"),
        "long_aliases": (doubling("x" * 50_000, 4, 10), "aliases expand past"),
        "product": (f"{HEAD}  a: {{for_each: {dict.fromkeys('abcde', values)}}}", "limit of 256 cells"),
        "heavy": (f"{HEAD}  a: {{for_each: {{c: {values}}}, note: {'x' * 200_000}}}", "cells expand past"),
        "chain": (HEAD + "".join(f"  c{n}: {{extends: c{n + 1}}}\n" for n in range(400)), "limit of 64"),
    }
    for name, (text, _) in files.items():
        (tmp_path / name).write_text(text)
    expected = {name: message for name, (_, message) in files.items()} | {"/dev/zero": "1,000,000 bytes"}
    run = subprocess.run(
        [sys.executable, "-c", CAPPED, *expected], capture_output=True, text=True, timeout=300
    )
    assert run.stderr == ""
    found = json.loads(run.stdout)
    assert {name: found[name] for name, message in expected.items() if message not in found[name]} == {}
