"""The cases that `make test-gpu` runs.

Nearly all of their time goes to compiling, so a case belongs here if it reaches a new path with few new kernels.
"""

import fnmatch
from pathlib import Path
from typing import NamedTuple

TESTS = Path(__file__).parents[1]
# The run that takes the paths of the GPU at hand. The others have the names in `gpus.OLDER`.
REAL = "real"
_REAL, _TO_86, _ALL, _OLDER = (REAL,), (REAL, "sm_86"), (REAL, "sm_86", "sm_75"), ("sm_86", "sm_75")

# For each file: patterns for what follows "test_" in a case's name, with the runs that take those cases.
_CHOICE = {
    "amp/test_functional.py": {"*": _REAL},
    "amp/test_scaler.py": {"a_cuda_graph_replays_through_an_overflow[*]": _REAL},
    "contract/test_values.py": {
        "ordinary_shapes[*-(40, 768)-bfloat16-*norm*]": _REAL,
        "ordinary_shapes[*-(40, 768)-bfloat16-linear_cross_entropy*]": _REAL,
        "ordinary_shapes[*-(3, 8, 40)-float16-layer_norm.channels]": _REAL,
        "ordinary_shapes[*-(40, 768)-float32-gelu_mlp]": _TO_86,
        "ordinary_shapes[*-(40, 768)-float16-*_mlp]": _OLDER,
        "ordinary_shapes[*-(40, 768)-float16-*norm]": _OLDER,
        "ordinary_shapes[*-(40, 768)-float16-linear*]": _OLDER,
        "ordinary_shapes[*-(40, 768)-float16-swiglu_mlp.int8]": _OLDER,
        "any_width[*-(3, 50257)-layer_norm]": _ALL,
        "any_width[*-(3, 50257)-linear_cross_entropy]": _ALL,
    },
    "kernels/cuda/test_operators.py": {
        "values_over_ragged_tiles[contiguous-*]": _REAL,
        "many_tiles_for_each_block_give_the_same_bits_every_time[swiglu_mlp]": _REAL,
        "without_nvrtc_triton_multiplies[gelu_mlp]": _REAL,
        "without_nvrtc_triton_multiplies[moe_mlp]": _REAL,
    },
    "kernels/cuda/test_products.py": {
        "a_residual_is_added_in_its_own_dtype[*-None]": _REAL,
        "a_sum_over_rows_in_float32[*]": _REAL,
        "a_model_whose_every_product_pays[llama]": _REAL,
        "each_*": _REAL,
        "fp8_results_*": _REAL,
    },
    "kernels/triton/test_attention.py": {
        "ragged_sequences[torch.bfloat16-1-1-128-*]": _REAL,
        "a_value_that_is_not_finite_*": _REAL,
        "wide_heads_windows_caps_and_sinks[this GPU-torch.bfloat16-*]": _REAL,
        "a_graph_gives_the_same_bits_*": _REAL,
        "a_padded_batch_in_a_patched_model[*-llama-{'head_dim': 64}-True]": _REAL,
    },
    "kernels/triton/test_decoding.py": {"*[*-torch.bfloat16]": _TO_86, "a_convolution_*[torch.bfloat16]": _TO_86},
    "kernels/triton/test_gates.py": {"ordinary_shapes[*-float16]": _ALL},
    "ops/test_conv.py": {"packed_sequences_with_states[*-4-silu]": _ALL, "a_graph_is_replayed_*": _REAL},
    "ops/test_delta_rule.py": {"ragged_sequences_with_states[*bfloat16*]": _ALL, "a_graph_is_replayed_*": _REAL},
    "ops/test_moe.py": {
        "any_routing[*]": _ALL,
        "in_8_bits_each_expert_is_a_layer[*-fp8-all]": _REAL,
        "in_8_bits_each_expert_is_a_layer[*-int8]": _TO_86,
        "torchs_grouped_kernel_gets_layouts_that_it_takes": _REAL,
    },
    "ops/test_norm.py": {"channels_that_backward_holds_in_registers[96]": _REAL},
    "optim/test_adamw.py": {"clipping_is_folded_in[*]": _ALL, "stable_adamw_*": _REAL},
    "optim/test_clipping.py": {"as_torch[*]": _REAL},
    "patching/test_evaluation.py": {"the_loss_and_then_the_logits[llama]": _REAL, "graphs_of_*[full]": _REAL},
    "patching/test_experts.py": {"padded_rows_checkpointing_and_the_routers_loss[*-qwen3_moe]": _REAL},
    "patching/test_generation.py": {
        "greedy_tokens[qwen3*]": _REAL,
        "greedy_tokens[gpt_oss-*]": _REAL,
        "the_head_*": _REAL,
        "the_room_*": _REAL,
        "the_step_after_*[2-*]": _REAL,
        "rows_that_have_ended_*": _REAL,
        "a_change_*": _REAL,
        "training_and_generation_*": _TO_86,
    },
    "patching/test_modulation.py": {"a_scale_and_a_shift_for_each_sample[*-RMSNorm-*]": _REAL},
    "patching/test_verdict.py": {"looking_at_the_mask_does_not_wait_for_the_gpu": _REAL},
    "plan/test_attention_kinds.py": {"flash_attentions_packed_row[True]": _REAL},
    "plan/test_attention_step.py": {"flash_attention_takes_*": _REAL, "the_back_ends_own_kernels*": _TO_86},
    "plan/test_autocast.py": {"weights_norms_and_gradients[gpt2-gradient-None]": _ALL},
    "plan/test_four_bit.py": {
        "one_pass_gives_what_two_would[*-nf4-True-None]": _TO_86,
        "the_adapters_gradients[*-llama-options0]": _REAL,
        "in_16_bits_the_error_is_at_most_twice_eager[False]": _REAL,
        "in_16_bits_the_error_is_at_most_twice_eager[True]": _ALL,
        "graphs_and_recomputation[*]": _REAL,
        "only_one_product_*": _REAL,
        "a_checkpointed_block_*": _REAL,
    },
    "plan/test_graph_safety.py": {"*": _REAL},
    "plan/test_graphs.py": {"*": _TO_86},
    "plan/test_lora.py": {
        "the_products_through_a_dropout_keep_the_tolerance_rule[*-300-600-16]": _ALL,
        "one_pass_gives_both_gradients_through_the_second_matrix[*-300-600-16]": _REAL,
        "each_adapter_has_a_mask_of_its_own_in_both_directions[*]": _REAL,
        "scales_and_ranks[*]": _REAL,
        "float32_adapters_on_a_16_bit_base[*]": _ALL,
        "a_reference_pass_*": _REAL,
    },
    "plan/test_offload.py": {
        "the_unpatched_gradients[llama]": _REAL,
        "with_dropout_*": _TO_86,
        "long_full_rows_*": _REAL,
        "each_input_*": _REAL,
        "save_on_cpu_*[None-*]": _REAL,
        "transformers_offloaded_*": _REAL,
        "blocks_that_run_as_usual_*": _REAL,
        "on_a_gpu_*": _REAL,
    },
    "plan/test_mixed_blocks.py": {
        "they_are_replayed[*]": _TO_86,
        "under_autocast_*": _REAL,
        "under_autocast_*[qwen3_5_text]": _OLDER,
        "a_mixer_gets_*[bloom-*]": _REAL,
    },
    "plan/test_recompute.py": {
        "*": _REAL,
        "every_level_gives_the_same_gradients[lora-None-*]": _OLDER,
        "auto_fits_wherever_*": _OLDER,
    },
    "plan/test_recurrences.py": {"packed_sequences_*[qwen3_5_text-True]": _REAL},
    "plan/test_second_passes.py": {"another_flash_attention_*": _REAL},
    "plan/test_shared_prompts.py": {
        "in_16_bits_*[*-llama]": _ALL,
        "one_graph_serves_other_forests[llama]": _TO_86,
        "one_graph_serves_other_forests[qwen3_5_text]": _REAL,
        "any_forest_of_prefixes": _REAL,
    },
    "plan/test_spans.py": {"*": _REAL},
    "plan/test_tiles.py": {
        "they_give_*[lora]": _REAL,
        "in_16_and_8_bits_*[llama-*]": _REAL,
        "in_16_*[lora-None]": _ALL,
    },
    "plan/test_unpadding.py": {
        "padding_anywhere_in_a_row[llama-*]": _ALL,
        "padding_anywhere_in_a_row[bert-*]": _REAL,
        "the_products_see_only_the_real_tokens_on_every_back_end[*]": _REAL,
        "under_autocast_the_error_is_at_most_twice_eager[*]": _REAL,
        "under_autocast_the_error_is_at_most_twice_eager[mistral-*]": _OLDER,
        "packed_rows_*": _ALL,
        "the_gather_writes_zeros_where_there_is_no_row[(37,)]": _REAL,
        "a_prefix_mask_*": _REAL,
        "a_label_predicted_from_padding_keeps_it[*]": _REAL,
        "the_cache_that_a_model_makes_unasked_*": _REAL,
        "true_always_drops_and_false_never": _REAL,
        "the_loss_skips_rows_without_a_label[*]": _REAL,
    },
    "runtime/test_launch.py": {"later_calls_*": _REAL, "a_segment_starts_compiling_*": _REAL},
    "stacks/test_compile.py": {"a_whole_step_replays_in_a_cuda_graph[llama-None]": _REAL},
    "stacks/test_evaluate.py": {"the_loss_alone_and_then_predictions[bf16]": _REAL, "it_needs_no_more_memory_*": _REAL},
    "stacks/test_trainers.py": {"trainer[bf16]": _REAL, "accelerate[fp16]": _ALL},
    "stacks/test_trl.py": {
        "sft_in_its_default_mixed_precision[*]": _REAL,
        "dpo[by the trainer]": _REAL,
        "dpo_computes_each_prompt_once[by the trainer]": _REAL,
        "grpo[None]": _REAL,
        "its_head_*[DPO]": _REAL,
        "activation_offloading_*[SFT]": _REAL,
    },
    "stacks/test_trl_scoring.py": {"reward_modelling[full]": _REAL, "distillation[full]": _REAL},
}
# These files have cases that take long however much is compiled, and that must not be the last to start.
_EARLY = ("plan/test_graph_safety.py", "stacks/test_trl.py")


class Line(NamedTuple):
    file: str
    pattern: str

    def __str__(self):
        return f"tests/{self.file}::test_{self.pattern}"

    def matches(self, item):
        """Only `*` is special, since names are full of brackets."""
        pattern = "test_" + self.pattern.replace("[", "[[]")
        return item.path == TESTS / self.file and fnmatch.fnmatchcase(item.name, pattern)


def lines(run):
    return [Line(file, pattern) for file, chosen in _CHOICE.items() for pattern, runs in chosen.items() if run in runs]


def files(run):
    """A file that is gone is left out, so that the rest still runs. Its lines are then reported as unmatched."""
    return sorted({path for line in lines(run) if (path := TESTS / line.file).exists()})


def choose(run, items):
    """The chosen cases in their order, and the lines that match none.

    A line's cases share their kernels. They are spread over the run, so that two workers seldom compile the same one.
    """
    places, unmatched = {}, []
    for line in lines(run):
        matching = list(filter(line.matches, items))
        if not matching:
            unmatched.append(line)
        for index, item in enumerate(matching):
            places.setdefault(item, index / len(matching) * (0.5 if line.file in _EARLY else 1))
    return sorted(places, key=places.get), unmatched
