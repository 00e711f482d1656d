PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal
# The oldest and the newest Triton that must compile the kernels. Triton is built for Linux alone.
TRITONS := $(if $(filter Linux,$(shell uname)),.venv/triton-3.6.0 .venv/triton-3.9.0)

.PHONY: demo lint test test-all gpu-check

demo: .venv/.base
	$(BIN)/python train.py --out_dir=out-demo --overwrite

# mypy knows a package by its folder's name, so it sees a clone that has another name through a link.
lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
ifeq ($(notdir $(CURDIR)),nanocope)
	$(BIN)/mypy
else
	mkdir -p .mypy_cache && ln -sfn .. .mypy_cache/nanocope
	MYPYPATH=.mypy_cache $(BIN)/mypy
endif

test: lint
	$(PYTEST)

# Also the sweeps, the tests that download or need a large extra, and the kernels under each of those Tritons.
test-all: test .venv/.test-all $(TRITONS)
	$(PYTEST) -m heavy
	for triton in $(TRITONS); do PYTHONPATH="$$PWD/$$triton" $(PYTEST) tests/test_compile.py -m heavy || exit; done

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

.venv/triton-%: | .venv/.base
	$(BIN)/pip install --no-deps --target $@ triton==$*
