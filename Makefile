PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= recipes,test
BIN := $(VENV)/bin
OPTAX_TESTS := optax._src.alias_test optax.contrib._common_test \
	optax._src.sharding_test optax.contrib._sharding_test
comma := ,
INSTALLED := $(VENV)/.installed-$(subst $(comma),-,$(EXTRAS))

.PHONY: train test test-accelerator test-exhaustive conformance bench bench-memory

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --no-compile -e '.[$(EXTRAS)]'
	touch $@

train: $(INSTALLED)
	$(BIN)/python recipes/finetune_gpt2.py $(ARGS)

test: $(INSTALLED)
	$(BIN)/python -m pytest -q -n 2 --dist worksteal $(ARGS)

test-accelerator: $(INSTALLED)
	$(BIN)/python -m pytest -q --accelerator $(ARGS)

test-exhaustive: $(INSTALLED)
	$(BIN)/python -m pytest -q -n 2 --exhaustive $(ARGS)

conformance: $(INSTALLED)
	$(BIN)/python -m pytest -q -n 2 -p tests.conformance --pyargs $(OPTAX_TESTS) $(ARGS)

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(ARGS)

bench-memory: $(INSTALLED)
	$(BIN)/python -m benchmarks.memory $(ARGS)
