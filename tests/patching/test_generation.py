"""A patched model's `generate` decodes from graphs, and gives the unpatched model's tokens."""

import copy
import threading
from unittest import mock

import pytest
import tokenizers
import torch
import transformers

import fusewire as fw
from fusewire.patching.generation import memories, rollout
from fusewire.quant import wide
from fusewire.runtime import graphs
from tests.support import families, padding, replaying
from tests.support.replaying import DEVICE, replays  # noqa: F401

pytestmark = pytest.mark.usefixtures("replays")
LEFT = ("111111111", "000000111", "011111111")
GREEDY = {"max_new_tokens": 7, "do_sample": False, "pad_token_id": 0, "eos_token_id": None}
REPLAYED = "replayed 6 steps"


def pair(family="qwen3", lora=None, **settings):
    model = families.language_model(family, **settings)
    model = model if lora is None else padding.with_lora(model, **lora)
    return padding.twins(model.eval(), DEVICE)


def prompts(rows=LEFT):
    return {name: value for name, value in padding.batch(rows, DEVICE).items() if name != "labels"}


def assert_same_tokens(both, inputs=None, outcome=REPLAYED, **options):
    inputs, results = inputs or prompts(), []
    for model in both:
        torch.manual_seed(0)
        results.append(model.generate(**inputs, **GREEDY | options))
    assert torch.equal(*[getattr(result, "sequences", result) for result in results])
    assert outcome in fw.explain(both[0]).last_generation
    return results[0]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {"lora": {}}),
        ("mistral", {"sliding_window": 5}),
        ("gemma2", {}),
        ("gemma4_text", {"num_kv_shared_layers": 0}),
        ("gpt2", {}),
        ("phi3", {"lora": {}}),
        ("gpt_oss", {}),
        ("qwen3_5_moe_text", {}),
        ("lfm2", {}),
    ],
)
def test_greedy_tokens(family, settings):
    both = pair(family, **settings)
    assert_same_tokens(both)
    assert_same_tokens(both, {"input_ids": prompts()["input_ids"][:1]})


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text"])
@pytest.mark.slow(when=lambda family: family != "qwen3_5_text")
def test_on_the_kernels(family, triton_backend):
    with triton_backend.proves_kernels_ran():
        assert_same_tokens(pair(family, lora={}), outcome="replayed 2 steps", max_new_tokens=3)
    assert {"thin_sums", "thin_results", "attend_to_cache"} <= set(triton_backend.triton_kernels)


def test_sampling_draws_the_same_tokens_in_training_mode():
    both = [model.train() for model in pair(lora={})]
    assert_same_tokens(both, do_sample=True, temperature=1.5, top_k=20, repetition_penalty=1.2, num_return_sequences=2)


def test_the_head_multiplies_all_rows_at_once():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        model = pair(lora={})[0]
        model.generate(**prompts(), **GREEDY)
    classes = model.config.vocab_size
    batched = [event for event in profile.events() if event.name == "aten::bmm" and classes in event.input_shapes[1]]
    assert len(batched) <= 1  # That of the prompts.
    assert REPLAYED in fw.explain(model).last_generation


def test_experts_whose_implementation_generate_has_switched():
    """transformers does that on a GPU."""
    assert_same_tokens(pair("gpt_oss", experts_implementation="batched_mm"))


def test_the_room_for_keys_grows(monkeypatch):
    monkeypatch.setattr(memories, "_FIRST_ROOM", 2)
    assert_same_tokens(pair(), outcome="replayed 10 steps", max_new_tokens=11)


def test_rows_that_have_ended_read_no_keys():
    both, inputs, active = pair(), prompts(), []
    ends = both[1].generate(**inputs, **GREEDY)[1, 10].item()
    step = rollout.Decoder.step

    def watched(decoder, hidden, tables, slots):
        active.append(slots[2].tolist())
        return step(decoder, hidden, tables, slots)

    with mock.patch.object(rollout.Decoder, "step", watched):
        tokens = assert_same_tokens(both, inputs, outcome="replayed", eos_token_id=ends)
    assert tokens[1, -1] == 0
    assert active[-1][1] == 0


@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.parametrize("last", [1, 2, 5, 6])
@pytest.mark.slow(when=lambda last, do_sample: not do_sample and last != 2)
def test_the_step_after_the_last_row_has_ended_leaves_no_trace(last, do_sample):
    both, inputs, draws = pair(), prompts(), []
    torch.manual_seed(0)
    tokens = both[1].generate(**inputs, **GREEDY | {"do_sample": do_sample})
    for model in both:
        torch.manual_seed(0)
        ended = model.generate(
            **inputs, **GREEDY | {"do_sample": do_sample, "eos_token_id": tokens[:, 9 + last].tolist()}
        )
        draws.append((ended.tolist(), torch.rand(1, device=DEVICE).item()))
    assert draws[0] == draws[1]
    steps = len(draws[0][0][0]) - 10
    if hasattr(transformers.generation.utils, "StopCheck") and 0 < steps < 6:
        assert fw.explain(both[0]).last_generation == f"replayed {steps + 1} steps"


def test_a_change_between_two_calls_counts():
    both = pair(lora={})
    before = assert_same_tokens(both, inputs := prompts())
    for model in both:
        for name, weight in model.named_parameters():
            weight.data *= -2 if "lora_B" in name else 1
    assert not torch.equal(before, assert_same_tokens(both, inputs))
    with both[0].disable_adapter(), both[1].disable_adapter():
        assert_same_tokens(both, inputs)
    for model in both:
        model.to(torch.float64).to(torch.float32)
    assert_same_tokens(both, inputs)


def test_training_and_generation_take_turns_without_new_captures():
    patched, _ = pair(lora={}, use_cache=False)
    patched.to(replaying.DTYPE).train()
    inputs, batch, captures = prompts(), replaying.batch(), []
    for _ in range(4):
        pool = rollout.capture.Pool
        with mock.patch.object(pool, "capture", autospec=True, side_effect=pool.capture) as capture:
            patched.generate(**inputs, **GREEDY, use_cache=True)
            patched(**batch).loss.backward()
        captures.append(capture.call_count)
    assert captures == [1, 1, 0, 0]
    assert padding.did(patched, "graphs") == replaying.REPLAYED
    held = [movable for group in replaying.graphs_of(patched).decoding._movables.values() for movable in group]
    assert held
    assert not any(hasattr(movable, "tensor") for movable in held)


class Halving(transformers.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores / 2


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "not beams"),
        ({"return_dict_in_generate": True, "output_scores": True}, "gets it back"),
        ({"logits_processor": [Halving()]}, "a Halving runs between its tokens"),
        ({"use_cache": False}, "no step"),
    ],
)
def test_what_it_cannot_serve_runs_the_models_own_code(options, reason):
    assert_same_tokens(pair(), outcome=reason, **options)


def assert_a_callers_cache_is_filled(both):
    inputs, caches = prompts(), [transformers.DynamicCache() for _ in both]
    name = "cache" if "cache" in both[1](inputs["input_ids"]) else "past_key_values"
    for model, cache in zip(both, caches, strict=True):
        model.generate(**inputs, **GREEDY, **{name: cache})
    torch.testing.assert_close(*[cache.layers[1].keys for cache in caches], rtol=1e-4, atol=1e-4)


def test_padding_in_the_middle_a_callers_cache_and_hooks():
    assert_same_tokens(both := pair(), prompts(("110111", "111111")), "elsewhere than on the left")
    assert_a_callers_cache_is_filled(both)
    for model in both:
        model.model.layers[1].mlp.register_forward_hook(lambda module, args, output: -output)
    assert_same_tokens(both, outcome="has a hook")


def test_the_shared_keys_of_gemma_4():
    assert_same_tokens(pair("gemma4_text"), outcome="the model's own code")


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
def test_a_hybrids_tokens_whichever_code_decodes(family):
    assert_same_tokens(pair(family), outcome="")


def test_a_callers_cache_is_filled_where_transformers_does_not_mark_it():
    """Older releases do not set `_is_user_defined`."""
    both, unmarked = pair(), property(lambda cache: False, lambda cache, value: None)
    with mock.patch.object(transformers.DynamicCache, "_is_user_defined", unmarked, create=True):
        assert_a_callers_cache_is_filled(both)
    assert "the caller passes its cache" in fw.explain(both[0]).last_generation


def test_a_decoding_method_of_the_users_own_may_read_the_cache():
    lengths = []

    def decode(model, input_ids, logits_processor, stopping_criteria, generation_config, **inputs):
        cache = inputs.get("cache", inputs.get("past_key_values"))
        tokens = model._sample(input_ids, logits_processor, stopping_criteria, generation_config, **inputs)
        lengths.append(cache.layers[1].keys.shape[2])
        return tokens

    assert_same_tokens(pair(), outcome="the model's own code", custom_generate=decode)
    assert lengths == [15, 15]


def test_the_prompts_padding_is_dropped():
    (patched, _), rows = pair(), []
    product = wide.product
    with mock.patch.object(wide, "product", lambda x, *rest, **more: rows.append(len(x)) or product(x, *rest, **more)):
        patched.generate(**prompts(("1" * 200, "1".rjust(200, "0"), "1".rjust(200, "0"))), **GREEDY)
    assert 202 <= max(rows) <= 256


def test_after_a_vision_towers_prefill():
    model, inputs = families.FAMILIES["Qwen2.5-VL"]()
    del inputs["labels"]
    inputs = {name: value.to(DEVICE) for name, value in inputs.items()}
    assert_same_tokens(padding.twins(model.eval(), DEVICE), inputs)


def test_an_interrupt_a_copy_and_a_second_thread():
    both, inputs = pair(), prompts()
    with (
        mock.patch.object(memories.Memories, "note_step", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        both[0].generate(**inputs, **GREEDY)
    expected, found = assert_same_tokens((copy.deepcopy(both[0]), both[1]), inputs), []
    note_step = memories.Memories.note_step

    def with_another_thread(own):
        if not found:
            thread = threading.Thread(target=lambda: found.append(both[0].generate(**inputs, **GREEDY)))
            thread.start()
            thread.join()
        note_step(own)

    with mock.patch.object(memories.Memories, "note_step", with_another_thread):
        assert_same_tokens(both, inputs)
    assert torch.equal(found[0], expected)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_text"])
def test_a_first_call_in_inference_mode_does_not_spoil_the_plans_of_other_models(family):
    with torch.inference_mode():
        assert_same_tokens(pair(family), outcome="")
    assert_same_tokens(pair(family))


def test_a_call_in_inference_mode_and_then_one_outside():
    both = pair()
    with torch.inference_mode():
        assert_same_tokens(both)
    assert_same_tokens(both)


def test_a_hook_on_the_model_that_changes_it_between_tokens():
    both = pair(lora={})
    for model in both:
        calls = []

        def switch_off(module, args, output, model=model, calls=calls):
            calls.append(1)
            if len(calls) == 3:
                model.base_model.disable_adapter_layers()

        model.get_base_model().register_forward_hook(switch_off)
    assert_same_tokens(both, outcome="")


def test_a_hook_on_the_model_that_edits_the_mask():
    def hide_the_start(module, args, kwargs):
        if (mask := kwargs["attention_mask"].clone()).shape[1] > 10:
            mask[:, :8] = 0
        return args, kwargs | {"attention_mask": mask}

    both = pair()
    for model in both:
        model.register_forward_pre_hook(hide_the_start, with_kwargs=True)
    assert_same_tokens(both, outcome="")


def test_a_stop_string_without_eos_beside_a_processor_that_names_one():
    both, inputs = pair(), prompts()
    vocabulary = {chr(0x4E00 + i): i for i in range(both[1].config.vocab_size)}
    words = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary | {c: 200 + i for i, c in enumerate("abcdef")}, []))
    words.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    stop = chr(0x4E00 + both[1].generate(**inputs, **GREEDY)[1, 10].item())
    rules = [transformers.MinLengthLogitsProcessor(1, eos_token_id=1)]
    assert_same_tokens(both, inputs, "", stop_strings=[stop], tokenizer=tokenizer, logits_processor=rules)


def test_ctrl_c_in_a_replay_whose_traceback_is_kept_as_in_a_notebook():
    both = pair()
    assert_same_tokens(both)
    with mock.patch.object(graphs, "_copies", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt) as kept:
        both[0].generate(**prompts(), **GREEDY)
    assert_same_tokens(both)
    del kept


def test_phi3_past_its_short_context_says_that_its_own_code_took_over():
    half = pair("phi3")[1].model.layers[0].self_attn.head_dim // 2
    rope = {"rope_type": "longrope", "short_factor": [1.0] * half, "long_factor": [4.0] * half, "rope_theta": 100.0}
    sizes = {"original_max_position_embeddings": 11}
    both = pair("phi3", max_position_embeddings=64, rope_parameters=rope | sizes, **sizes)
    assert_same_tokens(both, outcome="")
    said = fw.explain(both[0]).last_generation
    assert said == REPLAYED or "own code" in said
