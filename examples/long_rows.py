"""Train LoRA adapters on rows of many thousand tokens, with the blocks' inputs in host memory."""

import argparse
import tempfile

import torch
from corpus import documented
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

import fusewire as fw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="Qwen/Qwen3-0.6B")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--length", type=int, default=32768, help="the most tokens in a row")
options = parser.parse_args()

entries = [f"{name} does this: {text}" for name, text in documented(200)]
rows = [{"text": "\n".join(entries[start::2])} for start in range(2)]
train, held_out = Dataset.from_list(rows[:1]), Dataset.from_list(rows[1:])

on_gpu = torch.cuda.is_available()
model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16 if on_gpu else torch.float32)
fw.patch(model, offload=on_gpu)

with tempfile.TemporaryDirectory() as folder:
    config = SFTConfig(
        folder,
        max_length=options.length,
        max_steps=options.steps,
        per_device_train_batch_size=1,
        learning_rate=3e-4,
        bf16=on_gpu,
        use_cpu=not on_gpu,
        save_strategy="no",
        report_to="none",
    )
    adapters = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    trainer = SFTTrainer(model, config, train_dataset=train, eval_dataset=held_out, peft_config=adapters)
    trainer.train()
    print(fw.explain(trainer.model))
    with trainer.model.disable_adapter():
        before = trainer.evaluate()["eval_loss"]
    print(f"loss {before:.3f} -> {trainer.evaluate()['eval_loss']:.3f}")
