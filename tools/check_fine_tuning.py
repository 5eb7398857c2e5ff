"""Fine-tune a pretrained model on padded batches: unpatched with two seeds, and patched with the first of them."""

import random
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

import fusewire as fw

sys.path.append(str(Path(__file__).resolve().parent.parent / "examples"))
from corpus import documented

MODEL, STEPS, ROWS, WORDS, HELD_OUT = "distilbert/distilgpt2", 300, 4, 30, 64
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def held_out_losses(rows: list[dict], collate: DataCollatorForSeq2Seq, seed: int, patched: bool) -> list[float]:
    """Before and after. The seed draws the adapters, the batches and the dropout masks."""
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(DEVICE)
    model.gradient_checkpointing_enable()
    adapters = LoraConfig(r=16, lora_alpha=32, lora_dropout=0.05, target_modules="all-linear", fan_in_fan_out=True)
    model = get_peft_model(model, adapters)
    if patched:
        fw.patch(model)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-4)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, STEPS)

    @torch.no_grad()
    def held_out_loss() -> float:
        return model.eval()(**collate(rows[:HELD_OUT]).to(DEVICE)).loss.item()

    before, sampler = held_out_loss(), random.Random(seed)
    model.train()
    for _ in range(STEPS):
        model(**collate(sampler.sample(rows[HELD_OUT:], ROWS)).to(DEVICE)).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    if patched:
        print(fw.explain(model).last_step)
    return [before, held_out_loss()]


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    rows = []
    for name, text in documented(WORDS):
        prompt, completion = tokenizer.encode(f"{name} does this:"), tokenizer.encode(f" {text}")
        rows.append({"input_ids": prompt + completion, "labels": [-100] * len(prompt) + completion})
    finals = []
    for seed, patched in ((0, True), (0, False), (1, False)):
        before, after = held_out_losses(rows, DataCollatorForSeq2Seq(tokenizer), seed, patched)
        print(f"{'patched' if patched else 'unpatched'}, seed {seed}: {before:.4f} -> {after:.4f}", flush=True)
        finals.append(after)
    ours, theirs, other_seed = finals
    if abs(ours - theirs) > abs(other_seed - theirs):
        sys.exit("The patched run differs by more than another seed does.")


if __name__ == "__main__":
    main()
