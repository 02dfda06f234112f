PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
ARGS ?=
TEST_EXTRAS ?= ,grid,atari,mpe,cluster,video,onnx,fmu,report,logs
BENCHMARKS := compare learn footprint replay actors team_compile cluster gpu faults disk_faults \
	overheads masks third_party wine games scale tuning everyday blackjack \
	privileged_critic ablations regression judging diagnosis entities remote logs

.PHONY: hopper install test quick lint parts installs $(BENCHMARKS)

hopper: install  ## Teach Hopper to hop
	$(BIN)/covey train ppo Hopper-v5 --target-return 2500 $(ARGS)

install: $(VENV)/installed

test: $(VENV)/installed-dev
	$(BIN)/python -m compileall -q src  # for hundreds of processes, which may be told to cache nothing
	$(BIN)/pytest -n auto --dist loadfile $(ARGS)

quick: $(VENV)/installed-dev  ## The tests that start no process and train to no score
	$(BIN)/pytest -n auto --dist loadfile -m "not slow" $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

parts: $(VENV)/installed  ## The page that lists covey.parts
	$(BIN)/python docs/parts.py

installs: $(VENV)/installed-dev  ## The wheel in a clean environment for each extra
	$(BIN)/python benchmarks/installs.py $(ARGS)

$(BENCHMARKS): $(VENV)/installed-benchmarks
	$(BIN)/python benchmarks/$@.py $(ARGS)

$(VENV)/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Covey needs Python 3.11 or newer: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[mujoco]"
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --editable ".[dev$(TEST_EXTRAS)]"
ifneq ($(TEST_EXTRAS),)  # the manual's reactor, without the PyTorch that it asks for
	$(BIN)/python -m pip install --quiet casadi diffrax do-mpc
	$(BIN)/python -m pip install --quiet --no-deps pcgym
endif
	touch $@

$(VENV)/installed-benchmarks: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --editable ".[all]" tensorboard uv \
		"pettingzoo[classic,butterfly,sisl]" lbforaging minigrid elkai JSSEnv pgx brax jaxmarl
	touch $@
