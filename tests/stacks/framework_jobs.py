"""One tiny fine-tuning job, as each framework's command line is told it."""

import json
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

import transformers

from fusewire.bench import stand_ins
from tests.stacks.trainer_runs import texts
from tests.support import models, padding

STEPS = 4
# Nothing is downloaded, and nothing is reported to anyone.
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "CUDA_VISIBLE_DEVICES": ""}
# Plain SGD passes a wrong gradient on to the later losses, where Adam would hide a wrong scale.
_TRAINING = {"max_steps": STEPS, "learning_rate": 0.5, "logging_steps": 1, "save_steps": STEPS, "seed": 1}
_TRAINER = _TRAINING | {
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 1,
    "optim": "sgd",
    "lr_scheduler_type": "constant",
    "bf16": False,
    "fp16": False,
    "use_cpu": True,
    "report_to": "none",
}


class Job(NamedTuple):
    folder: Path
    adapters: bool

    @classmethod
    def saved_in(cls, folder, adapters):
        tokenizer = stand_ins.byte_tokenizer()
        tokenizer.save_pretrained(folder / "model")
        transformers.set_seed(0)
        model = models.language_model("llama", vocab_size=len(tokenizer), initializer_range=0.2)
        model.save_pretrained(folder / "model")
        padding.with_lora(model, task_type="CAUSAL_LM").save_pretrained(folder / "adapters")
        pairs = list(zip(texts(0, end=" "), texts(1), strict=True))
        for name, fields in {"completions": ("prompt", "completion"), "alpaca": ("instruction", "output")}.items():
            (folder / name).mkdir()
            lines = [json.dumps(dict(zip(fields, pair, strict=True))) for pair in pairs]
            (folder / name / "train.jsonl").write_text("\n".join(lines))
        return cls(folder, adapters)

    @property
    def environment(self):
        inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        return inherited | OFFLINE | dict.fromkeys(("HF_HOME", "MODELSCOPE_CACHE"), str(self.folder / "cache"))

    def run(self, programs, *command):
        """`programs` is an environment's folder of them. Returns all that the command printed."""
        environment = self.environment | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(command, cwd=self.folder, env=environment, text=True, timeout=900, **streams)
        assert done.returncode == 0, done.stdout[-8000:]
        return done.stdout

    def logged(self, output, name="loss"):
        state = next((self.folder / output).rglob(f"checkpoint-{STEPS}/trainer_state.json"))
        return [entry[name] for entry in json.loads(state.read_text())["log_history"] if name in entry]

    def _config(self, output, settings):
        """JSON is YAML too."""
        path = self.folder / f"{output}.yaml"
        path.write_text(json.dumps(settings | {"output_dir": str(self.folder / output)}))
        return str(path)

    def trl(self, output):
        settings = {"model_name_or_path": str(self.folder / "model"), "dataset_name": str(self.folder / "completions")}
        return "trl", "sft", "--config", self._config(output, _TRAINER | settings | {"use_peft": self.adapters})

    def llamafactory(self, output):
        table = {"tiny": {"file_name": "train.jsonl", "columns": {"prompt": "instruction", "response": "output"}}}
        (self.folder / "alpaca" / "dataset_info.json").write_text(json.dumps(table))
        settings = {"model_name_or_path": "model", "dataset_dir": "alpaca", "dataset": "tiny", "template": "default"}
        settings |= {"stage": "sft", "do_train": True, "finetuning_type": "lora" if self.adapters else "full"}
        return "llamafactory-cli", "train", self._config(output, _TRAINER | settings)

    def swift(self, output):
        settings = {"model": "model", "model_type": "llama", "template": "default", "dataset": "alpaca/train.jsonl"}
        settings |= {"tuner_type": "lora" if self.adapters else "full", "torch_dtype": "float32"}
        # Our dropout would draw other masks, and checking the model would ask its hub.
        settings |= {"lora_dropout": 0, "check_model": False}
        return "swift", "sft", self._config(output, _TRAINER | settings)

    def axolotl(self, output, **more):
        settings = {"base_model": "model", "datasets": [{"path": "alpaca/train.jsonl", "type": "alpaca"}]}
        settings |= {"micro_batch_size": 4, "gradient_accumulation_steps": 1, "sequence_len": 512}
        settings |= {"optimizer": "sgd", "lr_scheduler": "constant", "warmup_steps": 0, "gradient_checkpointing": True}
        settings |= {
            "bf16": False,
            "fp16": False,
            "float32": True,
            "attn_implementation": "sdpa",
            "dataset_num_proc": 1,
        }
        if self.adapters:
            # It would draw new adapters before it sets the seed.
            settings |= {"adapter": "lora", "lora_model_dir": "adapters"}
        return "axolotl", "train", self._config(output, _TRAINING | settings | more)
