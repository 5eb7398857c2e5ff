"""What the trainer that is calling a model will read of its outputs. Trainers do not say, but their frames show it."""

import sys
from collections.abc import Iterator
from types import FrameType

# These hand a call on, and its result back, without reading it.
_PASSING = ("torch.", "accelerate.", "deepspeed.", "peft.", "fusewire.patching.", "fusewire.runtime.", "transformers.")
_TRAINER = "transformers.trainer"
_LOSS_ONLY = "prediction_loss_only"


def frames() -> Iterator[FrameType]:
    """From the innermost outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def home_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def passes_on(frame: FrameType) -> bool:
    return home_of(frame).startswith(_PASSING)


def trainer_keeps_logits() -> bool:
    """Whether this is a trainer's evaluation for `compute_metrics` or `predict`."""
    step = next((frame for frame in frames() if frame.f_code.co_name == "prediction_step"), None)
    return step is not None and not step.f_locals.get(_LOSS_ONLY, True)


def only_loss_is_read() -> bool:
    """Whether this is an evaluation by `Trainer`'s own code alone, which throws the logits away."""
    for frame in frames():
        if not passes_on(frame):
            break
        if (home_of(frame), frame.f_code.co_name) == (_TRAINER, "prediction_step"):
            return bool(frame.f_locals.get(_LOSS_ONLY))
    return False
