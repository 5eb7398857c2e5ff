"""Train LoRA adapters on a base in bitsandbytes' 4 bits, with TRL's SFTTrainer."""

import argparse
import tempfile

import torch
from corpus import documented
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer

import fusewire as fw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--words", type=int, default=200, help="the most in a completion")
parser.add_argument("--batch", type=int, default=8)
options = parser.parse_args()

rows = [{"prompt": f"{name} does this:", "completion": f" {text}"} for name, text in documented(options.words)]
train, held_out = Dataset.from_list(rows[8:]), Dataset.from_list(rows[:8])

on_gpu = torch.cuda.is_available()
dtype = torch.bfloat16 if on_gpu else torch.float32
nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype, quantization_config=nf4)
fw.patch(model)

with tempfile.TemporaryDirectory() as folder:
    config = SFTConfig(
        folder,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch,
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
