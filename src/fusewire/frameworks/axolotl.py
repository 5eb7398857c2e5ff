"""A plugin for axolotl. It is loaded for every job, and acts only if the config says `fusewire: true`."""

from typing import Any, Literal

from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel, model_validator

from fusewire.frameworks.taking import take

# Unless the config names one, axolotl switches them all on. They replace the forwards that we fuse.
_LORA_KERNELS = ("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel", "lora_embedding_kernel")
_OPTIONS = {f"fusewire_{name}": name for name in ("precision", "recompute", "offload", "unpad")}


class FusewireArgs(BaseModel):
    """The keys that the plugin adds to axolotl's config."""

    fusewire: bool | None = None
    fusewire_precision: Literal["int8", "fp8", "fp8-all"] | None = None
    fusewire_recompute: Literal["auto"] | None = None
    fusewire_offload: bool | None = None
    fusewire_unpad: bool | None = None

    @model_validator(mode="after")
    def check_fusewire_is_on(self) -> "FusewireArgs":
        if self.fusewire is None and (given := [key for key in _OPTIONS if getattr(self, key) is not None]):
            raise ValueError(f"{given[0]} has no effect without `fusewire: true`")
        return self


class FusewirePlugin(BasePlugin):
    def get_input_args(self) -> str:
        return f"{__name__}.{FusewireArgs.__name__}"

    def register(self, cfg: dict[str, Any]) -> None:
        if cfg.get("fusewire") and all(cfg.get(key) is None for key in _LORA_KERNELS):
            cfg.update(dict.fromkeys(_LORA_KERNELS, False))

    def post_trainer_create(self, cfg: dict[str, Any], trainer: Any) -> None:
        if cfg.get("fusewire"):
            take(trainer.model, {name: cfg[key] for key, name in _OPTIONS.items() if cfg.get(key) is not None})
