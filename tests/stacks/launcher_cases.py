"""Run by `torchrun` on two CPU ranks: under each launcher, a patched model ends at one plain process's weights.

Every run has our optimizer, clipping, padded rows, checkpointing, and one step that overflows on one rank alone.
"""

import contextlib
import functools
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import fusewire as fw
from tests.stacks.distributed_cases import SETTINGS, WHOLE, fresh, sharded
from tests.support import padding

STEPS, OVERFLOW, MAX_NORM = 20, 7, 0.5


def checkpointed():
    model = fresh()
    model.gradient_checkpointing_enable()
    return model


def batch(step, ranks):
    """Each rank has as many labels as the other, so the mean of their losses is the joined batch's."""
    ids = torch.randint(99, (2, 2, 9), generator=torch.Generator().manual_seed(step))[ranks].flatten(0, 1)
    mask = (torch.arange(9) < torch.tensor([[9], [4]])).repeat(len(ranks), 1)
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(~mask, -100)}


def losses(model):
    for step in range(STEPS):
        loss = model(**batch(step, [dist.get_rank()])).loss
        yield loss * torch.inf if (step, dist.get_rank()) == (OVERFLOW, 1) else loss


@functools.cache
def expected_weights():
    model = fresh()
    optimizer = torch.optim.AdamW(model.parameters(), **SETTINGS)
    for step in range(STEPS):
        if step != OVERFLOW:
            model(**batch(step, [0, 1])).loss.backward()
            assert torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM) > MAX_NORM
            optimizer.step()
            optimizer.zero_grad()
    return dict(model.state_dict())


def train(model, optimizer, scaler, clip=None):
    for loss in losses(model):
        scaler.scale(loss).backward()
        if clip is not None:
            scaler.unscale_(optimizer)
            clip(MAX_NORM)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert scaler.get_scale() == 2.0**15


def check(model, weights, whole_blocks=True):
    torch.testing.assert_close(dict(weights), expected_weights(), rtol=0, atol=1e-4)
    report = fw.explain(model)
    assert {"linear_cross_entropy", "rms_norm"} <= set(report.fused.values()), report
    assert any("rope" in label for label in report.fused.values()), report
    if whole_blocks:
        assert "swiglu_mlp" in report.fused.values(), report
        assert not report.stepped_aside, report
        assert padding.did(model, "unpad") == "dropped 5 of 18 positions", report
    else:
        assert "set_z3_leaf_modules" in str(report)
        assert not [name for name in report.stepped_aside if name.endswith(("norm", "lm_head")) or not name], report


def ddp_and_fsdp2():
    for wrap in (DistributedDataParallel, sharded):
        model = wrap(fw.patch(checkpointed()))
        train(model, fw.optim.AdamW(model.parameters(), max_grad_norm=MAX_NORM, **SETTINGS), fw.amp.GradScaler("cpu"))
        check(model, get_model_state_dict(model, options=WHOLE))


def fsdp1():
    for use_orig_params, is_patched_first in ((True, True), (False, True), (True, False)):
        model = checkpointed()
        policy = ModuleWrapPolicy([type(model.model.layers[0])])
        model = FullyShardedDataParallel(
            fw.patch(model) if is_patched_first else model,
            auto_wrap_policy=policy,
            device_id=torch.device("cpu"),
            use_orig_params=use_orig_params,
        )
        model = model if is_patched_first else fw.patch(model)
        optimizer = fw.optim.AdamW(model.train().parameters(), **SETTINGS)
        train(model, optimizer, ShardedGradScaler("cpu"), model.clip_grad_norm_)
        with FullyShardedDataParallel.summon_full_params(model):
            weights = {name: weight.clone() for name, weight in model.named_parameters()}
        check(model, weights)

    next(losses(model)).backward()
    with pytest.raises(ValueError, match=r"max_grad_norm must be None under FullySharded.*clip_grad_norm_"):
        fw.optim.AdamW(model.parameters(), max_grad_norm=MAX_NORM).step()
    with pytest.raises(ValueError, match="StableAdamW needs each tensor's whole gradient"):
        fw.optim.StableAdamW(model.parameters()).step()
    for used_or_new in (optimizer, fw.optim.AdamW(model.parameters())):
        scaler = fw.amp.GradScaler("cpu")
        scaler.scale(next(losses(model))).backward()
        with pytest.raises(ValueError, match="ShardedGradScaler"):
            scaler.step(used_or_new)


def zero_redundancy_optimizer():
    model = DistributedDataParallel(fw.patch(checkpointed()))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), fw.optim.AdamW, **SETTINGS)
    train(model, optimizer, fw.amp.GradScaler("cpu"), lambda most: fw.optim.clip_grad_norm_(model.parameters(), most))
    check(model, model.module.state_dict())

    next(losses(model)).backward()
    with pytest.raises(ValueError, match="max_grad_norm must be None under ZeroRedundancyOptimizer"):
        ZeroRedundancyOptimizer(model.parameters(), fw.optim.AdamW, max_grad_norm=MAX_NORM).step()


def deepspeed_config(stage):
    import deepspeed

    # Its shared-memory collectives take minutes to build, and gloo's serve as well.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": MAX_NORM,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 10_000,
            "allgather_bucket_size": 10_000,
            "stage3_param_persistence_threshold": 0,
            "stage3_max_reuse_distance": 0,
        },
    }


def engine_for(model, stage, **options):
    import deepspeed

    optimizer = fw.optim.AdamW(model.parameters(), **SETTINGS, **options)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=deepspeed_config(stage))[0]


def train_with_deepspeed(model, stage, is_patched_first=True):
    import deepspeed

    engine = engine_for(fw.patch(model) if is_patched_first else model, stage)
    if not is_patched_first:
        fw.patch(model)
    engine.train()
    # DeepSpeed looks for an overflow only in float16, which few CPUs can run and which would hide small errors.
    check_overflow = "_overflow_check_and_loss_scale_update"
    if stage == 3:
        setattr(engine.optimizer, check_overflow, functools.partial(_overflows_in_stage_3, engine.optimizer))
    else:
        engine.optimizer.check_grad_overflow = True
    for loss in losses(engine):
        engine.backward(loss)
        engine.step()
    assert engine.skipped_steps == 1
    with deepspeed.zero.GatheredParameters(list(model.parameters())) if stage == 3 else contextlib.nullcontext():
        return {name: weight.clone() for name, weight in model.named_parameters()}


def _overflows_in_stage_3(optimizer, **options):
    optimizer.check_overflow()
    if optimizer.overflow:
        optimizer._overflow_clean_up(optimizer.loss_scale)
    return optimizer.overflow


def deepspeed_stages_1_and_2():
    for stage in (1, 2):
        check(model := checkpointed(), train_with_deepspeed(model, stage))


def deepspeed_stage_3():
    from deepspeed.utils import set_z3_leaf_modules

    for whole_blocks, is_patched_first in ((False, False), (False, True), (True, True), (True, False)):
        model = checkpointed()
        if whole_blocks:
            set_z3_leaf_modules(model, [type(model.model.layers[0])])
        check(model, train_with_deepspeed(model, 3, is_patched_first), whole_blocks)
        assert not any(weight.numel() for weight in model.model.layers.parameters())


def deepspeed_refusals():
    for stage in (1, 2, 3):
        engine = engine_for(fresh(), stage, max_grad_norm=MAX_NORM)
        engine.backward(next(losses(engine)))
        with pytest.raises(ValueError, match=r"max_grad_norm must be None under DeepSpeed.*gradient_clipping"):
            engine.step()


CASES = {
    "torch": (fsdp1, ddp_and_fsdp2, zero_redundancy_optimizer),
    "deepspeed": (deepspeed_stages_1_and_2, deepspeed_stage_3, deepspeed_refusals),
}

if __name__ == "__main__":
    dist.init_process_group("gloo")
    for case in CASES[sys.argv[1]]:
        case()
        print(f"passed {case.__name__}\n", end="", flush=True)  # One write, which ranks cannot interleave.
    dist.barrier()
    dist.destroy_process_group()
