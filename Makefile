PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test bench lint format clean

demo: .venv/.installed
	$(BIN)/proftail demo

test: .venv/.installed-dev
	$(BIN)/pytest -n 3 --dist worksteal $(ARGS)

bench: .venv/.installed
	$(BIN)/python -m benchmarks $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

clean:
	rm -rf .venv build dist src/*.egg-info

.venv/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install --quiet -e '.[dev]'
	touch $@
