"""vLLM's real `GPUModelRunner.sample` and `Sampler` under the plugin's switch, beside float64 and its own results."""

import contextlib
import inspect
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import halfwide as hw
from halfwide.integrations.vllm import dependency, sampler
from tests.integrations.vllm.support import VOCABULARY, configured, make_head, make_processor, states

SLOTS = 8


class Worker:
    """A runner with only what `sample` reads. Its batches list the slots in reverse, so a row is not its slot."""

    def __init__(self, sharded=False, finish=lambda logits: logits, cap_and_scale=(None, 1.0), **options):
        from vllm.config import get_current_vllm_config
        from vllm.v1.worker.gpu.model_runner import GPUModelRunner
        from vllm.v1.worker.gpu.sample.sampler import Sampler
        from vllm.v1.worker.gpu.states import RequestState

        self.head, weight, bias = make_head(bias=True, disable_tp=not sharded)
        cap, scale = cap_and_scale
        processor = make_processor(torch.bfloat16, soft_cap=cap, scale=scale)
        self.hidden = states(SLOTS) / 4
        logits = 0.5 * self.hidden.double() @ weight.T + bias
        self.exact = scale * (logits if cap is None else cap * (logits / cap).tanh())
        self.runner = runner = object.__new__(GPUModelRunner)
        runner.model = SimpleNamespace(compute_logits=lambda x: finish(processor(self.head, x / 2, self.head.bias)))
        runner.batch_sharder = runner.rejection_sampler = None
        requests = RequestState(SLOTS, 16, 16, 0, VOCABULARY, torch.device("cpu"))
        with configured():
            runner.sampler = Sampler(get_current_vllm_config(), SLOTS, VOCABULARY, requests.device, requests, **options)

    def step(self, asked, ids=None, stock=False, position=5, prompt_lengths=None):
        """`asked` holds each request's keywords, by the number of its hidden state."""
        from vllm import SamplingParams
        from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers

        count, runner = len(asked), self.runner
        batch = InputBatch.make_dummy(count, count, InputBuffers(SLOTS, SLOTS, torch.device("cpu")))
        batch.req_ids = ids or batch.req_ids
        batch.idx_mapping_np = np.arange(count, dtype=np.int32)[::-1].copy()
        batch.idx_mapping = batch.expanded_idx_mapping = torch.from_numpy(batch.idx_mapping_np)
        batch.positions.fill_(position)
        for row, (slot, keywords) in enumerate(zip(batch.idx_mapping_np, asked.values(), strict=True)):
            runner.sampler.add_request(int(slot), SamplingParams(**keywords))
            runner.sampler.req_states.prefill_len.np[slot] = prompt_lengths[row] if prompt_lengths else 1
        runner.sampler.req_states.prefill_len.copy_to_uva()
        runner.sampler.apply_staged_writes()
        sample = inspect.unwrap(type(runner).sample) if stock else type(runner).sample
        with hw.trace() as self.calls, torch.inference_mode():
            output, num_sampled, num_rejected = sample(runner, self.hidden[list(asked)], batch, None)
        assert (num_sampled, num_rejected) == (output.num_sampled, output.num_rejected)
        return output

    def ran(self):
        return ["sample" if call.op == "logprobs" else call.op for call in self.calls]


@contextlib.contextmanager
def logged():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dependency, "_warned", set())
        patch.setattr(dependency.log, "warning", warning := Mock())
        lines = []
        warning.side_effect = lambda form, line: lines.append(line)
        yield lines


def assert_like_vllm(ours, theirs):
    """But for the drawn token, which is in the first column."""
    assert torch.equal(ours.num_sampled, theirs.num_sampled)
    assert torch.equal(ours.num_rejected, theirs.num_rejected)
    for mine, own in zip(ours.logprobs_tensors[:3], theirs.logprobs_tensors[:3], strict=True):
        assert (mine.shape, mine.dtype) == (own.shape, own.dtype)
    listed, own = ours.logprobs_tensors.logprobs[:, 1:], theirs.logprobs_tensors.logprobs[:, 1:]
    torch.testing.assert_close(listed, own, rtol=0, atol=1e-5)
    ids, own_ids = (each.logprobs_tensors.logprob_token_ids[:, 1:][own.isfinite()] for each in (ours, theirs))
    assert torch.equal(ids, own_ids)


MIXED = {
    0: {"temperature": 0, "logprobs": 2},
    1: {"temperature": 0.7, "top_k": 2, "logprobs": 4, "stop_token_ids": [3], "max_tokens": 9},
    2: {"min_p": 0.3},
    3: {"temperature": 1.5, "top_p": 1e-50, "top_k": 10**30, "logprobs": 0},
}


def it_lists_what_vllm_lists():
    for sharded, mode in ((False, "raw"), (False, "processed"), (True, "raw")):
        worker = Worker(sharded, cap_and_scale=(9.0, 0.5), logprobs_mode=f"{mode}_logprobs")
        asked = MIXED | {3: MIXED[3] | {"top_p": 0.5}}  # vLLM's own top-p has no use for a zero
        worker.step(asked)
        ours = worker.step(asked, prompt_lengths=[1, 1, 7, 1])
        assert worker.ran() == ["sample"]
        assert ours.num_sampled.tolist() == [1, 1, 0, 1]
        assert_like_vllm(ours, worker.step(asked, stock=True, prompt_lengths=[1, 1, 7, 1]))
        ids, logprobs, ranks, *_ = ours.logprobs_tensors
        exact = worker.exact[:4]
        assert torch.equal(ids[:, :1], ours.sampled_token_ids)
        assert torch.equal(ranks, (exact >= exact.gather(1, ids[:, :1])).sum(1))
        assert (ranks[0], ranks[1] <= 2, logprobs[:, 0].isfinite().all()) == (1, True, True)
        if mode == "raw":
            torch.testing.assert_close(logprobs.double(), exact.log_softmax(1).gather(1, ids), rtol=0, atol=1e-5)
        assert worker.step(MIXED).logprobs_tensors.selected_token_ranks[3] == 1
        assert worker.step({0: {}}).logprobs_tensors is None


def a_seeded_request_repeats_beside_any_other():
    worker, seeded = Worker(), {"seed": 7, "temperature": 2.0, "logprobs": 1}
    forced = {"logit_bias": {11: 100.0}, "logprobs": 3}

    def tokens(others, **keywords):
        steps = [worker.step(others | {0: seeded}, position=position, **keywords) for position in range(4)]
        return [int(step.sampled_token_ids[-1]) for step in steps], steps[-1]

    with logged() as lines:
        alone, last = tokens({})
        assert len(set(alone)) > 2
        assert tokens({1: {}, 2: {"top_k": 3}})[0] == alone
        assert not lines
        beside, mixed = tokens({1: forced, 2: {}})
    assert beside == alone != tokens({}, stock=True)[0]
    assert lines == ["halfwide leaves to vLLM's own sampler a batch in which a request asks for logit_bias."]
    assert mixed.sampled_token_ids[0] == 11
    for whole, own in zip(mixed.logprobs_tensors[:2], last.logprobs_tensors[:2], strict=True):
        torch.testing.assert_close(whole[-1:, :2], own)
    assert mixed.logprobs_tensors.selected_token_ranks[-1] == last.logprobs_tensors.selected_token_ranks
    worker.step({1: forced, 2: {}})
    assert worker.ran() == ["mm"]


def logprobs_have_the_trainers_bits():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_BATCH_INVARIANT", "1")
        for mode, temperature in (("raw", 1.0), ("processed", 0.7)):
            worker = Worker(logprobs_mode=f"{mode}_logprobs")
            plain = {row: {"temperature": 0.7, "logprobs": 0} for row in range(5)}
            for others in ({}, {5: {"allowed_token_ids": [4]}}):
                output = worker.step(plain | others)
                operands = worker.hidden[:5] / 2, worker.head.weight, output.sampled_token_ids[:5, 0].clone()
                settings = {"temperature": temperature, "vocab_size": VOCABULARY, "batch_invariant": True}
                trained = hw.logprobs(*operands, worker.head.bias, **settings)
                assert torch.equal(output.logprobs_tensors.logprobs[:5, 0], trained)


def vllms_warm_up_warms_both_and_says_nothing():
    worker = Worker()
    with logged() as lines:
        worker.step({0: {"logit_bias": {1: 1.0}}}, ids=["_warmup_0_"])
    assert [call.problem.tokens for call in worker.calls if call.op == "logprobs"] == [1, 2, 4, 8]
    assert "mm" in worker.ran()
    assert not lines


def what_needs_the_logits_goes_to_vllm():
    def ban_all_but_9(logits):
        logits[:, :9] = logits[:, 10:] = -torch.inf
        return logits

    class Theirs(type(make_processor())):
        pass

    subclassed, own_logits, drafting = Worker(), Worker(), Worker()
    theirs = make_processor(kind=Theirs)
    subclassed.runner.model.compute_logits = lambda x: theirs(subclassed.head, x)
    own_logits.runner.model.compute_logits = lambda x: x.float() @ own_logits.head.weight[:VOCABULARY].float().T
    drafting.runner.rejection_sampler = object()
    for worker, words in [
        (Worker(finish=ban_all_but_9), "works on the logits"),
        (subclassed, "come from a Theirs"),
        (own_logits, "makes its logits by itself"),
        (drafting, "speculative decoding is on"),
        (Worker(logprobs_mode="raw_logits"), "logprobs_mode is raw_logits"),
        (Worker(use_fp64_gumbel=True), "use_fp64_gumbel is on"),
    ]:
        asked = {0: {"seed": 1}, 1: {"seed": 2}}
        with logged() as lines:
            for _ in range(2):
                found = worker.step(asked)
                assert "sample" not in worker.ran()
                assert torch.equal(found.sampled_token_ids, worker.step(asked, stock=True).sampled_token_ids)
        (line,) = lines
        assert words in line


def an_error_of_ours_is_not_hidden():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampler.hw, "sample", Mock(side_effect=torch.OutOfMemoryError))
        with pytest.raises(torch.OutOfMemoryError):
            Worker().step({0: {}})


def run_all():
    import vllm.v1.worker.cpu.shm  # noqa: F401  vLLM's own patches, by which its V2 runner takes CPU tensors

    from tests.support.interpreter import repair

    repair()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HALFWIDE_VLLM_SAMPLER", "1")
        patch.setenv("VLLM_USE_V2_MODEL_RUNNER", "1")
        patch.setattr("vllm.v1.sample.ops.topk_topp_sampler.HAS_TRITON", False)  # the interpreter can't run that kernel
        for scenario in (
            it_lists_what_vllm_lists,
            a_seeded_request_repeats_beside_any_other,
            logprobs_have_the_trainers_bits,
            vllms_warm_up_warms_both_and_says_nothing,
            what_needs_the_logits_goes_to_vllm,
            an_error_of_ours_is_not_hidden,
        ):
            torch.manual_seed(0)
            scenario()
