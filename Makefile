ifeq ($(OS),Windows_NT)
PYTHON ?= python
VENV_PYTHON := .venv/Scripts/python
else
PYTHON ?= python3
VENV_PYTHON := .venv/bin/python
endif
RUN := $(VENV_PYTHON) -m
JOBS ?= 2

# Compiling all of torch to bytecode takes minutes, so pip leaves it to Python to cache what it imports.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(RUN) pip install --quiet --no-compile --no-deps
# Idle workers take over queued tests, since the ones that compile kernels are a hundred times longer than the rest.
PARALLEL := $(RUN) pytest -q -n $(JOBS) --dist worksteal
# Targets, or other words of a test's name, to leave out, as in `make test-simulator WITHOUT="gfx90a gfx950"`.
WITHOUT ?=
CHOSEN := (test$(foreach word,$(WITHOUT), and not $(word)))
# The bars on compiled code, and the HIP launcher.
BARS := (test_main_loops.py or test_compiled_costs.py or test_launches.py)
# The tests that no other target runs.
ORDINARY := not interpreter and not compiler and not simulator and not fbgemm and not torchrec and not without_fbgemm and not megatron and not vllm and not trl and not deepspeed and not verl and not install and not stress

NEWEST_TRITON := 3.9.0
# The one that ships with ROCm's torch, and on Windows.
ROCM_TRITON := 3.8.0
FBGEMM := 1.8.0
TORCHREC := 1.8.0
MEGATRON ?= 0.21.0
VLLM := 0.33.0
TRL ?= 1.21.0
DEEPSPEED := 0.20.4
VERL := 0.9.1
# verl can't import a newer one.
VERL_MEGATRON := 0.19.2
TORCH := 2.13.0
OLDEST_TORCH := 2.11.0
TRITON := 3.6.0

# megatron-core needs Python 3.12. Where the environment's is older, its tests get a second environment.
ifeq ($(shell $(or $(wildcard $(VENV_PYTHON)),$(PYTHON)) -c "import sys; print(sys.version_info >= (3, 12))"),True)
MEGATRON_READY := .venv/test.ready
MEGATRON_RUN := $(RUN)
else
MEGATRON_READY := .venv/python3.12/ready
MEGATRON_RUN := .venv/python3.12/bin/python -m
endif

.PHONY: demo docs test lint test-interpreter test-compiler test-stress test-simulator test-slow test-newest-triton test-rocm-triton test-oldest-torch test-fbgemm test-torchrec test-without-fbgemm test-megatron test-vllm test-trl test-deepspeed test-verl test-install

demo: .venv/plot.ready
	$(RUN) halfwide demo

# The manual's figures and plots, from the reports in docs/results.
docs: .venv/test.ready
	$(RUN) scripts.performance_page

# The workers already fill the cores, and torch's own threads would wait for each other.
test: export OMP_NUM_THREADS ?= 1
test-%: export OMP_NUM_THREADS ?= 1

test: lint test-interpreter
	$(PARALLEL) -m "$(ORDINARY)"

lint: .venv/test.ready
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy

# Triton reads this variable when a kernel is defined, so these tests need a process of their own.
test-interpreter: export TRITON_INTERPRET = 1
test-interpreter: .venv/test.ready
	$(PARALLEL) -m interpreter

# Every kernel compiled for each target, and launched on a stand-in driver.
test-compiler: .venv/test.ready
	$(PARALLEL) -m compiler -k "$(CHOSEN)"

# What takes long: thousands of steps, running out of memory at every temporary, several processes, and whole trainers.
test-stress: .venv/test.ready
	$(PARALLEL) -m stress

# Each AMD target's own assembly, run on the CPU.
test-simulator: .venv/test.ready
	$(PARALLEL) -m simulator -k "$(CHOSEN)"

# Those three in one run, which keeps the workers busy to the end.
test-slow: .venv/test.ready
	$(PARALLEL) -m "compiler or stress or simulator" -k "$(CHOSEN)"

# The tests that depend on the compiler, again with another Triton first on the path. Its bars hold for every target.
test-newest-triton: .venv/triton-$(NEWEST_TRITON)/triton
	PYTHONPATH=$(<D) $(PARALLEL) -m "simulator or compiler" -k "$(BARS) or $(CHOSEN)"

# Those for AMD's targets, and the bars, on the Triton that most AMD users have.
test-rocm-triton: .venv/triton-$(ROCM_TRITON)/triton
	PYTHONPATH=$(<D) $(PARALLEL) -m "simulator or compiler" -k "(simulator or gfx or $(BARS)) and $(CHOSEN)"

.venv/triton-%/triton: | .venv/test.ready
	$(INSTALL) --target $(@D) triton==$*

# Each torch's compiler traces other Python. PyPI's build brings gigabytes of CUDA, so `.ci/run` leaves this out.
test-oldest-torch: .venv/torch-$(OLDEST_TORCH)/torch
	PYTHONPATH=$(CURDIR)/$(<D) $(PARALLEL) -m "$(ORDINARY)"

.venv/torch-%/torch: | .venv/test.ready
	$(RUN) pip install --quiet --no-compile --target $(@D) torch==$*

# The FBGEMM adapter beside the real thing. Its wheel is built for one torch, so it stays out of the environment.
test-fbgemm: .venv/fbgemm-$(FBGEMM)/fbgemm_gpu
	PYTHONPATH=$(<D) $(RUN) pytest -q -m fbgemm tests/integrations/fbgemm tests/integrations/without_fbgemm tests/bench/test_jagged.py
	TRITON_INTERPRET=1 PYTHONPATH=$(<D) $(RUN) pytest -q -m fbgemm tests/jagged

.venv/fbgemm-%/fbgemm_gpu: | .venv/test.ready
	$(INSTALL) --target $(@D) fbgemm-gpu-cpu==$*

# The sharders under the real TorchRec, beside its own on FBGEMM.
test-torchrec: .venv/torchrec-$(TORCHREC)/torchrec .venv/fbgemm-$(FBGEMM)/fbgemm_gpu
	PYTHONPATH=$(<D):.venv/fbgemm-$(FBGEMM) $(RUN) pytest -q -m torchrec tests

# TorchRec with no FBGEMM on the path. Only the two ranks that give the expected losses add it to theirs.
test-without-fbgemm: .venv/torchrec-$(TORCHREC)/torchrec .venv/fbgemm-$(FBGEMM)/fbgemm_gpu
	REAL_FBGEMM=.venv/fbgemm-$(FBGEMM) PYTHONPATH=$(<D) $(RUN) pytest -q -m without_fbgemm tests/integrations/without_fbgemm tests/test_movielens.py

.venv/torchrec-%/torchrec: tests/integrations/torchrec/requirements.txt | .venv/test.ready
	$(INSTALL) --upgrade --target $(@D) torchrec==$* -r $<

# The output layer and the expert layers under the real megatron-core.
test-megatron: .venv/megatron-$(MEGATRON)/megatron $(MEGATRON_READY)
	PYTHONPATH=$(<D) $(MEGATRON_RUN) pytest -q -m megatron -k "$(CHOSEN)" tests/integrations/megatron

.venv/megatron-%/megatron: | $(MEGATRON_READY)
	$(MEGATRON_RUN) pip install --quiet --no-compile --no-deps --target $(@D) megatron-core==$*

# conda-forge has both the Python and a CPU build of torch, in 340 MB. PyPI's torch would bring gigabytes of CUDA.
.venv/python3.12/ready: pyproject.toml
	@command -v micromamba >/dev/null || { echo "This needs micromamba, or a .venv made with Python 3.12 or newer"; exit 1; }
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix "$(CURDIR)/$(@D)" --channel conda-forge python=3.12 pytorch-cpu=$(TORCH) pip
	$(MEGATRON_RUN) pip install --quiet --no-compile --editable . pytest hypothesis psutil triton==$(TRITON)
	touch $@

# The plugin under the real vLLM's Python files, on the CPU. vLLM finds it by the entry point in the environment.
test-vllm: .venv/vllm-$(VLLM)/vllm
	PYTHONPATH=$(<D) $(RUN) pytest -q -m vllm tests/integrations/vllm

.venv/vllm-%/vllm: tests/integrations/vllm/requirements.txt | .venv/test.ready
	$(RUN) tests.integrations.vllm.install $* $(@D)

# The log-probs under the real TRL. Its other dependencies are in the environment, and none of these needs torch.
test-trl: .venv/trl-$(TRL)/site-packages/trl
	HF_HUB_OFFLINE=1 PYTHONPATH=$(<D) $(RUN) pytest -q -m trl -k "$(CHOSEN)" tests/integrations/trl

# Under any other folder name, dill takes pyarrow for the user's own code, and datasets can't hash a table.
.venv/trl-%/site-packages/trl: tests/integrations/trl/requirements.txt | .venv/test.ready
	$(INSTALL) --upgrade --target $(@D) trl==$* -r $<

# The fused loss and TRL under the real DeepSpeed's stage 3, on two gloo ranks.
test-deepspeed: .venv/deepspeed-$(DEEPSPEED)/deepspeed .venv/trl-$(TRL)/site-packages/trl
	HF_HUB_OFFLINE=1 PYTHONPATH=$(<D):.venv/trl-$(TRL)/site-packages $(RUN) pytest -q -m deepspeed tests/integrations/deepspeed

# It comes as source, whose build looks for this environment's torch.
.venv/deepspeed-%/deepspeed: tests/integrations/deepspeed/requirements.txt | .venv/test.ready
	$(INSTALL) --upgrade --no-build-isolation --target $(@D) deepspeed==$* -r $<

# The real verl's FSDP and Megatron engines, on two gloo ranks with no Ray cluster.
test-verl: .venv/verl-$(VERL)/verl .venv/megatron-$(VERL_MEGATRON)/megatron $(MEGATRON_READY)
	HF_HUB_OFFLINE=1 PYTHONPATH=$(<D):.venv/megatron-$(VERL_MEGATRON) $(MEGATRON_RUN) pytest -q -m verl tests/integrations/verl

.venv/verl-%/verl: tests/integrations/verl/requirements.txt | $(MEGATRON_READY)
	$(MEGATRON_RUN) pip install --quiet --no-compile --no-deps --upgrade --target $(@D) verl==$* -r $<

# The wheel and a git URL, each in a new environment that borrows this one's torch.
test-install: .venv/test.ready
	$(RUN) pytest -q -m install tests/test_install.py

.venv/%.ready: pyproject.toml scripts/make_venv.py
	$(PYTHON) scripts/make_venv.py $*
	$(PYTHON) -c "open('$@', 'w').close()"
