"""A fine-tuning job through one of TRL's trainers, on given batches and with the update of the plain loop."""

import math
import statistics
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fusewire.bench import course, stand_ins, updates
from fusewire.bench.examples import END_TOKEN, Example, PaddedBatches
from fusewire.bench.recipe import Recipe
from fusewire.bench.stand_ins import spell
from fusewire.bench.stopwatch import Stopwatch


class _Job(NamedTuple):
    """What differs from one of TRL's methods to the next."""

    records: list[dict[str, Any]]
    tokenizer: Any
    config_arguments: dict[str, Any]
    trainer_arguments: dict[str, Any]


def train(
    model: Any,
    recipe: Recipe,
    batches: PaddedBatches,
    planned: Sequence[range],
    optimizer: torch.optim.Optimizer,
    stopwatch: Stopwatch,
    on_step: Callable[[float], None],
) -> None:
    """`planned` has the numbers of each update's batches."""
    import datasets  # type: ignore
    import transformers
    import trl

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            stopwatch.restart()

        def on_step_begin(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
            # Beside a plain loop, whose batches are made off the clock, the trainer's loading is left out too.
            stopwatch.begin_update(counts_the_gap=recipe.trainer)
            if recipe.method == "GRPO":  # It shuffles the rows, and a later pass must meet the same batches.
                torch.manual_seed(recipe.seed + planned[state.global_step].start)

        def on_step_end(self, *_: Any, **__: Any) -> None:
            stopwatch.end_update()

        def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
            if "loss" in logs:
                on_step(float(logs["loss"]))

    datasets.disable_progress_bars()
    rows = [row for update in planned for index in update for row in batches.rows(index)]
    job = _JOBS[recipe.method](rows, recipe, model.config.get_text_config().vocab_size)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: course.rate_factor(step, stopwatch.timed))
    is_renamed = hasattr(transformers.TrainingArguments, "activation_checkpointing")
    checkpointing = {"activation_checkpointing" if is_renamed else "gradient_checkpointing": recipe.checkpointing}
    with tempfile.TemporaryDirectory() as folder:
        settings = getattr(trl, f"{recipe.method}Config")(
            output_dir=folder,
            per_device_train_batch_size=recipe.batch_size,
            gradient_accumulation_steps=recipe.accumulation,
            max_steps=len(planned),
            max_grad_norm=updates.MAX_GRAD_NORM,
            bf16=recipe.autocast is torch.bfloat16,
            fp16=recipe.autocast is torch.float16,
            use_cpu=stopwatch.device.type == "cpu",
            seed=recipe.seed,
            # Unsloth's default would empty the allocator's cache in the middle of a long run.
            torch_empty_cache_steps=None,
            logging_steps=1,
            logging_nan_inf_filter=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **checkpointing,
            **job.config_arguments,
        )
        trainer = getattr(trl, f"{recipe.method}Trainer")(
            model=model,
            args=settings,
            train_dataset=datasets.Dataset.from_list(job.records),
            processing_class=job.tokenizer,
            optimizers=(optimizer, schedule),
            callbacks=[Clock()],
            **job.trainer_arguments,
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


def _sft(rows: list[Example], recipe: Recipe, vocabulary_size: int) -> _Job:
    settings = {"max_length": recipe.length, "train_sampling_strategy": "sequential"}
    return _Job([row._asdict() for row in rows], stand_ins.byte_tokenizer(), settings, {})


def _dpo(rows: list[Example], recipe: Recipe, vocabulary_size: int) -> _Job:
    records: list[dict[str, Any]] = [
        {"prompt": spell(chosen.prompt), "chosen": spell(chosen.answer), "rejected": spell(rejected.answer)}
        for chosen, rejected in zip(rows[::2], rows[1::2], strict=True)
    ]
    settings = {"max_length": recipe.length, "train_sampling_strategy": "sequential"}
    tokenizer = stand_ins.word_tokenizer(vocabulary_size)
    if any(row.input_ids[-1] != END_TOKEN for row in rows):
        # TRL would close a text with the stand-in's end token, which is not this model's. It adds none to messages.
        tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
        roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
        records = [{name: [{"role": roles[name], "content": pair[name]}] for name in roles} for pair in records]
    return _Job(records, tokenizer, settings, {})


def _grpo(rows: list[Example], recipe: Recipe, vocabulary_size: int) -> _Job:
    def mean_token(completion_ids: list[list[int]], **_: Any) -> list[float]:
        """A reward that costs nothing, and differs between completions so that there is a gradient."""
        return [statistics.fmean(ids) / vocabulary_size for ids in completion_ids]

    length = len(rows[0].answer)
    # A model with random weights gives each token about the same chance.
    ends: dict[str, Any] = (
        {"sequence_bias": [[[END_TOKEN], math.log(recipe.end_chance * vocabulary_size)]]} if recipe.end_chance else {}
    )
    settings = {
        "num_generations": recipe.batch_size,
        "max_completion_length": length,
        # The model's own settings turn the cache off, for training.
        "generation_kwargs": {"use_cache": True} | (ends or {"min_new_tokens": length}),
        "shuffle_dataset": False,
    }
    records = [{"prompt": spell(row.prompt)} for row in rows[:: recipe.batch_size]]
    return _Job(records, stand_ins.word_tokenizer(vocabulary_size), settings, {"reward_funcs": mean_token})


_JOBS = {"SFT": _sft, "DPO": _dpo, "GRPO": _grpo}
