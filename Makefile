PYTHON ?= python3
BIN := .venv/bin
OLD_TRITON := .venv/triton-3.6

.PHONY: demo lint test test-all gpu-check

demo: .venv/.base
	$(BIN)/python train.py --out_dir=out-demo --overwrite

# mypy follows `from nanocope.x import y` only if it finds this folder under that name.
lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p .types && ln -sfn .. .types/nanocope
	cd .types && ../$(BIN)/mypy --config-file=../pyproject.toml

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

# The tests that download GPT-2 or need a large extra, then the kernels compiled by torch 2.11's Triton.
test-all: test .venv/.test-all $(OLD_TRITON)
	$(BIN)/pytest -m heavy
	PYTHONPATH=$(CURDIR)/$(OLD_TRITON) $(BIN)/pytest tests/test_compile.py

# Installs nothing: it takes .venv if there is one, or else PYTHON.
gpu-check:
	$(if $(and $(filter file,$(origin PYTHON)),$(wildcard .venv/.base)),$(BIN)/python,$(PYTHON)) gpu_check.py

.venv/.base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e .
	touch $@

.venv/.test .venv/.test-all: .venv/.%: .venv/.base
	$(BIN)/pip install -e ".[$*]"
	touch $@

$(OLD_TRITON): | .venv/.base
	$(BIN)/pip install --no-deps --target $@ triton==3.6.0
