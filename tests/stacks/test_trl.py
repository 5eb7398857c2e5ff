"""TRL's trainers log the unpatched run's losses and metrics, and reach its weights."""

from unittest import mock

import pytest
import torch
import transformers

from fusewire.patching.loss import known_labels
from fusewire.plan.sequence_step import SequenceStep
from fusewire.runtime.host_copy import HostCopy
from tests.stacks.trainer_runs import ARGUMENTS, assert_trains_alike, saved_model, texts
from tests.support.families import EXPERTS

pytestmark = [
    pytest.mark.usefixtures("fresh_accelerate", "fastest"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.xdist_group("datasets"),  # One worker pays for the imports.
]
slow = pytest.mark.slow


@pytest.fixture
def trainers(tmp_path):
    """Gives the `make_trainer` of one of TRL's methods. Importing TRL takes seconds, so collection does not."""
    trl, peft, datasets = map(pytest.importorskip, ("trl", "peft", "datasets"))

    def of(method, columns, lora=None, extras=(), family="llama", **settings):
        folder = saved_model(family, tmp_path / "model", **EXPERTS.get(family, {}))

        def make_trainer(patch):
            model = transformers.AutoModelForCausalLM.from_pretrained(folder)
            # PEFT starts B at zero, which would leave the adapters almost without effect.
            adapters = lora and peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
            if lora == "before the patch":
                model, adapters = peft.get_peft_model(model, adapters), None
            rows = datasets.Dataset.from_dict(columns)
            return getattr(trl, f"{method}Trainer")(
                patch(model),
                args=getattr(trl, f"{method}Config")(tmp_path, **ARGUMENTS | settings),
                train_dataset=rows,
                eval_dataset=rows.select(range(4)),
                peft_config=adapters,
                **dict(extras),
            )

        return make_trainer

    return of


PROMPTS = {"prompt": texts(0, end=" ")}
COMPLETIONS = PROMPTS | {"completion": texts(1)}
PREFERENCES = PROMPTS | {"chosen": texts(1), "rejected": texts(2)}
# A trainer's own adapters come after the patch. For the user's, DPO and GRPO add a frozen copy as the reference.
TRAINERS_LORA, USERS_LORA = "by the trainer", "before the patch"


@pytest.mark.parametrize(
    "settings",
    [
        {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 2},
        {"lora": TRAINERS_LORA},
        pytest.param({"lora": USERS_LORA}, marks=slow),
        pytest.param({"gradient_checkpointing": False, "loss_type": "dft", "learning_rate": 5.0}, marks=slow),
        pytest.param({"neftune_noise_alpha": 5.0}, marks=slow),
        pytest.param({"label_smoothing_factor": 0.1}, marks=slow),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_sft_on_padded_rows(settings, trainers):
    run = assert_trains_alike(trainers("SFT", COMPLETIONS, **settings))
    assert run.was_padded("attention_mask")
    # Under label smoothing the trainer reads the logits of a call without labels.
    assert run.dropped_padding() == ("label_smoothing_factor" not in settings)
    assert {"entropy", "mean_token_accuracy", "grad_norm"} <= run.logs[0].keys()


@pytest.mark.usefixtures("offloads")
@pytest.mark.parametrize("method", ["SFT", pytest.param("DPO", marks=slow)])
def test_activation_offloading_keeps_the_fast_path(method, trainers, monkeypatch):
    if not torch.cuda.is_available():  # TRL then moves nothing, but its hooks are there.
        kind = pytest.importorskip("trl.models.activation_offloading").OffloadActivations
        start = kind.__init__

        def without_streams(self, **options):
            with mock.patch("torch.accelerator.current_accelerator", return_value=torch.device("cpu")):
                start(self, use_pin_memory=False, use_streams=False)

        monkeypatch.setattr(kind, "__init__", without_streams)
        monkeypatch.setattr(kind, "s0", None, raising=False)
        monkeypatch.setattr(torch.cpu, "empty_cache", lambda: None, raising=False)
    columns = COMPLETIONS if method == "SFT" else PREFERENCES
    run = assert_trains_alike(trainers(method, columns, lora=TRAINERS_LORA, activation_offloading=True))
    assert run.dropped_padding()
    assert run.reports[-1].last_step["recompute"].endswith("offload their inputs to the host")


@pytest.mark.parametrize("family", ["qwen3_moe", *[pytest.param(f, marks=slow) for f in ("mixtral", "olmoe")]])
def test_sft_skips_the_experts_padding_under_the_auxiliary_loss(family, trainers):
    run = assert_trains_alike(trainers("SFT", COMPLETIONS, family=family, router_aux_loss_coef=1.0))
    assert run.logs[0]["aux_loss"] > 0
    assert any(report.last_step["unpad"].startswith("dropped") for report in run.reports), run.reports[-1]


@pytest.mark.parametrize("lora", [pytest.param(None, marks=slow), TRAINERS_LORA])
def test_sft_in_its_default_mixed_precision(lora, trainers):
    """accelerate then wraps TRL's `forward`, which wraps ours."""
    mixed, exact = (trainers("SFT", COMPLETIONS, lora, bf16=bf16) for bf16 in (True, False))
    run = assert_trains_alike(mixed, in_float32=exact)
    assert run.dropped_padding()


@pytest.mark.parametrize(
    "settings",
    [
        {"packing": True, "max_length": 32},
        pytest.param({"padding_free": True, "max_length": None}, marks=slow),
        pytest.param({"padding_free": True, "max_length": None, "lora": TRAINERS_LORA}, marks=slow),
    ],
    ids=str,
)
def test_sft_on_packed_rows(settings, trainers):
    run = assert_trains_alike(trainers("SFT", COMPLETIONS, **settings))
    for batch in run.batches:
        assert "attention_mask" not in batch
        assert (batch["position_ids"] == 0).sum(1).max() > 2


@pytest.mark.parametrize("lora", [pytest.param(None, marks=slow), TRAINERS_LORA, pytest.param(USERS_LORA, marks=slow)])
def test_dpo(lora, trainers):
    run = assert_trains_alike(trainers("DPO", PREFERENCES, lora))
    assert run.dropped_padding(), run.reports[-1].last_step
    assert run.logs[-2]["rewards/margins"] != 0


# Long enough for sharing to pay on a GPU too. They differ in length, so that GRPO pads them on the left.
LONG_PROMPTS = {"prompt": ["".join(texts(seed, 20, end=" ")) for seed in range(24)]}


def shared_prompts(run):
    return any("repeats of a shared prompt" in report.last_step["unpad"] for report in run.reports)


@pytest.mark.parametrize("lora", [pytest.param(None, marks=slow), TRAINERS_LORA])
def test_dpo_computes_each_prompt_once(lora, trainers, monkeypatch):
    """With adapters, the patched model is its own reference."""
    has_backward, forward = set(), SequenceStep.forward

    def noted(step, frame, settings):
        has_backward.add(frame.level is not None)
        return forward(step, frame, settings)

    monkeypatch.setattr(SequenceStep, "forward", noted)
    run = assert_trains_alike(trainers("DPO", PREFERENCES | LONG_PROMPTS, lora))
    assert has_backward >= {True, lora is None}
    assert shared_prompts(run), run.reports[-1].last_step


@slow
def test_grpo_computes_each_prompt_once(trainers):
    sampling = {"num_generations": 2, "max_completion_length": 3}
    run = assert_trains_alike(trainers("GRPO", LONG_PROMPTS, None, {"reward_funcs": mean_token}, beta=0.1, **sampling))
    assert shared_prompts(run), run.reports[-1].last_step


def mean_token(completion_ids, **_):
    return [sum(completion) / len(completion) for completion in completion_ids]


@pytest.mark.parametrize("lora", [None, pytest.param(TRAINERS_LORA, marks=slow), pytest.param(USERS_LORA, marks=slow)])
def test_grpo(lora, trainers):
    """Prompts are padded on the left, and completions on the right, where a bias for the last token ends some early."""
    sampling = {"num_generations": 2, "max_completion_length": 6, "temperature": 0.8}
    sampling["generation_kwargs"] = {"sequence_bias": [[[1], 3.0]]}
    run = assert_trains_alike(trainers("GRPO", PROMPTS, lora, {"reward_funcs": mean_token}, beta=0.1, **sampling))
    assert run.was_padded("prompt_mask", "completion_mask")
    assert run.dropped_padding(), run.reports[-1].last_step
    assert run.logs[-2]["kl"] > 0


@pytest.mark.parametrize("method", ["DPO", pytest.param("SFT", marks=slow)])
def test_its_head_picks_the_labelled_rows_without_counting_them_on_the_device(method, trainers, monkeypatch):
    monkeypatch.setattr(known_labels, "waits_for_device", lambda labels: True)
    monkeypatch.setattr("trl.trainer.utils._use_triton", lambda device: True, raising=False)  # Else it picks no rows.
    with mock.patch.object(HostCopy, "get", autospec=True, side_effect=HostCopy.get) as get:
        run = assert_trains_alike(trainers(method, COMPLETIONS if method == "SFT" else PREFERENCES, lora=TRAINERS_LORA))
    assert run.dropped_padding()
    assert sum(call.args[0]._copy.ndim == 2 for call in get.call_args_list) >= 2 * len(run.reports)


def test_labels_that_change_after_the_host_has_seen_them(monkeypatch):
    def head(labels):
        mask = labels[:, 1:] != -100
        picked = torch.arange(6).view(2, 3)[mask]
        mask[0, 0] = False
        return {"before": picked, "after": torch.arange(6).view(2, 3)[mask], "mask": mask}

    monkeypatch.setattr(known_labels, "waits_for_device", lambda labels: True)
    found = known_labels.call_with(head, {"labels": torch.tensor([[1, 1, -100, 1], [1, -100, -100, 1]])})
    assert (found["before"].tolist(), found["after"].tolist()) == ([0, 2, 5], [2, 5])
    assert {type(value) for value in found.values()} == {torch.Tensor}
