"""What transformers' loop for sampling and greedy search will do with the model, as its frame shows."""

import sys
from types import FrameType
from typing import Any

from fusewire.patching.match import libraries

# These call the user's own function, or the model.
_CALLING = ("PrefixConstrainedLogitsProcessor", "UnbatchedClassifierFreeGuidanceLogitsProcessor")


class Sampling:
    """One run of that loop, which calls the model once for the prompts and then once for each token."""

    def __init__(self, frame: FrameType) -> None:
        self._frame, given = frame, frame.f_locals
        self._config, self._streamer = given["generation_config"], given["streamer"]
        self._rules = [*given["logits_processor"], *given["stopping_criteria"]]
        self._pads_ended_rows = any(hasattr(rule, "eos_token_id") for rule in given["stopping_criteria"])
        self._has_other_ranks = given["synced_gpus"]

    @staticmethod
    def of_caller(model: Any) -> "Sampling | None":
        frame: Any = sys._getframe(1)
        while frame is not None:
            if frame.f_code.co_name == "_sample" and frame.f_globals.get("__name__") == "transformers.generation.utils":
                is_known = {"unfinished_sequences", "prefill_consumed"} <= set(frame.f_code.co_varnames)
                return Sampling(frame) if is_known and frame.f_locals["self"] is model else None
            frame = frame.f_back
        return None

    def why_watched(self, cache: Any) -> str | None:
        """Why anyone could see the cache, or change the model, between two tokens."""
        if self._config.return_dict_in_generate or getattr(cache, "_is_user_defined", False):
            return "the caller passes its cache, or gets it back through return_dict_in_generate"
        if self._config.is_assistant or self._has_other_ranks:
            return "it assists another model, or keeps in step with other ranks"
        for rule in (*self._rules, *[self._streamer] * (self._streamer is not None)):
            if not libraries.is_from_transformers(rule) or type(rule).__name__ in _CALLING:
                return f"a {type(rule).__name__} runs between its tokens, and might change the model"
        return None

    def state(self) -> tuple[bool, Any]:
        """Whether the prompts are done, and which rows' tokens still count. None stands for all."""
        now = self._frame.f_locals
        return now.get("prefill_consumed", False), now["unfinished_sequences"] if self._pads_ended_rows else None
