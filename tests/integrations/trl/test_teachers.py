"""A model that is distilled into itself has nothing to learn."""

import importlib

import pytest

from halfwide.integrations.transformers import check_fp32_head, use_fp32_head
from halfwide.integrations.trl import restore_trl, use_fp32_logprobs
from tests.integrations.trl.trainers import build, tokenizer
from tests.support.fp32_head import small_model

pytestmark = [pytest.mark.trl, pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")]

CHAT = [{"role": "user", "content": "w5 w9 w4"}, {"role": "assistant", "content": "w7 w8 w30 w6"}]


def distil(name, student, teacher, folder):
    from datasets import Dataset

    module = importlib.import_module(f"trl.experimental.{name.lower()}")
    words = tokenizer()
    words.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    quiet = {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True}
    steps = {"max_steps": 1, "lmbda": 0.0, "per_device_train_batch_size": 2}
    steps["dataset_kwargs"] = {"skip_prepare_dataset": True}
    args = getattr(module, f"{name}Config")(str(folder), **steps, **quiet)
    data = Dataset.from_dict({"messages": [CHAT] * 2})
    return getattr(module, f"{name}Trainer")(student, teacher, args, train_dataset=data, processing_class=words)


@pytest.mark.parametrize("name", ["GKD", "GOLD"])
def test_the_gradient_is_zero(name, tmp_path):
    use_fp32_logprobs()
    student, teacher = small_model(), small_model()
    trainer = distil(name, student, teacher, tmp_path)
    trainer.train()
    # What is left is the FP32 rounding in TRL's own loss. Beside a teacher with 16-bit logits it is about 0.1.
    assert trainer.state.log_history[0]["grad_norm"] < 1e-6
    check_fp32_head(student)
    check_fp32_head(teacher)


def test_a_reference_model_that_is_stored_later_gets_the_students_head(tmp_path):
    use_fp32_logprobs(batch_invariant=True)
    trainer = build("SFT", small_model(), tmp_path)
    trainer.ref_model, trainer.reward_model = small_model(), small_model()
    check_fp32_head(trainer.ref_model)
    assert trainer.ref_model.lm_head.batch_invariant
    with pytest.raises(RuntimeError, match="call use_fp32_head"):
        check_fp32_head(trainer.reward_model)


def test_after_restore_trl_a_teacher_is_left_alone(tmp_path):
    use_fp32_logprobs()
    restore_trl()
    trainer = distil("GKD", use_fp32_head(small_model()), small_model(), tmp_path)
    with pytest.raises(RuntimeError, match="call use_fp32_head"):
        check_fp32_head(trainer.teacher_model)
