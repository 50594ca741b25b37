PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
TORCH := torch==2.13.0
DEVICE := $(shell nvidia-smi -L >/dev/null 2>&1 && echo gpu || echo cpu)

.PHONY: install demo test lint

install: $(INSTALLED)

# Without a GPU, prefer PyTorch's CPU build: the default one brings gigabytes of CUDA.
# pip is upgraded first, because Debian 12's rejects a package on that build's index.
$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --upgrade pip
ifeq ($(DEVICE),cpu)
	$(BIN)/pip install -q --retries 0 --timeout 10 $(TORCH) \
		--index-url https://download.pytorch.org/whl/cpu || $(BIN)/pip install -q $(TORCH)
endif
	$(BIN)/pip install -q -e ".[$(DEVICE),dev]"
	touch $@

demo: install
	$(BIN)/python samples/demo.py

# The kernels are compiled first, or every test process would compile them at once.
test: install
	$(BIN)/oddflow compile samples/suspect.pcap.gz
	$(BIN)/pytest --numprocesses 3 --dist loadfile

# mypy and import-linter cannot follow setuptools' package-dir, so they read an installed copy.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typecheck build/lib
	$(BIN)/pip install -q --no-deps --no-compile --target build/typecheck .
	cd build/typecheck && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p oddflow
	cd build/typecheck && ../../$(BIN)/lint-imports --config ../../pyproject.toml --no-cache
