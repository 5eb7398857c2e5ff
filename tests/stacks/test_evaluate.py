"""`Trainer.evaluate` computes logits only for `compute_metrics`, and then only once."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fusewire as fw
from fusewire.patching.loss.finished import FinishedCall
from fusewire.patching.loss.logits import DeferredLogits
from tests.stacks.trainer_runs import ARGUMENTS
from tests.support import models, padding
from tests.support.surroundings import decoder

pytestmark = pytest.mark.usefixtures("fresh_accelerate")


def rows_of(batch):
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]


def trainer_of(model, rows, folder, compute_metrics=None, **settings):
    AcceleratorState._reset_state(True)
    arguments = transformers.TrainingArguments(folder, **ARGUMENTS | {"per_device_eval_batch_size": 3} | settings)
    return transformers.Trainer(
        model, arguments, train_dataset=rows, eval_dataset=rows, compute_metrics=compute_metrics
    )


@pytest.fixture
def no_late_logits():
    with (
        mock.patch.object(DeferredLogits, "computed_from") as head,
        mock.patch.object(FinishedCall, "_padded") as again,
    ):
        yield
    assert not head.mock_calls + again.mock_calls


@pytest.mark.usefixtures("no_late_logits")
@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-5), (True, 2e-3)], ids=["fp32", "bf16"])
def test_the_loss_alone_and_then_predictions(bf16, tolerance, tmp_path):
    rows = rows_of(padding.batch(padding.RIGHT * 2))
    patched, plain = (trainer_of(model, rows, tmp_path, bf16=bf16) for model in padding.twins(decoder()))
    assert patched.evaluate()["eval_loss"] == pytest.approx(plain.evaluate()["eval_loss"], rel=tolerance)
    said = fw.explain(patched.model).last_evaluation
    assert (said["loss"], said["unpad"]) == ("fused", "dropped 11 of 33 positions")

    found, expected = (torch.tensor(trainer.predict(rows).predictions) for trainer in (patched, plain))
    assert (found - expected).norm() < 10 * tolerance * expected.norm()
    assert "keeps the logits" in fw.explain(patched.model).last_evaluation["loss"]
    patched.evaluate()
    assert fw.explain(patched.model).last_evaluation["unpad"] == said["unpad"]


@pytest.mark.usefixtures("no_late_logits")
def test_compute_metrics_gets_every_position(tmp_path):
    rows, seen = rows_of(padding.batch(padding.RIGHT * 2)), []
    for model in padding.twins(decoder()):
        trainer_of(model, rows, tmp_path, lambda results: seen.append(results.predictions) or {}).evaluate()
    torch.testing.assert_close(*seen, rtol=1e-4, atol=2e-5)


@pytest.mark.usefixtures("no_late_logits")
def test_a_sharded_model_fuses_the_loss_if_that_is_all_that_is_read(tmp_path):
    inputs = padding.batch()
    trainers = [trainer_of(model.eval(), [], tmp_path, use_cpu=True) for model in padding.twins(decoder())]
    model = trainers[0].model
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (1,)))
        losses = [trainer.prediction_step(trainer.model, inputs, prediction_loss_only=True)[0] for trainer in trainers]
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close(*losses)
    said = fw.explain(model).last_evaluation
    assert (said["loss"], said["unpad"]) == ("fused", "dropped 11 of 33 positions")


@pytest.mark.gpu
def test_it_needs_no_more_memory_than_training(tmp_path):
    """The batch's logits would take 400 MB, far more than the model."""
    model = fw.patch(models.language_model("llama", vocab_size=2**15, max_position_embeddings=1024))
    trainer = trainer_of(model, rows_of(padding.of_lengths(1024, 700, 300)), tmp_path, bf16=True)
    peaks = []
    for work in (trainer.train, trainer.evaluate):
        torch.cuda.reset_peak_memory_stats()
        work()
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[1] <= peaks[0]
