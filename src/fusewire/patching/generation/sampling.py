"""What transformers' loop for sampling and greedy search will do with the model, as its frame shows."""

from types import FrameType
from typing import Any

from torch import Tensor

from fusewire.patching.match import callers, libraries
from fusewire.runtime import randomness
from fusewire.runtime.host_copy import HostCopy

# These call the user's own function, or the model.
_CALLING = ("PrefixConstrainedLogitsProcessor", "UnbatchedClassifierFreeGuidanceLogitsProcessor")


def _runs(frame: FrameType, name: str) -> bool:
    """Whether the frame is that of this method of transformers' `GenerationMixin`."""
    return frame.f_code.co_name == name and callers.home_of(frame) == "transformers.generation.utils"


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
        for frame in callers.frames():
            if _runs(frame, "_sample"):
                is_known = {"unfinished_sequences", "prefill_consumed"} <= set(frame.f_code.co_varnames)
                return Sampling(frame) if is_known and frame.f_locals["self"] is model else None
        return None

    def why_watched(self) -> str | None:
        """Why anyone could see the cache, or change the model, between two tokens."""
        caller: Any = self._frame.f_back
        if not _runs(caller, "generate"):
            return "a decoding method that is not transformers' own runs its loop, and could read the cache"
        if self._config.return_dict_in_generate or libraries.has_cache(caller.f_locals["kwargs"].values()):
            return "the caller passes its cache, or gets it back through return_dict_in_generate"
        if self._config.is_assistant or self._has_other_ranks:
            return "it assists another model, or keeps in step with other ranks"
        for rule in (*self._rules, *[self._streamer] * (self._streamer is not None)):
            if not libraries.is_from_transformers(rule) or type(rule).__name__ in _CALLING:
                return f"a {type(rule).__name__} runs between its tokens, and might change the model"
        return None

    def stop_one_step_late(self) -> None:
        """The host can then prepare a step while the GPU computes the last. A streamer needs each token at once."""
        now = self._frame.f_locals
        check, most = now.get("stop_check"), now["stopping_criteria"].max_length
        if type(check).__name__ == "StopCheck" and self._streamer is None and most is not None:
            check.__class__ = _LateStopCheck  # The loop's variables cannot be set, but this object is its own.
            _LateStopCheck.__init__(check, most)  # type: ignore[arg-type]

    def state(self) -> tuple[bool, Any]:
        """Whether the prompts are done, and which rows' tokens still count. None stands for all."""
        now = self._frame.f_locals
        return now.get("prefill_consumed", False), now["unfinished_sequences"] if self._pads_ended_rows else None


class _LateStopCheck:
    """Ends the loop one step after its last row has ended, and has that step undone."""

    def __init__(self, most_length: int) -> None:
        self._most_length, self._steps_too_many = most_length, 0
        # After the last step: whether any row went on, and the generator's state.
        self._last: tuple[HostCopy, Tensor] | None = None

    def __call__(self, unfinished: Tensor, tokens: Tensor, length: int) -> bool:
        generator, last = randomness.generator_of(tokens), self._last
        self._last = HostCopy(unfinished.any()), generator.get_state()
        if last is not None and not last[0].get():
            generator.set_state(last[1])
            self._steps_too_many = 1
        return self._steps_too_many > 0 or length >= self._most_length

    def finish(self) -> int:
        return self._steps_too_many
