"""What a training step gained from the patch, what it did not, and what to change for more."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from fusewire.patching.decision import Cause, Outcome, Refusal
from fusewire.patching.state import Options
from fusewire.plan.recompute import Level

_TOPICS = {"unpad": "Padding", "graphs": "Graphs", "recompute": "Recomputation"}
_WAYS_OUT = {
    Cause.MIGHT_BE_READ: "If nobody needs the padded positions, pass unpad=True, or --unpad to fusewire run.",
    Cause.OLD_LIBRARY: "To drop padding, upgrade transformers.",
}
_USUAL_WAY_OUT = "To drop padding, remove what keeps it, or pack the rows so that they have none."


@dataclass(frozen=True)
class Step:
    """What is known of a model's last step. The mappings' keys are module names."""

    options: Options
    has_run: bool
    stacks: Mapping[str, Outcome]
    # What it means if there are none.
    why_no_stacks: Refusal
    fused: dict[str, str]
    left: dict[str, str]
    stepped_aside: dict[str, str]
    # The layers that the patch has given its precision, each with why it ran in 16 bits after all.
    in_8_bits: Mapping[str, str | None]

    def described(self) -> dict[str, str]:
        """By option, what it did."""
        stacks = {name: outcome.described() for name, outcome in self.stacks.items()}
        return {
            option: "; ".join(f"{name}: " * (len(stacks) > 1) + outcome[option] for name, outcome in stacks.items())
            for option in next(iter(stacks.values()), ())
        }


def lines(step: Step, may_be_padded: bool = True) -> list[str]:
    done = [f"{_TOPICS[option]}: {text}" for option, text in step.described().items()]
    if not done:
        why = step.why_no_stacks.reason if step.has_run else "no training step has run yet"
        done = [f"Padding, graphs and recomputation: none, since {why}"]
    kept = _why_padded(step) if may_be_padded and step.stacks else None
    advice = [*([_way_out(kept)] if kept else []), *_idle_options(step), *_suggestions(step)]
    return [*done, f"Fused: {_fused(step)}", *(f"For more: {each}" for each in advice)]


def shortfalls(step: Step, is_padded: bool) -> Iterator[str]:
    """What the caller has reason to expect and did not get, each with its cause and the way out."""
    if is_padded and (kept := _why_padded(step)) is not None:
        # Some reasons end with the same way out.
        yield f"The padding was kept: {kept.reason.partition('; unpad=True')[0]}. {_way_out(kept)}"
    yield from _idle_options(step)


def _way_out(kept: Refusal) -> str:
    return _WAYS_OUT.get(kept.cause, _USUAL_WAY_OUT)


def _idle_options(step: Step) -> Iterator[str]:
    options = step.options
    if options.recompute and step.has_run and not any(outcome.levels for outcome in step.stacks.values()):
        obstacles = (each for outcome in step.stacks.values() for each in (*outcome.obstacles, outcome.why_padded))
        cause = next(filter(None, obstacles), step.why_no_stacks).reason
        yield f'recompute="auto" had no effect: {cause}. Remove that cause, or leave the option out.'
    # With "auto", a batch that fits has no checkpointed block.
    has_offloaded = any(outcome.offloaded for outcome in step.stacks.values())
    if options.offload and step.has_run and not has_offloaded and not options.recompute:
        yield (
            "offload=True had no effect: it moves the inputs of checkpointed blocks from a GPU to the host."
            " Train on a GPU with gradient checkpointing, or leave the option out."
        )
    if step.in_8_bits and all(causes := list(step.in_8_bits.values())):
        yield f'precision="{options.precision}" had no effect: {causes[0]}. Change that, or leave the option out.'
    if options.quantize_small and options.precision is None:
        yield "quantize_small=True had no effect: it applies to 8 bits only. Pass a precision too."


def _why_padded(step: Step) -> Refusal | None:
    """A vision tower has no padding to drop, so one stack that drops it is enough. A language model's comes last."""
    outcomes = list(step.stacks.values())
    if step.options.unpad is False or any(outcome.has_dropped for outcome in outcomes):
        return None
    refusals = [outcome.why_padded for outcome in outcomes if outcome.why_padded] if outcomes else [step.why_no_stacks]
    return max(reversed(refusals), key=lambda refusal: refusal.cause is Cause.MIGHT_BE_READ, default=None)


def _suggestions(step: Step) -> Iterator[str]:
    levels = {level for outcome in step.stacks.values() for level in outcome.levels}
    if step.options.recompute is None and levels - {None, Level.NOTHING}:
        yield 'If there is memory to spare, recompute="auto" keeps the activations that fit.'


def _fused(step: Step) -> str:
    ran = [label for name, label in step.fused.items() if name not in step.stepped_aside]
    counts = Counter(kind for label in ran for kind in label.split(", "))
    counts = sum((outcome.recurrences for outcome in step.stacks.values()), counts)
    text = ", ".join(f"{kind} ×{count}" if count > 1 else kind for kind, count in counts.items()) or "nothing"
    return (
        f"{text}; {len(step.stepped_aside)} of {len(step.fused)} modules stepped aside" if step.stepped_aside else text
    )
