"""The presets that train through TRL, at a tiny size."""

import dataclasses

import pytest
import torch

from fusewire.bench import course, examples, models, runners, training
from fusewire.bench.presets import PRESETS

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.xdist_group("datasets"),  # One worker pays for the imports.
]

CPU = torch.device("cpu")
NARROW = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "vocab_size": 300,
}
FAMILIES = {
    "hybrid": {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "gemma": {
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "global_head_dim": 16,
        "vocab_size_per_layer_input": 300,
        "hidden_size_per_layer_input": 8,
    },
    "experts-lora": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}
FAMILIES["grpo-hybrid"] = FAMILIES["hybrid"]
NAMES = [name for name, recipe in PRESETS.items() if recipe.trainer]


def tiny(name, **more):
    recipe = PRESETS[name]
    settings = {
        "config": recipe.config | NARROW | FAMILIES.get(name, {}),
        "dtype": torch.float32,
        "autocast": None,
        "learning_rate": 1e-2,
        "batch_size": min(recipe.batch_size, 2),
        "accumulation": min(recipe.accumulation, 2),
        "length": 64,
        "median_length": 64 if name == "long" else 20,
        "answer_length": 4,
        "steps": 1,
        "passes": 2,
        "repeats": 1,
    }
    return dataclasses.replace(recipe, **settings | more)


def batches_for(recipe):
    return examples.cut_from([3 + index**2 % 251 for index in range(3 * recipe.length + 5000)], recipe)


def train(recipe, contender="eager", profile=False):
    pytest.importorskip("trl")
    return training.train(contender, recipe, batches_for(recipe), CPU, None, lambda loss: None, profile)


@pytest.fixture
def embedded(monkeypatch):
    """The ids of every forward pass."""
    seen, build = [], models.build

    def watched(recipe, device):
        model = build(recipe, device)
        model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].tolist()))
        return model

    monkeypatch.setattr(models, "build", watched)
    return seen


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow(when=lambda name: name in ("hybrid", "gemma", "grpo-hybrid", "grpo-ragged"))
def test_ours_learns_what_eager_does(name):
    eager, ours = train(tiny(name)), train(tiny(name), "fusewire")
    assert len(ours["losses"]) == len(ours["update_ms"]) == 2
    assert ours["losses"] == pytest.approx(eager["losses"], rel=1e-3, abs=1e-5)
    assert ours["held_out_loss"] == pytest.approx(eager["held_out_loss"], rel=1e-4)
    assert ours["fused_modules"] > eager["fused_modules"] == 0


@pytest.mark.parametrize(
    ("name", "billions", "adapted"),
    [("hybrid", 4.2, 10), ("gemma", 5.1, 7), ("experts-lora", 5.6, 4), ("dpo", 1.7, 7), ("long", 1.7, 7)],
)
@pytest.mark.slow
def test_the_full_model_has_its_size_and_its_warm_up_every_kind_of_block(name, billions, adapted):
    recipe, meta = PRESETS[name], torch.device("meta")
    model = models.build(recipe, meta)
    assert model.num_parameters() / 1e9 == pytest.approx(billions, abs=0.05)
    assert len({path.rpartition(".")[2] for path, _ in model.named_modules()} & set(recipe.lora_targets)) == adapted
    short = models.build(runners.warm_up_of(runners.Comparison(recipe, None, meta, {})).recipe, meta)
    whole, part = ({tuple(p.shape for p in block.parameters()) for block in m.model.layers} for m in (model, short))
    assert part == whole
    assert len(short.model.layers) <= 6


def test_dpo_trains_on_the_rows_that_are_counted_and_profiling_changes_nothing(embedded):
    recipe = tiny("dpo", steps=2)
    found, batches = train(recipe, profile=True), batches_for(recipe)
    # Each update runs the model and then its reference. The two last ones are under the profiler.
    for index, ids in zip([0, 1] * 3, embedded[:12:2], strict=True):
        assert sorted(ids) == sorted(batches(index, CPU)["input_ids"].tolist())
    chosen, rejected = batches.rows(0)[:2]
    assert chosen.prompt == rejected.prompt
    assert chosen.answer != rejected.answer
    assert found["losses"][2] < found["losses"][0]
    assert found["kernel_total_ms"] > 0
    assert found["held_out_loss"] == train(recipe)["held_out_loss"]


def test_dpo_adds_no_end_token_to_rows_that_have_another_models(embedded):
    recipe = tiny("dpo", steps=1, batch_size=1, passes=1, repeats=1)
    rows = [examples.Example([1, 0, 9, *answer], [examples.IGNORED] * 3 + answer) for answer in ([7, 2], [8, 2])]
    training.train("eager", recipe, examples.PaddedBatches(rows, rows, 2), CPU, None, lambda loss: None)
    assert embedded[0] == [row.input_ids for row in rows]


def test_grpo_generates_whole_completions_from_a_cache_and_meets_its_batches_again(embedded):
    recipe = tiny("grpo")
    found, batches = train(recipe), batches_for(recipe)
    prompts = [batches.rows(index)[0].prompt for index in course.updates(recipe)[0]]
    longest = max(map(len, prompts))
    first, second = embedded[:6], embedded[6:12]
    assert [(len(ids), len(ids[0])) for ids in first] == [(4, longest), *[(4, 1)] * 3, *[(2, longest + 4)] * 2]
    assert first[0] == [[0] * (longest - len(prompt)) + prompt for prompt in prompts for _ in range(2)]
    assert [row[:longest] for row in first[4]] == [row[:longest] for row in second[4]]
    assert batches.real_share() == (sum(map(len, prompts)) + 8) / (2 * longest + 8)
    assert found["held_out_loss"] != train(tiny("grpo", learning_rate=0.0))["held_out_loss"]


def test_the_long_row_is_full_and_evaluation_takes_a_short_one():
    recipe = PRESETS["long"]
    batches = batches_for(recipe)
    assert [len(row.input_ids) for row in (*batches.training, *batches.held_out)] == [65536, 2048]
