"""One call of `generate`. The model's own code reads the prompts, and a `Decoder` then takes its blocks' place."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fusewire.patching import planned, state, unpadding
from fusewire.patching.decision import Refusal
from fusewire.patching.generation.decoder import BlockCall, Decoder, Refused, Resources, outside_inference_mode
from fusewire.patching.generation.memories import Memories, why_not_taken
from fusewire.patching.generation.sampling import Sampling
from fusewire.patching.match import libraries, sharding, tokenwise
from fusewire.patching.match.blocks import kind_of
from fusewire.patching.match.loop import loop_of
from fusewire.patching.stack_batch import is_plain_batch
from fusewire.patching.stack_blocks import Blocks, is_unobserved
from fusewire.plan import limits, segment
from fusewire.runtime import backends, capture, scopes

_UNUSED = "no step of generation reached the model's blocks"
# A launch, and then a capture.
_WARM_UP_STEPS = 2


class Rollout:
    """In a step, it stands where a `StackCall` would, and gets the calls of the blocks."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self.refusal = model, _UNUSED
        self._sampling: Sampling | None = None
        self._owner: Any = None
        self._decoder: Decoder | None = None
        self._memories: Memories | None = None
        self._resources: Resources | None = None
        self.places: dict[nn.Module, int] = {}
        self._calls: list[tuple[Any, tuple[Any, ...], dict[str, Any]]] = []
        self.replays, self._has_new_cache = 0, False

    @property
    def is_decoding(self) -> bool:
        """Whether only transformers' own code runs from now on, so that the model cannot change."""
        return self._decoder is not None

    def described(self) -> str:
        if self._memories is None:
            return f"the model's own code: {self.refusal}"
        if self._has_new_cache:
            return f"replayed {self.replays} steps, and then the model's own code: it has replaced its cache"
        if self.replays == self._memories.tokens:
            return f"replayed {self.replays} steps"
        assert self._resources is not None
        return f"replayed {self.replays} of {self._memories.tokens} steps: {self._resources.graphs.refusal}"

    def end(self) -> None:
        if self._memories is not None:
            self._memories.release()
        if self._resources is not None and self._resources.user.get("rollout") is self:
            self._resources.user.clear()
        self._decoder = self._sampling = None

    def run(self, owner: Any, fusion: Any, usual: Callable[[], Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """A call of a stack of blocks. `usual` runs it as if there were no `generate` around it."""
        cache = next((value for value in kwargs.values() if libraries.is_cache(type(value))), None)
        if cache is not None and self._owner is None:
            self._owner, self._cache, self._blocks = owner, cache, fusion.blocks
            self.refusal = self._why_not(owner, fusion, cache) or _UNUSED
        self._has_new_cache |= self.is_decoding and owner is self._owner and cache is not self._cache
        if self._sampling is None or owner is not self._owner or cache is not self._cache:
            return usual()
        is_step, self._is_active = self._sampling.state()
        if not is_step:
            prefill = unpadding.Scoring(self._model, None, {}, unpadding.autograd_modes(), read=_last, is_prefill=True)
            return scopes.with_attribute(unpadding.current, "scoring", prefill, usual)
        self._mask, self._calls = kwargs.get("attention_mask"), []
        if self._decoder is not None and kwargs.get("position_ids") is not None:
            kwargs = kwargs | {"attention_mask": None}  # Making the blocks' masks would wait for the GPU.
        forward = functools.partial(type(owner).forward, owner, *args, **kwargs)
        in_16_bits = functools.partial(scopes.with_attribute, segment.mode, "quantizes", False, forward)
        return scopes.with_attribute(planned.current, "stack", self, in_16_bits)

    def _why_not(self, owner: Any, fusion: Any, cache: Any) -> str | None:
        blocks: Blocks = fusion.blocks
        like = next(blocks.modules[0].parameters())
        if not state.of(owner).options.graphs:
            return "graphs=False"
        if not limits.can_decode(like) or backends.choose(like) == "reference" or capture.why_impossible():
            return "it decodes from graphs only on a GPU from Ampere on, with torch's own caching allocator"
        if (sampling := Sampling.of_caller(self._model)) is None:
            return "only sampling and greedy search are served, and not beams or an assistant"
        if type(cache).__name__ != "DynamicCache" or cache.offloading or not libraries.generates_with_a_cache(owner):
            return "it is no causal language model with transformers' default cache"
        if any(map(sharding.moves_weights, blocks.modules)) or not all(map(is_unobserved, blocks.modules)):
            return "a block has a hook, or FSDP or ZeRO-3 moves its weights"
        if any(sharding.has_users_hooks(module, libraries.is_harmless) for module in self._model.modules()):
            return "a module has a hook, which might change the model between two tokens"
        if (loop := loop_of(owner)) is None or not loop.calls_all_in_a_row(owner, blocks.modules):
            return "the loop over its blocks does more than hand each one's result to the next"
        reason = sampling.why_watched() or fusion.why_watched()
        if reason := reason or tokenwise.why_not(self._model, owner, blocks.modules, libraries.is_harmless):
            return reason
        if fusion.decoding.user.setdefault("rollout", self) is not self:
            return "another thread is generating"
        self._sampling, self._resources = sampling, fusion.decoding
        self.places = {block: place for place, block in enumerate(blocks.modules)}
        return None

    def call(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._calls.append((block, args, kwargs))
        if len(self._calls) < len(self.places):
            return args[0]
        calls, self._calls = self._calls, []
        if self._decoder is None:
            try:
                with outside_inference_mode():
                    self._begin(calls)
            except Refused as reason:
                self.refusal, self._sampling = str(reason), None
                return _as_usual(calls)
        assert self._decoder is not None
        assert self._memories is not None
        self._memories.make_room(self._is_active)
        y, is_replayed = self._decoder.step(calls[0][1][0], self._tables(self._decoder, calls), self._memories.slots)
        self._memories.note_step()
        self.replays += is_replayed
        return y

    def _tables(self, decoder: Decoder, calls: list[Any]) -> list[Tensor]:
        given = {place: self._planned[place].whole.fetch_given(*calls[place]) for place in dict(decoder.sources)}
        return [given[place].tables[index] for place, index in decoder.sources]

    def _begin(self, calls: list[Any]) -> None:
        checked, hidden, cache = set[Any](), calls[0][1][0], self._cache
        if not is_plain_batch(hidden) or hidden.shape[1] != 1 or len(cache.layers) < len(calls):
            raise Refused("its hidden states are not a plain batch of one token in each row")
        self._planned: list[Any] = [self._blocks.planned(block, kind_of(*rest), checked) for block, *rest in calls]
        for place, each in enumerate(self._planned):
            if (refusal := each if isinstance(each, Refusal) else each.refusal) is not None:
                raise Refused(refusal.reason)
            if each.whole.traits.reads_shared or any(
                vars(m).get("layer_idx") not in (None, place) for m in each.block.modules()
            ):
                raise Refused("its blocks share keys, or number the cache's layers in a way of their own")
        given = [each.whole.fetch_given(*call) for each, call in zip(self._planned, calls, strict=True)]
        if any(each.cache is not cache for each in given):
            raise Refused("its blocks are not given the cache, as under gradient checkpointing")
        assert self._resources is not None
        decoder = Decoder(self._owner, list(map(BlockCall, self._planned, given)), self._resources)
        length, counts = self._prompts(len(hidden))
        for layer, needs, memory in zip(cache.layers, decoder.needs, decoder.memories, strict=False):
            if (reason := why_not_taken(layer, needs, len(hidden), length, memory.window)) is not None:
                raise Refused(reason)
        self._warm_up(decoder, hidden, self._tables(decoder, calls))
        memories = self._memories = Memories(decoder.memories, decoder.needs, counts, hidden.device)
        memories.take_over(cache.layers)
        vars(cache)["get_seq_length"] = lambda *arguments, **keywords: length + memories.tokens
        assert self._sampling is not None
        self._sampling.stop_one_step_late()
        self._decoder = decoder

    def _prompts(self, rows: int) -> tuple[int, Tensor]:
        """Their padded length, and each one's own."""
        if self._mask is None:
            return (length := self._cache.get_seq_length()), torch.full((rows,), length, device="cpu")
        mask = self._mask.cpu() if type(self._mask) is Tensor and self._mask.shape[:-1] == (rows,) else None
        if mask is None:
            raise Refused("its language model is given a mask that is not [batch, length]")
        if not mask[:, -1].all() or not torch.equal(mask, mask.bool().cummax(1).values.to(mask.dtype)):
            raise Refused("its prompts have padding elsewhere than on the left")
        return mask.shape[1] - 1, mask[:, :-1].long().sum(1)

    def _warm_up(self, decoder: Decoder, hidden: Tensor, tables: list[Tensor]) -> None:
        """Compile and capture on zeros, so that every real step is a replay. It draws no number that counts."""
        zeros = Memories(
            decoder.memories, decoder.needs, torch.zeros(len(hidden), dtype=torch.long, device="cpu"), hidden.device
        )
        zeros.fill_with_zeros()
        try:
            with torch.random.fork_rng([hidden.device] * hidden.is_cuda):
                decoder.rehearse(hidden, tables, zeros.slots)
                any(decoder.step(hidden, tables, zeros.slots)[1] for _ in range(_WARM_UP_STEPS))
        finally:
            zeros.release()


def _last(hidden: Tensor) -> Tensor:
    return (torch.arange(hidden.shape[1], device=hidden.device) == hidden.shape[1] - 1).expand(hidden.shape[:2])


def _as_usual(calls: list[Any]) -> Tensor:
    hidden = calls[0][1][0]
    for block, args, kwargs in calls:
        hidden = state.of(block).fusions["forward"].run_as_usual(block, hidden, *args[1:], **kwargs)
    return hidden
