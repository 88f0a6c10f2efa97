"""A vLLM engine in a process of its own, since the plugin's switches hold for a whole process."""

import contextlib
import gc
import multiprocessing
import os
import time
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from halfwide.integrations.dependencies import VLLM

MAX_REQUESTS = 256
_START_SECONDS = 900
_STOP_SECONDS = 20
_ENVIRONMENT = {
    **dict.fromkeys(["VLLM_NO_USAGE_STATS", "HF_HUB_OFFLINE", "VLLM_USE_V2_MODEL_RUNNER"], "1"),
    **dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo"),
    **dict.fromkeys(["HALFWIDE_VLLM_SAMPLER", "VLLM_BATCH_INVARIANT"], "0"),
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_PLUGINS": "",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "OMP_NUM_THREADS": "2",
}
_ARGUMENTS = {
    "skip_tokenizer_init": True,
    "attention_backend": "TRITON_ATTN",  # which both vendors have
    "enable_prefix_caching": False,
    "max_model_len": 256,
    "max_num_seqs": MAX_REQUESTS,
    "gpu_memory_utilization": 0.1,  # engines share the card
    "kv_cache_memory_bytes": 3 * 2**30,
    "worker_extension_cls": "halfwide.bench.engine.probe.Probe",
}


class Setup(NamedTuple):
    """How an engine differs from stock vLLM."""

    environment: Mapping[str, str] = {}
    arguments: Mapping[str, Any] = {}  # of `vllm.LLM`


class Request(NamedTuple):
    prompt: list[int]
    params: Mapping[str, Any]  # of `vllm.SamplingParams`


class Generated(NamedTuple):
    tokens: list[list[int]]
    seconds: float


class EngineError(RuntimeError):
    """The message ends with the engine's log."""


def _generate(llm: Any, requests: Sequence[Request]) -> Generated:
    """The scheduler waits until all are queued, so that every engine forms the same batches."""
    make_params = VLLM.find("sampling_params", "SamplingParams")
    llm.sleep(level=0)
    params = [make_params(ignore_eos=True, detokenize=False, **request.params) for request in requests]
    llm.enqueue([{"prompt_token_ids": request.prompt} for request in requests], params, use_tqdm=False)
    start = time.perf_counter()
    llm.wake_up(tags=["scheduling"])
    outputs = llm.wait_for_completion(use_tqdm=False)
    seconds = time.perf_counter() - start
    return Generated([list(output.outputs[0].token_ids) for output in outputs], seconds)


def _serve(model: Path, setup: Setup, log: Path, pipe: Connection) -> None:
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.update(_ENVIRONMENT | {"VLLM_CACHE_ROOT": str(log.with_suffix(".cache"))} | dict(setup.environment))
    llm = VLLM.find("entrypoints.llm", "LLM")(str(model), **_ARGUMENTS | dict(setup.arguments))
    gc.disable()  # a full collection would fall into some rounds and not into others
    try:
        pipe.send(None)
        while (task := pipe.recv()) is not None:
            pipe.send(llm.collective_rpc(task)[0] if isinstance(task, str) else _generate(llm, task))
    finally:
        llm.llm_engine.engine_core.shutdown()  # or this process would wait for that one, and never end


class Engine:
    """It starts at once, and in the background. Its log and its caches go beside `log`."""

    def __init__(self, model: Path, setup: Setup, log: Path) -> None:
        context = multiprocessing.get_context("spawn")
        self.log = log
        self._pipe, end = context.Pipe()
        self._process = context.Process(target=_serve, args=(model, setup, log, end))
        self._process.start()
        end.close()

    def _answer(self) -> Any:
        with contextlib.suppress(EOFError):
            if self._pipe.poll(_START_SECONDS):
                return self._pipe.recv()
        last_lines = self.log.read_text(encoding="utf-8", errors="replace").splitlines()[-40:]
        raise EngineError("\n".join(["the engine stopped, or did not answer:", *last_lines]))

    def wait_until_ready(self) -> None:
        self._answer()

    def generate(self, requests: Sequence[Request]) -> Generated:
        self._pipe.send(list(requests))
        generated: Generated = self._answer()
        return generated

    def call_probe(self, method: str) -> Any:
        self._pipe.send(method)
        return self._answer()

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._pipe.send(None)
        self._process.join(_STOP_SECONDS)
        self._process.kill()
