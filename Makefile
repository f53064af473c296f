PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test test-frameworks test-xla lint bench

demo: $(READY)
	$(BIN)/python -m examples.demo $(ARGS)

test: $(READY)
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

test-frameworks: $(VENV)/.frameworks
	$(BIN)/python -m pytest tests/frameworks $(ARGS)

# torch_xla is built for one release of torch, so it has an environment of its own.
test-xla: $(VENV)-xla/.ready
	$(VENV)-xla/bin/python -m pytest tests/xla $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt -e ".[vision,files]"
	touch $@

$(VENV)/.frameworks: $(READY) requirements-frameworks.txt
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt -r requirements-frameworks.txt
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(VENV)/data recbole==1.2.1
	touch $@

$(VENV)-xla/.ready: pyproject.toml requirements-xla.txt
	$(PYTHON) -m venv $(VENV)-xla
	$(VENV)-xla/bin/python -m pip install --quiet --no-compile -r requirements-xla.txt -e ".[files]"
	touch $@
