"""Run by `torchrun` on two CPU ranks: `Trainer` builds our optimizer itself, under each of its launchers.

The argument is a folder with a saved model.
"""

import os
import sys
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState

import fusewire as fw
from tests.stacks.distributed_cases import SETTINGS
from tests.stacks.launcher_cases import MAX_NORM, deepspeed_config

LAUNCHERS = ("ddp", "fsdp1", "fsdp2", "zero2", "zero3")


def logs(launcher, patched):
    AcceleratorState._reset_state(True)
    options = {}
    if launcher.startswith("fsdp"):
        options = {"fsdp": True, "fsdp_config": {"version": int(launcher[-1]), "sync_module_states": False}}
    elif launcher.startswith("zero"):
        options = {"deepspeed": deepspeed_config(int(launcher[-1]))}
    arguments = transformers.TrainingArguments(
        sys.argv[1],
        per_device_train_batch_size=2,
        max_steps=4,
        max_grad_norm=MAX_NORM,
        logging_steps=1,
        save_strategy="no",
        dataloader_pin_memory=False,
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    ids = torch.randint(20, (16, 9), generator=torch.Generator().manual_seed(1))
    # After ZeRO-3's arguments, the weights are loaded straight into their shards.
    model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
    assert (model.lm_head.weight.numel() == 0) == (launcher == "zero3")
    trainer = transformers.Trainer(
        fw.patch(model) if patched else model,
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in ids],
        optimizer_cls_and_kwargs=(fw.optim.AdamW if patched else torch.optim.AdamW, dict(SETTINGS)),
    )
    trainer.train()
    assert trainer.accelerator.num_processes == 2
    assert trainer.is_fsdp_enabled == launcher.startswith("fsdp")
    assert trainer.is_deepspeed_enabled == launcher.startswith("zero")
    assert not patched or "" not in fw.explain(trainer.model).stepped_aside
    return [(entry["loss"], entry["grad_norm"]) for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    # accelerate offers FSDP and DeepSpeed to accelerators only, so it is told that these ranks are GPUs on the CPU.
    with (
        mock.patch.object(PartialState, "_prepare_backend", return_value=("gloo", DistributedType.MULTI_GPU)),
        mock.patch.object(PartialState, "set_device", lambda state: setattr(state, "device", torch.device("cpu"))),
        mock.patch.dict(os.environ, ACCELERATE_BYPASS_DEVICE_MAP="true"),
    ):
        with mock.patch.dict(os.environ):
            expected = logs("ddp", patched=False)
        assert len(expected) == 4
        for launcher in LAUNCHERS:
            with mock.patch.dict(os.environ):
                torch.testing.assert_close(logs(launcher, patched=True), expected, rtol=1e-4, atol=0)
            print(f"passed {launcher}\n", end="", flush=True)
    dist.barrier()
    dist.destroy_process_group()
