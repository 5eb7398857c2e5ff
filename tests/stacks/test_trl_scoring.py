"""Reward modelling, distillation, KTO, RLOO and patched reference models drop their padding, with TRL's results."""

import pytest
import transformers

import fusewire as fw
from tests.stacks.test_trl import COMPLETIONS, PREFERENCES, PROMPTS, mean_token
from tests.stacks.trainer_runs import ARGUMENTS, assert_trains_alike, saved_model

pytestmark = [
    pytest.mark.usefixtures("fresh_accelerate", "fastest"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.xdist_group("datasets"),
]
slow = pytest.mark.slow
with_and_without_lora = pytest.mark.parametrize("lora", [False, pytest.param(True, marks=slow)], ids=["full", "lora"])
EVALUATES = {"eval_strategy": "steps", "eval_steps": 3}
# A bias for the last token ends some completions early.
SAMPLING = {"max_completion_length": 6, "generation_kwargs": {"sequence_bias": [[[1], 3.0]]}}


class Job:
    """Makes one of TRL's trainers for each run, and keeps the last, which is the patched one."""

    def __init__(self, folder):
        self.trl, self._peft, self._datasets = map(pytest.importorskip, ("trl", "peft", "datasets"))
        self.folder, self.trainer = saved_model("llama", folder / "model"), None

    def load(self, folder=None):
        return transformers.AutoModelForCausalLM.from_pretrained(folder or self.folder)

    def make(self, method, model, columns, settings, lora=False, kind=None, **more):
        rows, task = self._datasets.Dataset.from_dict(columns), "SEQ_CLS" if method == "Reward" else "CAUSAL_LM"
        adapters = self._peft.LoraConfig(task_type=task, target_modules="all-linear", init_lora_weights=False)
        self.trainer = (kind or getattr(self.trl, f"{method}Trainer"))(
            model,
            args=getattr(self.trl, f"{method}Config")(self.folder, **ARGUMENTS | settings),
            train_dataset=rows,
            eval_dataset=rows.select(range(4)),
            peft_config=adapters if lora else None,
            **more,
        )
        return self.trainer


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def assert_evaluated_without_padding(model):
    report = fw.explain(model)
    assert report.last_evaluation["unpad"].startswith("dropped"), report


@with_and_without_lora
def test_reward_modelling(lora, job):
    def make_trainer(patch):
        model = transformers.AutoModelForSequenceClassification.from_pretrained(job.folder, num_labels=1)
        return job.make("Reward", patch(model), PREFERENCES, EVALUATES, lora)

    assert assert_trains_alike(make_trainer).dropped_padding()
    assert_evaluated_without_padding(job.trainer.model)


def distillation(job, folder, lora=False, kind=None):
    """Returns the patched run and its teacher."""
    teachers, folder = [], saved_model("qwen3", folder / "teacher")

    def make_trainer(patch):
        teachers.append(patch(job.load(folder)))
        return job.make("Distillation", patch(job.load()), PROMPTS, SAMPLING, lora, kind, teacher_model=teachers[-1])

    return assert_trains_alike(make_trainer), teachers[-1]


@with_and_without_lora
def test_distillation(lora, job, tmp_path):
    run, teacher = distillation(job, tmp_path, lora)
    assert run.was_padded("prompt_mask", "completion_mask")
    assert run.dropped_padding(), run.reports[-1]
    assert_evaluated_without_padding(teacher)


@slow
def test_a_distillation_that_reads_the_hidden_states_in_its_own_way_keeps_the_padding(job, tmp_path):
    class Centring(job.trl.DistillationTrainer):
        def _get_last_hidden_state(self, *args, **kwargs):
            hidden = super()._get_last_hidden_state(*args, **kwargs)
            return hidden - hidden.mean(1, keepdim=True)

    run, teacher = distillation(job, tmp_path, kind=Centring)
    assert not run.dropped_padding()
    assert fw.explain(teacher).last_evaluation["unpad"].startswith("kept")


@with_and_without_lora
def test_kto(lora, job):
    def make_trainer(patch):
        columns, reference = COMPLETIONS | {"label": [True, False, False] * 8}, None if lora else patch(job.load())
        return job.make("KTO", patch(job.load()), columns, {}, lora, ref_model=reference)

    assert assert_trains_alike(make_trainer).dropped_padding()
    if not lora:
        assert_evaluated_without_padding(job.trainer.ref_model)


@with_and_without_lora
def test_rloo(lora, job):
    """This trainer loads its reference itself, so that is patched afterwards."""

    def make_trainer(patch):
        settings = SAMPLING | {"num_generations": 2, "beta": 0.1}
        trainer = job.make("RLOO", patch(job.load()), PROMPTS, settings, lora, reward_funcs=mean_token)
        if not lora:
            patch(trainer.ref_model)
        return trainer

    run = assert_trains_alike(make_trainer)
    assert run.was_padded("prompt_mask", "completion_mask")
    assert run.dropped_padding(), run.reports[-1]
    if not lora:
        assert_evaluated_without_padding(job.trainer.ref_model)


@slow
def test_dpo_with_a_patched_reference_and_an_evaluation(job):
    def make_trainer(patch):
        return job.make("DPO", patch(job.load()), PREFERENCES, EVALUATES, ref_model=patch(job.load()))

    assert assert_trains_alike(make_trainer).dropped_padding()
    assert_evaluated_without_padding(job.trainer.model)
    assert_evaluated_without_padding(job.trainer.ref_model)


@slow
def test_sft_gives_compute_metrics_the_logits_of_every_position(job):
    def make_trainer(patch):
        settings = EVALUATES | {"per_device_eval_batch_size": 2}
        return job.make("SFT", patch(job.load()), COMPLETIONS, settings, compute_metrics=spread)

    def spread(results):
        return {"spread": results.predictions.clip(-10).std()}

    assert any("eval_spread" in entry for entry in assert_trains_alike(make_trainer).logs)
