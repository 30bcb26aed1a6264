# make serve [MODEL=name-or-folder] [ARGS="--port 8000"]
# make test [TESTS=test/server] [WORKERS=2]
# make test-fast [TESTS=test/scheduler]
# make test-agents [ARGS="-k codex"]

PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/.installed
export PATH := $(BIN):$(PATH)

HOPPER = $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep '^9\.0')
MODEL ?= $(if $(HOPPER),CohereLabs/North-Mini-Code-1.0,HuggingFaceTB/SmolLM2-135M-Instruct)
# Several tests take most of a GPU's memory, so beside a GPU they all run in pytest's own process.
WORKERS ?= $(if $(HOPPER),0,2)
PYTEST = "$(BIN)/pytest" --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder
CXX_FILES = $(shell find benchmark csrc test -name '*.cu' -o -name '*.cuh' -o -name '*.cpp' -o -name '*.h')

.PHONY: serve test test-fast test-agents test-wheel lint format install

serve: $(INSTALLED)
	"$(BIN)/python" -m mk_runtime.launch_server --model-path "$(MODEL)" $(ARGS)

test: lint
	$(PYTEST) $(TESTS)

test-fast: $(INSTALLED)
	$(PYTEST) -m "not slow" $(TESTS)

# The real coding agents, which must reach nothing but the server on loopback.
test-agents: $(INSTALLED) build/agents/.installed
	MK_TEST_AGENTS=build/agents unshare --map-root-user --net \
		sh -c 'ip link set lo up && exec "$$@"' - "$(BIN)/pytest" test/agents $(ARGS)

test-wheel: $(INSTALLED)
	"$(BIN)/python" test/install/wheel_check.py

lint: $(INSTALLED)
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	@"$(BIN)/clang-format" --dry-run --Werror $(CXX_FILES)
	"$(BIN)/mypy"

format: $(INSTALLED)
	"$(BIN)/ruff" format
	@"$(BIN)/clang-format" -i $(CXX_FILES)

install: $(INSTALLED)

# Editable, so only a change to the dependencies or the decode thread calls for a new install.
$(INSTALLED): pyproject.toml constraints.txt CMakeLists.txt $(wildcard csrc/service/*) | $(VENV)/bin/uv
	"$(BIN)/uv" pip install --python "$(BIN)/python" --compile-bytecode --constraints constraints.txt \
		--reinstall-package mk-runtime --editable ".[dev]"
	touch $@

$(VENV)/bin/uv:
	$(PYTHON) -m venv "$(VENV)"
	"$(BIN)/python" -m pip install --quiet uv

build/agents/.installed: test/agents/package.json
	install -D $< $(@D)/package.json
	npm install --prefix $(@D) --no-audit --no-fund
	touch $@
