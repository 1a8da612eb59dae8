PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
# The install compiles no bytecode, so each process would otherwise compile torch again.
unexport PYTHONDONTWRITEBYTECODE
# torch's CUDA build brings its own Triton. Beside a CPU build, test with the one that it would bring.
TRITON_FOR_A_CPU_BUILD = $(if $(shell find .venv/lib -maxdepth 3 -name triton),,"triton==3.7.1; sys_platform == 'linux'")
# Two test processes take a thread each. Where a test asks for more, idle ones must not spin.
PYTEST := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 2 --dist worksteal
GPU_PYTHON ?= 3.12
GPU_WHEELS ?= torchtune torchao torchdata omegaconf datasets dill multiprocess xxhash transformers \
	tokenizers huggingface_hub httpx2 httpcore2 truststore kernels tomlkit peft accelerate

.PHONY: demo ppo grpo test test-slow test-oldest test-agents every-model benchmark benchmark-training gpu-wheels

demo: .venv/.base
	$(BIN)/rollout run generate --config smollm2/generate $(ARGS)

ppo grpo: .venv/.base
	$(BIN)/rollout run $@ --config smollm2/$@ $(ARGS)

test: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python -m tests.warm_up & $(BIN)/mypy && $(PYTEST) && wait $$!

# More seeds of the property tests, and the cases that take longest. make test has quicker ones.
test-slow: .venv/.dev
	$(PYTEST) -m slow

# The oldest version of each library that pyproject.toml allows. It downloads torch's CUDA build.
test-oldest: .venv-oldest/.dev
	$(subst $(BIN),.venv-oldest/bin,$(PYTEST)) -m 'not every_model' tests/engine tests/cache tests/gpu \
		tests/kernels tests/scoring tests/server tests/distributed/test_fsdp.py \
		tests/distributed/test_training.py

# Other projects' agents. verifiers wants an older OpenAI client than openai-agents does.
test-agents: .venv/.dev .venv-agents/bin/mini .venv-verifiers/bin/uv
	$(BIN)/pytest -q -m agents tests/clients

every-model: .venv/.dev
	$(BIN)/python -m tests.models.every_type $(ARGS)
	$(if $(ARGS),,$(BIN)/pytest -q -m every_model)

benchmark: .venv/.bench .venv-openvino/bin/optimum-cli
	$(BIN)/python -m benchmarks $(DATA) $(ARGS)

benchmark-training: .venv/.bench
	$(BIN)/python -m benchmarks.training $(DATA) $(ARGS)

# For python -m benchmarks.gpu --wheels wheels, on a machine that has torch and no network.
gpu-wheels:
	rm -rf wheels
	$(PYTHON) -m pip download --quiet --dest wheels --constraint constraints.txt --no-deps \
		--only-binary :all: --python-version $(GPU_PYTHON) --platform manylinux2014_x86_64 \
		--platform manylinux_2_28_x86_64 $(GPU_WHEELS)

.venv-oldest/.dev: pyproject.toml
	$(PYTHON) -m venv --clear .venv-oldest
	.venv-oldest/bin/pip install --quiet uv
	.venv-oldest/bin/uv pip install --quiet --python .venv-oldest --resolution lowest-direct \
		--editable '.[agents,grammar,qlora]' 'anthropic>=2' 'httpx>=0.28' 'jsonschema>=4' \
		'pytest>=9' 'pytest-xdist>=3.6' 'trl>=1.20'
	@touch $@

.venv-agents/bin/mini:
	$(PYTHON) -m venv .venv-agents
	.venv-agents/bin/pip install --quiet openai-agents==0.30.0 mini-swe-agent==2.4.6

.venv-verifiers/bin/uv:
	$(PYTHON) -m venv .venv-verifiers
	.venv-verifiers/bin/pip install --quiet $(shell grep '^torch==' constraints.txt)
	.venv-verifiers/bin/pip install --quiet --editable . verifiers==0.4.0 uv

# OpenVINO's exporter wants its own version of transformers.
.venv-openvino/bin/optimum-cli:
	$(PYTHON) -m venv .venv-openvino
	.venv-openvino/bin/pip install --quiet $(shell grep -E '^(torch|openvino-genai)==' constraints.txt) optimum-intel==2.4.0
	.venv-openvino/bin/pip uninstall --quiet --yes torchvision  # unused, and it may not suit this torch

.venv/.torch: pyproject.toml constraints.txt
	@echo "Installing into .venv. The first time, this takes a few minutes."
	$(PYTHON) -m venv .venv
	$(PIP) $(shell grep '^torch==' constraints.txt)
	@touch $@

.venv/.base: .venv/.torch
	$(PIP) --editable .
	@touch $@

.venv/.dev .venv/.bench: .venv/.%: .venv/.torch
	$(PIP) --editable '.[$*]' $(TRITON_FOR_A_CPU_BUILD)
	$(if $(filter dev,$*),$(PIP) --no-deps openenv)
	@touch .venv/.base $@
