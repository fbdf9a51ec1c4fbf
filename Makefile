PYTHON ?= python3
BIN := .venv/bin
# The tests start hundreds of Python processes, each of which would compile servegate anew.
unexport PYTHONDONTWRITEBYTECODE
# The demo adds a slice of gsm8k where this folder, the cache or the hub has it.
DATA ?= $(if $(wildcard ../shared/data/gsm8k),../shared/data)
# It asks a fifth of the smoke cell's sums, on which the model scores 0.80, and sends half its requests.
BRIEF := accuracy.arithmetic.limit=20 accuracy.arithmetic.threshold=0.75 perf.short.requests=2

.PHONY: setup demo lint test test-engines lock

setup: .venv/installed

# Enough to run servegate, for the demo.
$(BIN)/servegate: pyproject.toml requirements.lock
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "servegate needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c requirements.lock uv
	$(BIN)/uv pip install -q --python $(BIN)/python -c requirements.lock -b requirements.lock -e .
	touch $@

.venv/installed: $(BIN)/servegate
	$(BIN)/uv pip install -q --python $(BIN)/python --compile-bytecode -r requirements.lock
	touch $@

demo: $(BIN)/servegate
	$(BIN)/pytest -m smoke $(BRIEF:%=--cell-set=%) $(DATA:%=--cell-data=%)
	$(BIN)/servegate report results --format html -o results/report.html
	@echo "See results/report.html, results/junit.xml and results/smollm2-transformers/"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy tools examples
	$(BIN)/lint-imports

test: setup
	$(BIN)/pytest tests/harness -m "not engines" -n 3 --dist loadfile $(ARGS)

# Real engines run last, and one at a time.
test-engines: setup
	$(BIN)/pytest tests/harness --ignore=tests/harness/engines -m engines -n 4 --dist loadfile $(ARGS)
	$(BIN)/pytest tests/harness/engines $(ARGS)

lock: setup
	$(BIN)/uv pip compile -q --universal --python-version 3.11 --no-header --no-annotate \
		pyproject.toml --group dev -o requirements.lock
