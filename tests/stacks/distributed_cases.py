"""Run by `torchrun`: each case trains a patched model across the ranks, and checks it against one plain process."""

import importlib.util
import os
import sys
import tempfile

import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import fusewire as fw
from tests.support import architectures, families, models, padding

DEVICE = "cuda" if torch.cuda.is_available() and os.environ.get("WORLD_SIZE") == "1" else "cpu"
# A large epsilon keeps Adam from turning rounding noise in a gradient of zero into a whole step.
SETTINGS = {"lr": 0.01, "eps": 1e-3}
WHOLE = StateDictOptions(full_state_dict=True)


def fresh(family="llama", device=DEVICE, **config):
    torch.manual_seed(0)
    return models.language_model(family, use_cache=False, **config).to(device)


def train(model, steps, optimizer=None, split=False, autocast=False, device=DEVICE):
    """Each step's loss over the joined batch. Without an `optimizer`, with torch's AdamW and clipping."""
    stepper, losses = optimizer or torch.optim.AdamW(model.parameters(), **SETTINGS), []
    for step in steps:
        ids = torch.randint(99, (4, 9), generator=torch.Generator().manual_seed(step)).to(device)
        ids = ids.chunk(dist.get_world_size())[dist.get_rank()] if split else ids
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        if optimizer is None:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        stepper.step()
        stepper.zero_grad()
        losses.append(loss.detach())
    losses = torch.stack(losses)
    if split:
        dist.all_reduce(losses)
    return losses / (dist.get_world_size() if split else 1)


def ours(model):
    return fw.optim.AdamW(model.parameters(), max_grad_norm=0.5, **SETTINGS)


def assert_trains_like(plain, model, loss_tolerance=1e-5, weight_tolerance=2e-5, autocast=False):
    found = train(model, range(3), ours(model), split=True, autocast=autocast)
    torch.testing.assert_close(found, train(plain, range(3), autocast=autocast), rtol=loss_tolerance, atol=0)
    weights = get_model_state_dict(model, options=WHOLE)
    torch.testing.assert_close(weights, dict(plain.state_dict()), rtol=0, atol=weight_tolerance, check_device=False)
    report = fw.explain(model)
    assert "linear_cross_entropy" in report.fused.values()
    assert not report.stepped_aside, report


def assert_same_gradients(plain, model, batch):
    """Every rank has the same batch."""
    found, expected = (list(models.loss_and_gradients(each, batch).values()) for each in (model, plain))
    found = [value.full_tensor() if isinstance(value, DTensor) else value for value in found]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5)


def sharded(model, *others, **options):
    options["mesh"] = init_device_mesh(DEVICE, (dist.get_world_size(),))
    for module in (*model.model.layers, *others, model):
        fully_shard(module, **options)
    return model


def ddp():
    for family, unused in (("llama", False), ("gpt2", True)):
        model = DistributedDataParallel(fw.patch(fresh(family)), find_unused_parameters=unused)
        assert_trains_like(fresh(family), model)


def ddp_in_16_and_8_bits():
    for precision, tolerance in ((None, 1e-3), ("int8", 5e-3)):
        model = DistributedDataParallel(fw.patch(fresh(), precision=precision, quantize_small=True))
        assert_trains_like(fresh(), model, tolerance, 0.02, autocast=True)


def fsdp_with_tied_embeddings_and_checkpointing():
    model = fw.patch(fresh(tie_word_embeddings=True))
    model.gradient_checkpointing_enable()
    assert_trains_like(fresh(tie_word_embeddings=True), sharded(model))


def fsdp_with_a_head_of_its_own_patched_afterwards():
    model = fresh()
    assert_trains_like(fresh(), fw.patch(sharded(model, model.lm_head)))
    model = fresh()
    assert_trains_like(fresh(), fw.patch(sharded(model, [model.model.norm, model.lm_head])))


def fsdp_in_16_and_8_bits():
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for precision, tolerance in ((None, 2e-3), ("int8", 5e-3)):
        model = sharded(fw.patch(fresh(), precision=precision, quantize_small=True), mp_policy=policy)
        assert_trains_like(fresh(), model, tolerance, 0.03)


def fsdp_with_float16_outputs_and_a_head_of_its_own():
    """The sum of these tokens' losses is beyond float16."""
    ids = torch.randint(99, (2048, 9), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    batch = {"input_ids": ids, "labels": ids, "num_items_in_batch": 2048 * 8}
    plain, model = fresh(num_hidden_layers=1), fw.patch(fresh(num_hidden_layers=1))
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    fully_shard(model.lm_head, mesh=mesh, mp_policy=MixedPrecisionPolicy(output_dtype=torch.float16))
    assert_same_gradients(plain, sharded(model), batch)
    assert not fw.explain(model).stepped_aside


def fsdp_with_offloading():
    policy = CPUOffloadPolicy(pin_memory=DEVICE == "cuda")
    model = sharded(fw.patch(fresh()), offload_policy=policy)
    optimizer, plain = ours(model), fresh()
    torch.testing.assert_close(train(model, range(3), optimizer, split=True), train(plain, range(3)), rtol=1e-5, atol=0)
    for parameter, expected in zip(model.parameters(), plain.parameters(), strict=True):
        assert parameter.to_local().is_cpu
        shard = expected.detach().cpu().chunk(dist.get_world_size())[dist.get_rank()]
        torch.testing.assert_close(parameter.detach().to_local(), shard, rtol=0, atol=2e-5)


def fsdp_with_experts():
    for family in ("qwen3_moe", "llama4_text"):
        model = sharded(fw.patch(fresh(family, **families.EXPERTS[family])))
        assert_trains_like(fresh(family, **families.EXPERTS[family]), model)
        assert models.labels(model)["moe_mlp"] == 2


def fsdp_on_a_4_bit_base():
    """FSDP shards floating-point tensors only, so the 4 bits are stored as such."""
    if importlib.util.find_spec("bitsandbytes") is None:
        return
    storage = {"bnb_4bit_quant_storage": torch.float32, "bnb_4bit_use_double_quant": True}
    options = {
        "quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True, **storage),
        "device_map": DEVICE,
    }

    def loaded():
        with tempfile.TemporaryDirectory() as folder:
            model = fresh(hidden_size=64, intermediate_size=128, head_dim=32)
            model.config.save_pretrained(folder)  # The model's own method would write on one rank only.
            safetensors.torch.save_model(model, f"{folder}/model.safetensors")
            model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)
        return padding.with_lora(model).get_base_model().train()

    plain, model = loaded(), sharded(fw.patch(loaded()))
    assert_same_gradients(plain, model, padding.batch(padding.RIGHT, DEVICE))
    assert models.labels(model)["swiglu_mlp, LoRA, 4-bit"] == 2
    assert not fw.explain(model).stepped_aside, fw.explain(model)


def padded_batches_with_checkpointing():
    for wrap in (DistributedDataParallel, sharded):
        plain, model = fresh(), fw.patch(fresh())
        model.gradient_checkpointing_enable()
        wrapped = wrap(model)
        for rows in (padding.RIGHT, ("1100000", "1111111")):
            assert_same_gradients(plain, wrapped, padding.batch(rows, DEVICE))
            dropped = "".join(rows).count("0")
            assert padding.did(model, "unpad") == f"dropped {dropped} of {len(''.join(rows))} positions"


def fsdp_patched_on_the_meta_device():
    with torch.device("meta"):
        model = sharded(fw.patch(fresh(device="meta")))
    model.to_empty(device=DEVICE)
    model.model.rotary_emb = fresh().model.rotary_emb
    set_model_state_dict(model, fresh().state_dict(), options=WHOLE)
    assert_trains_like(fresh(), model)


def saving_a_checkpoint():
    model = sharded(fw.patch(fresh()))
    train(model, range(2), optimizer := ours(model), split=True)
    dcp.save(
        dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=sys.argv[1]
    )


def tensor_parallelism():
    torch.manual_seed(0)
    plain, block = (models.disturbed(architectures.MlpBlock()).to(DEVICE) for _ in range(2))
    block.load_state_dict(plain.state_dict())
    plan = {
        "norm": SequenceParallel(),
        "mlp.fc1": ColwiseParallel(input_layouts=Shard(1)),
        "mlp.fc2": RowwiseParallel(output_layouts=Shard(1)),
    }
    parallelize_module(fw.patch(block), init_device_mesh(DEVICE, (dist.get_world_size(),)), plan)
    x = torch.randn(2, 6, architectures.WIDTH).to(DEVICE)
    found, expected = block(x.chunk(dist.get_world_size(), 1)[dist.get_rank()]), plain(x)
    torch.testing.assert_close(found, expected.chunk(dist.get_world_size(), 1)[dist.get_rank()])
    for y in (found, expected):
        y.square().sum().backward()
    for parameter, whole in zip(block.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(parameter.grad.full_tensor(), whole.grad, rtol=1e-4, atol=1e-4)
    assert "DTensor" in fw.explain(block).stepped_aside["norm"]


CASES = (
    ddp,
    ddp_in_16_and_8_bits,
    fsdp_with_tied_embeddings_and_checkpointing,
    fsdp_with_a_head_of_its_own_patched_afterwards,
    fsdp_in_16_and_8_bits,
    fsdp_with_float16_outputs_and_a_head_of_its_own,
    fsdp_with_offloading,
    fsdp_with_experts,
    fsdp_on_a_4_bit_base,
    padded_batches_with_checkpointing,
    fsdp_patched_on_the_meta_device,
    saving_a_checkpoint,
    tensor_parallelism,
)

if __name__ == "__main__":
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    for case in CASES:
        case()
        print(f"passed {case.__name__}\n", end="", flush=True)  # One write, which ranks cannot interleave.
    dist.barrier()
    dist.destroy_process_group()
