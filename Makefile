# Each target installs what it needs first.
#   make run [MODEL=name-or-path] [FILE=document] [PROMPT=question]
#   make serve [MODEL=name-or-path] [FLAGS=flags of tidepool serve]
#   make build | test | test-emulated | test-gpu | test-arm | lint | format | clean
#   make install [PREFIX=/usr/local] | deb | wheel
#   make fuzz [SECONDS=600] [PARSERS=gguf template ...]
#   make sanitize [SANITIZERS=address,undefined or thread]

DEFAULT_FILE := /usr/share/common-licenses/Apache-2.0
# The passage lies 2,000 tokens back, and each token of the answer is over three times as likely as the next best.
DEFAULT_PROMPT := Complete this sentence from the license: "ownership of fifty percent (50%) or more of the ..."

MODEL := HuggingFaceTB/SmolLM2-360M-Instruct
FILE := $(DEFAULT_FILE)
ifeq ($(value FILE),$(DEFAULT_FILE))
PROMPT := $(DEFAULT_PROMPT)
# A pool shorter than the document, and the same answer every time.
DEMO := --kvflash 1024 $(if $(filter file,$(origin MODEL)),--temperature 0) </dev/null
else
PROMPT := $(if $(value FILE),Summarise this document.)
DEMO :=
endif

# These three are the user's text. They reach the recipe through the environment, so that neither make nor the shell
# interprets a quote or a dollar sign in them.
override MODEL := $(value MODEL)
override FILE := $(value FILE)
override PROMPT := $(value PROMPT)
export MODEL FILE PROMPT
MAKEOVERRIDES :=

BUILD := build
VENV := .venv
LLAMA_CPP := .llama.cpp
CMAKE_ARGS :=
PYTEST_ARGS :=
PREFIX := /usr/local
SECONDS := 600
SANITIZERS := address,undefined

PYTEST := TIDEPOOL_BUILD="$(BUILD)" TIDEPOOL_LLAMA_CPP="$(LLAMA_CPP)" $(VENV)/bin/python -m pytest
CTEST := ctest --test-dir $(BUILD) --output-on-failure --no-tests=error
CXX_FILES = $(shell find src include examples python tests bench -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu')

SHELL := bash
.PHONY: build run serve install deb wheel library test test-emulated test-gpu test-arm fuzz sanitize lint format clean build-all configure-all python-package venv llama-cpp test-packages gpu

build:
	@scripts/install-packages.sh build
	@scripts/configure.sh $(BUILD) $(CMAKE_ARGS)
	@cmake --build $(BUILD) --target tidepool >&2

run: build
	@[[ -z "$(DEMO)" ]] || printf 'asking   about %s: %s\n' "$$FILE" "$$PROMPT" >&2
	@$(BUILD)/tidepool run "$${MODEL/#\~\//$$HOME/}" $${FILE:+-f "$${FILE/#\~\//$$HOME/}"} \
	    $${PROMPT:+-p "$$PROMPT"} $(DEMO)

serve: build
	@exec $(BUILD)/tidepool serve "$${MODEL/#\~\//$$HOME/}" $(FLAGS)

install: library
	cmake --install $(BUILD) --component main --strip --prefix "$(PREFIX)"

deb: library
	@scripts/install-packages.sh deb
	cd $(BUILD) && cpack

wheel:
	@scripts/install-packages.sh build wheel
	python3 -m pip wheel --no-deps --wheel-dir $(BUILD) .

test: python-package llama-cpp
	$(CTEST) --parallel 2
	$(PYTEST) $(PYTEST_ARGS)

test-emulated: configure-all
	cmake --build $(BUILD) --target emulated_device_test emulated_model_test
	$(CTEST) --parallel 2 --label-regex emulated

test-gpu: gpu python-package llama-cpp
	GTEST_FILTER='*cuda*' $(CTEST) --label-exclude emulated
	$(PYTEST) -k cuda --require-gpu

test-arm:
	@scripts/install-packages.sh build arm
	scripts/test-arm.sh $(BUILD)/arm $(CMAKE_ARGS)

CHECKED = -DTIDEPOOL_TESTS=ON -DTIDEPOOL_CUDA=OFF -DTIDEPOOL_EMULATOR=OFF -DCMAKE_BUILD_TYPE=None \
    "-DCMAKE_CXX_FLAGS=-O1 -g1 -D_GLIBCXX_ASSERTIONS -fno-sanitize-recover=all -fsanitize=$(1)"
SERVER_TESTS := $(patsubst %,tests/python/test_%.py,anthropic dialects histories openai proxy requests reuse schemas server thinking tool_calls)
WITH_FUZZER := fuzzer-no-link,address,undefined

fuzz: venv
	@scripts/install-packages.sh fuzz
	@CXX=clang++ scripts/configure.sh $(BUILD)/fuzz $(call CHECKED,$(WITH_FUZZER))
	cmake --build $(BUILD)/fuzz --target fuzz_parsers
	$(VENV)/bin/python tests/fuzz/run.py $(BUILD)/fuzz/fuzz_parsers $(SECONDS) $(PARSERS)

sanitize: venv
	@scripts/configure.sh $(BUILD)/sanitize $(call CHECKED,$(SANITIZERS))
	cmake --build $(BUILD)/sanitize
	ctest --test-dir $(BUILD)/sanitize --output-on-failure --parallel 2 --timeout 7200
	TIDEPOOL_BUILD=$(BUILD)/sanitize $(VENV)/bin/python -m pytest $(SERVER_TESTS) -k 'not cuda'

lint: configure-all venv
	@scripts/install-packages.sh lint
	@clang-format --dry-run --Werror $(CXX_FILES)
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/ruff check
	$(VENV)/bin/mypy
	scripts/check-layers.sh
	shellcheck scripts/*.sh packaging/*.bash .ci/run
	nice $(VENV)/bin/python scripts/tidy.py $(BUILD)

format: venv
	@scripts/install-packages.sh lint
	@clang-format -i $(CXX_FILES)
	$(VENV)/bin/ruff check --select I --fix
	$(VENV)/bin/ruff format

clean:
	rm -rf $(BUILD)

library: build
	cmake --build $(BUILD) --target tidepool_api

test-packages:
	@scripts/install-packages.sh build test deb wheel

configure-all: test-packages
	@scripts/configure.sh $(BUILD) -DTIDEPOOL_TESTS=ON $(CMAKE_ARGS)

build-all: configure-all
	cmake --build $(BUILD)

# This comes after the rest, so that compiling need not wait for Python's packages.
python-package: build-all venv
	@scripts/configure.sh $(BUILD) -DTIDEPOOL_PYTHON=ON -DPython_EXECUTABLE="$(abspath $(VENV))/bin/python" $(CMAKE_ARGS)
	cmake --build $(BUILD)

venv: test-packages
	@scripts/install-python.sh $(VENV)

llama-cpp: test-packages
	@scripts/install-llama-cpp.sh $(LLAMA_CPP)

gpu:
	@nvidia-smi -L || { echo "nvidia-smi finds no GPU; 'make test' runs the tests that need none" >&2; exit 1; }
