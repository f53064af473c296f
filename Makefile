PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test test-slow test-frameworks test-oldest test-xla test-numpy1 test-floor lint bench bench-peers
.PHONY: test-gpu bench-gpu

demo: $(READY)
	$(BIN)/python -m examples.demo $(ARGS)

test: $(READY)
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "not slow" $(ARGS)

test-slow: $(READY)
	$(BIN)/python -m pytest -n 2 --dist loadfile -m slow $(ARGS)

test-frameworks: $(VENV)/.frameworks
	$(BIN)/python -m pytest tests/frameworks \
		tests/_diagnostics/test_copied_objects.py::test_pandas_columns_of_objects_are_named $(ARGS)

# The oldest frameworks that we support lie in a folder that hides the newest.
# The pytest plugin of the newest huggingface_hub is not in the one there.
test-oldest: $(VENV)/.frameworks $(VENV)/oldest/.ready
	PYTHONPATH=$(VENV)/oldest $(BIN)/python -m pytest -p no:huggingface_hub \
		$(addprefix tests/frameworks/test_,lightning.py accelerate.py other_loaders.py) $(ARGS)

# torch_xla is built for one release of torch, so it has an environment of its own.
test-xla: $(VENV)-xla/.ready
	$(VENV)-xla/bin/python -m pytest tests/xla $(ARGS)

# The oldest NumPy that is allowed promotes types by other rules. ARGS=tests runs everything on it.
NUMPY1_TESTS := $(addprefix tests/,_loader/test_released_streams.py _fetch/test_fused.py _edits \
	_formats/test_file_formats.py)
test-numpy1: $(VENV)/.numpy1
	PYTHONPATH=$(abspath $(VENV))/numpy1 $(BIN)/python -m pytest -n 2 --dist loadfile \
		$(or $(ARGS),$(NUMPY1_TESTS))

# The oldest Python, torch and other dependencies that pyproject.toml allows.
FLOOR_PYTHON ?= python3.10
test-floor: $(VENV)-floor/.ready
	$(VENV)-floor/bin/python -m pytest -n 2 --dist loadfile -m "not slow" $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

# The other libraries bring much with them, so they have an environment of their own.
bench-peers: $(VENV)-peers/.ready
	@$(MAKE) --no-print-directory --silent $(VENV)-peers/.ffcv || echo "Going on without FFCV."
	$(VENV)-peers/bin/python -m benchmarks.peers $(ARGS)

# With GPU_PYTHON=python3, these two use an interpreter that has the packages, and install nothing.
GPU_READY := $(if $(GPU_PYTHON),,$(READY))
ON_GPU := PYTHONPATH=$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH} \
	timeout --verbose --foreground --signal=INT --kill-after=15 460 $(or $(GPU_PYTHON),$(BIN)/python)
GPU_TESTS := $(addprefix tests/,_workers/test_devices.py _workers/test_gpu.py \
	_workers/test_byte_images.py _loader/test_state_machine_devices.py)

test-gpu: $(GPU_READY)
	$(ON_GPU) -m pytest -m gpu -rfEs $(GPU_TESTS) $(ARGS)

bench-gpu: $(GPU_READY)
	$(ON_GPU) -m benchmarks.gpu $(ARGS)

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt -e ".[vision,files]"
	touch $@

$(VENV)/.frameworks: $(READY) requirements-frameworks.txt
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt -r requirements-frameworks.txt
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(VENV)/data recbole==1.2.1
	touch $@

$(VENV)/oldest/.ready: requirements-oldest.txt | $(READY)
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-deps --target $(@D) -r requirements-oldest.txt
	touch $@

$(VENV)/.numpy1: $(READY)
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(VENV)/numpy1 \
		numpy==1.26.4 pyarrow==18.1.0 pandas==2.2.3 pytz
	touch $@

$(VENV)-floor/.ready: pyproject.toml requirements-floor.txt
	$(FLOOR_PYTHON) -m venv $(VENV)-floor
	$(VENV)-floor/bin/python -m pip install --quiet --no-compile -r requirements-floor.txt \
		-e ".[vision,files]"
	touch $@

$(VENV)-xla/.ready: pyproject.toml requirements-xla.txt
	$(PYTHON) -m venv $(VENV)-xla
	$(VENV)-xla/bin/python -m pip install --quiet --no-compile -r requirements-xla.txt -e ".[files]"
	touch $@

$(VENV)-peers/.ready: pyproject.toml requirements-peers.txt
	$(PYTHON) -m venv $(VENV)-peers
	$(VENV)-peers/bin/python -m pip install --quiet -r requirements-peers.txt -e ".[vision]"
	touch $@

# FFCV asks for a second build of OpenCV's module, so its dependencies are listed by hand.
$(VENV)-peers/.ffcv: $(VENV)-peers/.ready
	for library in opencv4:libopencv-dev libturbojpeg:libturbojpeg0-dev; do \
		pkg-config --exists $${library%:*} 2>/dev/null || missing="$$missing $${library#*:}"; \
	done; \
	command -v pkg-config >/dev/null || missing="$$missing pkg-config"; \
	test -z "$$missing" || { echo "FFCV needs these, by Debian's names:$$missing"; exit 1; }
	$(VENV)-peers/bin/python -m pip install --quiet --no-deps ffcv==1.0.2 \
		assertpy fastargs pytorch_pfn_extras terminaltables
	touch $@
