PYTHON ?= python$(shell cat .python-version)
ZOO_PYTHON ?= python3.11
BIN := .venv/bin
DATA ?= ../shared/data
# Packages are installed without bytecode, so Python must cache that of the modules that it imports.
export PYTHONDONTWRITEBYTECODE :=
# Two pytest workers share the cores, so idle OpenMP and OpenBLAS threads must not busy-wait.
PYTEST := OMP_WAIT_POLICY=PASSIVE OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-fast test-all lint benchmark speed

# Segment a simulated chest, or a given scan: make demo [SCAN=path]
demo: .venv/requirements.installed
	$(BIN)/python -m monai.bundle run --config_file configs/inference.json --output_dir output $(if $(SCAN),--dataset_dir "$$SCAN")

# mypy uses one core, so it runs beside the tests.
test:
	$(MAKE) -j 2 lint test-fast

test-fast: .venv/requirements-dev.installed
	$(PYTEST) -m "not slow"

test-all: lint
	$(PYTEST)

# Build the model zoo archive of the last commit in dist/.
.PHONY: release
release: .venv/requirements.installed
	$(BIN)/python -m release

lint: .venv/requirements-dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

benchmark: .venv/requirements-dev.installed
	$(BIN)/python -m benchmarks.real_scans "$(DATA)" output/benchmark

# Measure the time and memory of every interface: make speed [DATA=directory] [PARTS="scan folder"] [REPEATS=5]
speed: .venv/requirements-dev.installed $(if $(filter server,$(or $(PARTS),server)),monai_label/.venv/installed)
	$(BIN)/python -m benchmarks.speed "$(DATA)" output/speed $(if $(PARTS),--parts $(PARTS)) $(if $(REPEATS),--repeats $(REPEATS))

# Check inference and each kind of training on a GPU: make gpu-check [SCAN=path]
.PHONY: gpu-check
gpu-check: .venv/requirements.installed
	$(BIN)/python -m benchmarks.gpu output/gpu-check $(if $(SCAN),--scan "$$SCAN")

# Start a local MONAI Label server: make monai-label STUDIES=directory [PORT=8000] [SERVER=runs/monai-label]
.PHONY: monai-label
monai-label: monai_label/.venv/installed
	monai_label/.venv/bin/python monai_label/serve.py "$$STUDIES" $(if $(PORT),--port "$$PORT") $(if $(SERVER),--server-directory "$$SERVER")

monai_label/.venv/installed: monai_label/requirements.txt requirements/core.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --disable-pip-version-check --no-warn-conflicts -r $<
	$(@D)/bin/python -m pip install --disable-pip-version-check --no-deps monailabel==0.8.5 pydicom-seg==0.4.1
	touch $@

# The model zoo's Python and pins, with MONAI Deploy. The slow tests run the release zip there.
release/.venv/installed: configs/metadata.json release/requirements-deploy.txt
	$(ZOO_PYTHON) -m venv $(@D)
	$(@D)/bin/python -m release.pins > $(@D)/pins.txt
	$(@D)/bin/python -m pip install --disable-pip-version-check --no-compile -r $(@D)/pins.txt -r release/requirements-deploy.txt
	touch $@

$(BIN)/uv:
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --disable-pip-version-check uv

# uv downloads, builds and unpacks in parallel, and links later environments to its cache. Importing every module of
# the bundle compiles only the libraries that it uses, for later commands that cannot write bytecode.
.venv/%.installed: %.txt requirements.txt $(wildcard requirements/*.txt) | $(BIN)/uv
	$(BIN)/uv pip install --system-certs --python $(BIN)/python -r $<
	$(BIN)/python -W ignore -c 'import pkgutil; [__import__(m.name) for m in pkgutil.walk_packages(["scripts"], "scripts.")]'
	touch $@

# Rebuild the report's vendored three.js. Requires npm.
.PHONY: three
three:
	scripts/export/report/vendor/rebuild.sh
