"""A pytest plugin for `make test-oldest`, which skips the cases that need a later transformers than 5.4."""

import re

import pytest

# By a pattern for the cases' names.
_REASONS = {
    r"(?i)gemma[ _]?4": "it has no Gemma 4",
    r"test_families.*(DiT|Flux)": "this environment has no diffusers",
    r"test_families.*(Qwen3-Next|DeepSeek-V3)|test_models.*-vit\]": "other parts of this family are fused there",
    r"test_double_backward.*ModernBERT": "it cannot switch a ModernBERT to eager attention",
    r"own_recurrence_never_runs.*olmo_hybrid": "its OLMo Hybrid runs its own recurrence",
    r"test_the_cache_that_it_makes_unasked_can_be_used|test_outputs_after_a_small_change_of_the_blocks_raise": (
        "its hybrids keep their padding if they make a cache"
    ),
    r"test_(greedy_tokens|on_the_kernels|a_first_call_in_inference_mode).*(qwen3_5|lfm2)": (
        "its hybrids decode with their own code"
    ),
    r"test_after_a_vision_towers_prefill": "its Qwen2.5-VL decodes with its own code",
}


def pytest_runtest_setup(item):
    for pattern, reason in _REASONS.items():
        if re.search(pattern, item.nodeid):
            pytest.skip(f"transformers 5.4: {reason}")
