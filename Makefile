PYTHON ?= python3
PYTHON_VERSION := $(shell cat .python-version)
VENV ?= .venv
PEERS ?= .venv-peers
# DVC runs each stage with whatever is on PATH.
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: install repro test test-cluster lint docs ui ablation bench check-peers gpu-check sanitize

install: $(VENV)/.installed

# pip is not asked for the newest of anything: constraints.txt holds the versions that are tested together.
$(VENV)/.installed: .python-version pyproject.toml constraints.txt CMakeLists.txt $(wildcard rotdet/csrc/*)
	scripts/create-venv.sh $(PYTHON) $(PYTHON_VERSION) $(VENV)
	$(VENV)/bin/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

repro: install
	test -e .git || $(VENV)/bin/dvc config --local core.no_scm true
	$(VENV)/bin/dvc repro

# Three processes, even on two cores: the pipeline's tests spend much of their time waiting for Ray.
test: install
	$(VENV)/bin/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

# As root on Linux, with SeaweedFS's `weed` on PATH. The whole cluster lives in network namespaces of its own.
test-cluster: install
	unshare --net --mount $(VENV)/bin/pytest -m cluster tests/pipeline/cluster

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

docs: install
	$(VENV)/bin/python scripts/generate_api_reference.py > docs/api.md

ui: install
	$(VENV)/bin/rotdet ui

ablation: install
	$(VENV)/bin/rotdet sweep ablation

# The peers have an environment of their own: see docs/performance.md. DOTA is a directory of real files.
build/package: pyproject.toml CMakeLists.txt $(shell find rotdet -type f -not -name '*.pyc')
	rm -rf $@
	$(PYTHON) -m pip install --quiet --ignore-requires-python --no-deps --no-build-isolation --config-settings build-dir=build/cmake --target $@ .

# BENCH=models runs that benchmark alone.
BENCH ?= ops models scaling complexity large-scene $(if $(DOTA),commands pipeline)
bench: $(addprefix bench-,$(BENCH))
.NOTPARALLEL:

bench-ops bench-models: bench-%: install
	$(VENV)/bin/python benchmarks/$*.py --peers $(PEERS)

bench-scaling bench-complexity bench-large-scene: bench-%: install
	$(VENV)/bin/python benchmarks/$(subst -,_,$*).py

bench-commands: install
	$(VENV)/bin/python benchmarks/commands.py --peers $(PEERS) --dota $(DOTA)

bench-pipeline: install
	$(VENV)/bin/python benchmarks/pipeline.py $(DOTA)/dota-scenes

check-peers: install
	$(VENV)/bin/python benchmarks/imported_weights.py --peers $(PEERS)

# Uses the Python at hand and installs nothing into it. Without a GPU it rehearses on the CPU.
gpu-check: export PYTHONPATH := $(abspath build/package):$(abspath benchmarks)
gpu-check: export PYTHONSAFEPATH := 1
gpu-check: build/package
	$(PYTHON) -c 'from rotdet.ops.doctor import check_installation; raise SystemExit(not check_installation())'
	$(PYTHON) -m pytest tests/gpu
	$(PYTHON) benchmarks/gpu.py

sanitize: install
	tests/sanitize.sh
