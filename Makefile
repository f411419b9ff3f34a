PYTHON ?= python3
VENV ?= .venv
DEVICE ?= cpu
GPU ?= cuda
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile

# Without cached bytecode, each process that a test starts would compile torch and transformers again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-lens test-gpu lint docs verify bench bench-gpu

install: $(VENV)/.installed

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) -c constraints.txt -e ".[torch]"
	touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(PIP) -c constraints.txt -e ".[dev]"
	touch $@

demo: install
	$(BIN)/claimcard demo

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist worksteal

# TransformerLens needs the oldest transformers that is supported, so this also tests against that release.
.venv-lens/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-lens
	grep -E '^(torch|numpy|scipy|pytest|hypothesis)==' constraints.txt > .venv-lens/constraints.txt
	.venv-lens/bin/python -m pip install --quiet --no-compile -c .venv-lens/constraints.txt -e ".[lens]" \
		transformer-lens==4.5.0 pytest pytest-xdist hypothesis
	touch $@

test-lens: .venv-lens/.installed
	OMP_NUM_THREADS=1 .venv-lens/bin/pytest -q --numprocesses 2 --dist worksteal \
		tests/network tests/research/readout tests/cli/test_commands.py --deselect tests/research/readout/test_notebook.py \
		--deselect tests/network/test_rounding.py --deselect tests/network/test_own_answers_and_spans.py \
		-k "not test_any_edits_give and not test_many_edits_in_many"

# Compares every capability on the GPU with the CPU, and fails if there is no GPU.
test-gpu: $(VENV)/.dev
	CLAIMCARD_GPU=$(GPU) $(BIN)/pytest -q tests/network/test_gpu.py tests/network/test_traps.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/mkdocs build

# Downloads models. DATA names the folder of reference data; without it, the checks that need it are skipped.
verify: $(VENV)/.dev .venv-lens/.installed
	.venv-lens/bin/pytest -q -m verify tests/research/readout
	CLAIMCARD_DATA="$(DATA)" $(BIN)/pytest -q -m verify --durations=20

# The peers need an older transformers, so they get an environment of their own.
.venv-peers/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --no-compile $$(grep ^torch== constraints.txt) -e ".[torch]" \
		transformer-lens==4.5.0 nnsight==0.8.1 pyvene==0.1.8 \
		ckatorch==1.0.3 repsim==0.1.5 cvxopt==1.3.3 scikit-dimension==0.5.0
	touch $@

# A model of Llama 3 8B's shape, with random weights. It needs about 60 GB of GPU memory, and downloads nothing.
bench-gpu: $(VENV)/.dev
	$(BIN)/python benchmarks/large_model.py --device $(GPU)

# BEFORE names an earlier checkout, to compare the speed of replies with.
# The first seven run on DEVICE, as in `make bench DEVICE=cuda`. The others measure the CPU and its memory.
bench: $(VENV)/.dev .venv-peers/.installed
	.venv-peers/bin/python benchmarks/edits.py --device $(DEVICE)
	TQDM_DISABLE=1 .venv-peers/bin/python benchmarks/heads.py --device $(DEVICE)
	.venv-peers/bin/python benchmarks/circuits.py --device $(DEVICE)
	$(BIN)/python benchmarks/monitor.py --device $(DEVICE)
	$(BIN)/python benchmarks/whole_audit.py --device $(DEVICE)
	$(BIN)/python benchmarks/ragged.py --device $(DEVICE)
	$(BIN)/python benchmarks/replies.py --device $(DEVICE) $(if $(BEFORE),--before "$(BEFORE)")
	$(if $(DATA),.venv-peers/bin/python benchmarks/alignment_search.py "$(DATA)/causalgym_templates.json")
	.venv-peers/bin/python benchmarks/geometry.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/pairs.py
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/tables.py
	$(BIN)/python benchmarks/startup.py
	$(BIN)/python benchmarks/endpoint.py
