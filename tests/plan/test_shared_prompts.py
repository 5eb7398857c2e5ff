"""Rows that begin alike compute that beginning once, with the unpatched model's results."""

import copy
import random

import peft
import pytest
import torch
import transformers

import fusewire as fw
from fusewire.plan import limits, memory_plan, prefixes, recompute
from fusewire.plan.sequence_step import SequenceStep
from tests.support import families, models, padding, replaying
from tests.support.padding import did, twins
from tests.support.replaying import replays  # noqa: F401

slow = pytest.mark.slow
SHARES = "repeats of a shared prompt"
# The prompt of each row, as its length and its number, and the length of its answer.
PAIRS = [((20, 0), 5), ((13, 1), 2), ((20, 0), 3), ((13, 1), 7)]


@pytest.fixture(autouse=True)
def small_batches_share(monkeypatch):
    """A GPU rounds to more tokens than these batches have."""
    monkeypatch.setattr(limits, "_GPU_MULTIPLE", 8)


def answered(rows=PAIRS, device="cpu", pads_left=False):
    """Every real token is a label, in the prompts too. A prompt and an answer each begin with their own number."""
    prompts = {prompt: [2 + prompt[1], *torch.randint(2, 99, (prompt[0] - 1,)).tolist()] for prompt, _ in rows}
    longest = max(length for length, _ in prompts)
    texts = [
        [0] * (longest - prompt[0]) * pads_left + prompts[prompt] + [2 + row, *torch.randint(2, 99, (n - 1,)).tolist()]
        for row, (prompt, n) in enumerate(rows)
    ]
    return of_texts(texts, device)


def of_texts(texts, device="cpu"):
    """Token 0 is padding."""
    ids = torch.tensor([text + [0] * (max(map(len, texts)) - len(text)) for text in texts], device=device)
    mask = (ids != 0).long()
    labels = ids.masked_fill(mask * mask.roll(1, 1) == 0, -100)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def pair(family="llama", device="cpu", lora=None, checkpoints=False, options=(), **config):
    model = families.language_model(family, **{"use_cache": False} | config)
    if checkpoints:
        model.gradient_checkpointing_enable()
    return twins(model if lora is None else padding.with_lora(model, **lora), device, **dict(options))


def assert_close(found, expected):
    """A shared token's gradient is summed in another order, so small entries are judged beside the others."""
    assert [value is None for value in found.values()] == [value is None for value in expected.values()]
    for name, value in expected.items():
        assert value is None or (found[name] - value).norm() <= 2e-4 * value.norm() + 1e-6, name


def assert_same_step(patched, plain, inputs, shares=True):
    assert_close(*(models.loss_and_gradients(model, inputs) for model in (patched, plain)))
    assert (SHARES in did(patched, "unpad")) == shares, did(patched, "unpad")


@pytest.mark.slow(when=lambda interpreted: interpreted)
def test_a_prompt_is_computed_once_on_every_back_end(backend):
    (patched, plain), inputs = pair(device=backend.device), answered(device=backend.device)
    assert_same_step(patched, plain, inputs)
    assert did(patched, "unpad") == f"dropped 50 of 100 positions, 33 of them {SHARES}"


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
@pytest.mark.slow(when=lambda family, interpreted: interpreted or family != "llama")
def test_in_16_bits_with_the_kernels_that_mix_tokens(family, kernels):
    kernels.require(torch.float16)
    model = models.language_model(family, use_cache=False, head_dim=64, **families.SETTINGS.get(family, {}))
    model.gradient_checkpointing_enable()
    (patched, plain), inputs = twins(model.half(), kernels.device), answered(device=kernels.device)
    exact = copy.deepcopy(plain).float()
    found, eager, truth = (padding.flat(models.loss_and_gradients(m, inputs)) for m in (patched, plain, exact))
    assert (found - truth).norm() <= 2 * (eager - truth).norm()
    assert SHARES in did(patched, "unpad")


FAMILIES = ["gemma4_text"]
OTHERS = ["gpt2", "qwen3_5_moe_text", "qwen3", "gemma2", "gpt_oss", "lfm2", "qwen3_next", "granite", "mixtral", "phi3"]


@pytest.mark.parametrize("family", [*FAMILIES, *[pytest.param(family, marks=slow) for family in OTHERS]])
def test_windows_experts_and_recurrences(family, fastest):
    patched, plain = pair(family, fastest.device, checkpoints=True)
    for pads_left in (False, True):
        assert_same_step(patched, plain, answered(device=fastest.device, pads_left=pads_left))
        assert "apart" not in did(patched, "unpad")


@pytest.mark.parametrize("attention", [pytest.param("eager", marks=slow), "flash_attention_2"])
def test_other_attentions(attention, fastest):
    patched, plain = pair("mistral", fastest.device, sliding_window=6, attn_implementation="eager")
    patched.config._attn_implementation = attention
    assert_same_step(patched, plain, answered(device=fastest.device, pads_left=True))


@slow
def test_an_adapter_that_runs_its_own_code(fastest):
    patched, plain = pair(device=fastest.device, lora={"use_dora": True})
    assert_same_step(patched, plain, answered(device=fastest.device))


def forest(generator):
    """Each row is new, or continues any part of an earlier one. Padding may lie anywhere."""
    texts = [[generator.randint(1, 98) for _ in range(generator.randint(2, 30))]]
    for _ in range(generator.choice([1, 3, 5, 20])):
        earlier = generator.choice(texts)
        start = earlier[: generator.choice([0, len(earlier), generator.randint(0, len(earlier))])]
        own = [generator.choice([0, 1, 2, generator.randint(1, 98)]) for _ in range(generator.randint(0, 8))]
        texts.append((start or [0] * generator.randint(0, 6)) + own)
    generator.shuffle(texts)
    return texts


def test_any_forest_of_prefixes(fastest, monkeypatch):
    monkeypatch.setattr(limits, "shared_sizes", lambda distinct, real, *_: (distinct + 3, real + 5))
    (patched, plain), generator = pair(device=fastest.device), random.Random(0)
    for _ in range(16):
        inputs = of_texts(texts := forest(generator), fastest.device)
        inputs["labels"][:, 0] = -100
        assert_close(*(models.loss_and_gradients(model, inputs) for model in (patched, plain)))
        distinct = {tuple(text[: end + 1]) for text in texts for end, token in enumerate(text) if token}
        if not inputs["attention_mask"].all() and len(texts) <= 16:
            positions = inputs["input_ids"].numel()
            assert did(patched, "unpad").startswith(f"dropped {positions - len(distinct)} of {positions} positions")


def test_more_copies_than_one_sum_takes_are_split():
    ids = torch.ones(40, 3, dtype=torch.long)
    sharing = prefixes.of_tokens(ids, ids > 0).sharing([3] * 40, 16, 128, ids.device)
    assert (sharing.distinct, sharing.copies.shape) == (9, (16, 16))
    assert sorted(sharing.copies[sharing.copies >= 0].tolist()) == list(range(120))


@pytest.mark.parametrize("level", recompute.Level, ids=lambda level: level.name)
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
@pytest.mark.slow(when=lambda family, level: (family, level) != ("llama", recompute.Level.PRODUCTS))
def test_at_every_level_of_recomputation(family, level, replays, monkeypatch):  # noqa: F811
    monkeypatch.setattr(memory_plan, "levels_within", lambda budget, offloads: [level] * len(budget.kept))
    patched, plain = pair(family, replaying.DEVICE, lora={}, options={"recompute": "auto"})
    assert_same_step(patched, plain, answered(device=replaying.DEVICE))


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_one_graph_serves_other_forests(family, replays):  # noqa: F811
    model = models.language_model(family, use_cache=False, head_dim=64, **families.SETTINGS.get(family, {}))
    model = model.to(replaying.DEVICE, replaying.DTYPE)
    exact = copy.deepcopy(model).float()
    patched, plain = twins(model, replaying.DEVICE)
    others = [((21, 0), 4), ((21, 0), 5), ((12, 1), 6), ((12, 1), 3)]
    for rows in (PAIRS, PAIRS, others, others[::-1]):
        inputs = answered(rows, replaying.DEVICE, pads_left=rows is others)
        found, eager, truth = (padding.flat(models.loss_and_gradients(m, inputs)) for m in (patched, plain, exact))
        assert (found - truth).norm() <= 2 * (eager - truth).norm() + 1e-4 * truth.norm()
        assert SHARES in did(patched, "unpad")
        assert rows is PAIRS or did(patched, "graphs") == replaying.REPLAYED


@pytest.mark.parametrize("is_training", [True, False])
def test_a_pass_without_gradients(is_training, fastest, monkeypatch):
    """Dropout is no obstacle while it is inactive."""
    both, calls = pair(device=fastest.device, attention_dropout=0.0 if is_training else 0.5), []
    inputs, forward = answered(device=fastest.device), SequenceStep.forward
    monkeypatch.setattr(SequenceStep, "forward", lambda *arguments: calls.append(1) or forward(*arguments))
    with torch.no_grad():
        torch.testing.assert_close(*(model.train(is_training)(**inputs).loss for model in both))
    assert len(calls) >= 2


def test_late_logits_the_cache_and_the_routers_have_every_position(fastest):
    settings = {"use_cache": True, "output_router_logits": True, "router_aux_loss_coef": 1.0}
    (patched, plain), inputs = pair("qwen3_moe", fastest.device, **settings), answered(device=fastest.device)
    assert_same_step(patched, plain, inputs)
    found, expected = (model(**inputs) for model in (patched, plain))
    assert SHARES in did(patched, "unpad")
    for read in (lambda y: y.logits, lambda y: y.router_logits[1], lambda y: y.past_key_values.layers[1].keys):
        torch.testing.assert_close(read(found) + 0, read(expected), rtol=1e-4, atol=1e-4)


def test_a_second_derivative(fastest):
    def penalty_gradients(model):
        hidden = model.model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"])
        weights = dict(model.model.named_parameters())
        loss = hidden[0][inputs["attention_mask"].bool()].sin().mean()
        first = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
        second = torch.autograd.grad(sum(x.square().sum() for x in first), list(weights.values()))
        return dict(zip(weights, second, strict=True))

    inputs = answered(device=fastest.device)
    patched, plain = pair(device=fastest.device, options={"unpad": True})
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = penalty_gradients(plain)
    assert_close(penalty_gradients(patched), expected)
    assert SHARES in did(patched, "unpad")


@pytest.mark.parametrize(
    "settings",
    [
        {"attention_dropout": 0.1},
        {"family": "gpt2", "resid_pdrop": 0.1},
        {"lora": {"lora_dropout": 0.1}},
        pytest.param({"lora": {"lora_dropout": 0.1, "use_dora": True}}, marks=slow),
        pytest.param({"family": "mixtral", "router_jitter_noise": 0.1}, marks=slow),
    ],
    ids=str,
)
def test_dropout_keeps_the_rows_apart(settings):
    patched, _ = pair(**settings)
    patched(**answered()).loss.backward()
    assert did(patched, "unpad").startswith("dropped 17 of 100 positions; rows that begin alike were computed apart")
    assert "has dropout" in did(patched, "unpad")


def test_noise_on_the_embeddings_keeps_the_rows_apart():
    patched, _ = pair("gpt2", embd_pdrop=0.1)
    patched(**answered()).loss.backward()
    assert did(patched, "unpad").endswith("apart: their embeddings or positions differ")


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_other_positions_keep_the_rows_apart(family):
    """Learned positions that start out equal still get gradients of their own."""
    (patched, plain), inputs = pair(family), answered()
    for model in (patched, plain) if family == "gpt2" else ():
        model.transformer.wpe.weight.data.zero_()
    positions = torch.arange(25).expand(4, -1)
    assert_same_step(patched, plain, inputs | {"position_ids": positions})
    assert_same_step(patched, plain, inputs | {"position_ids": positions * torch.arange(1, 5)[:, None]}, shares=False)


def test_whoever_sees_the_embeddings_gets_each_rows_gradient():
    def given(model):
        embeddings = model.model.embed_tokens(inputs["input_ids"]).detach().requires_grad_()
        model(**inputs | {"input_ids": None, "inputs_embeds": embeddings}).loss.backward()
        return embeddings.grad

    def hooked(model):
        seen = []
        with model.model.embed_tokens.register_forward_hook(lambda _, __, y: seen.append(y) or y.retain_grad()):
            model(**inputs).loss.backward()
        return seen[0].grad

    (patched, plain), inputs = pair(), answered()
    for gradient in (given, hooked):
        torch.testing.assert_close(gradient(patched), gradient(plain))
    assert did(patched, "unpad").endswith("apart: model.embed_tokens has a hook")


@slow
def test_a_child_that_mixes_tokens_with_its_own_code_keeps_the_rows_apart():
    patched, plain = pair("deepseek_v3")
    assert_same_step(patched, plain, answered(), shares=False)


def test_an_encoder_shares_nothing():
    patched, plain = twins(models.language_model("bert"))
    assert_same_step(patched, plain, answered(), shares=False)


def test_a_later_block_that_looks_ahead_ends_the_sharing():
    kinds = {"layer_types": ["full_attention", "sliding_attention"] * 2, "use_sliding_window": True}
    patched, plain = pair("qwen3", num_hidden_layers=4, **kinds, options={"unpad": True})
    inputs = answered()
    is_real = inputs["attention_mask"].bool()
    both_ways = (is_real[:, None] & is_real[..., None])[:, None]
    masks = {"full_attention": both_ways.tril(), "sliding_attention": both_ways}
    assert_same_step(patched, plain, inputs | {"attention_mask": masks})
    assert "from one block on" in did(patched, "unpad")


@slow
def test_text_shares_in_a_model_with_a_vision_tower_and_images_do_not():
    patched, plain = twins(families.FAMILIES["Qwen2.5-VL"]()[0])
    prompt = [5, 96, 98, 98, 98, 98, *range(7, 27)]
    inputs = of_texts([[*prompt[6:], 30], [*prompt[6:], 31, 32]]) | {"use_cache": False}
    assert_same_step(patched, plain, inputs)
    inputs |= of_texts([[*prompt, 30], [*prompt, 31, 32]])
    inputs |= {"pixel_values": torch.randn(32, 24), "image_grid_thw": torch.tensor([[1, 4, 4]] * 2)}
    assert_same_step(patched, plain, inputs | {"mm_token_type_ids": (inputs["input_ids"] == 98).int()}, shares=False)


@pytest.mark.parametrize(
    ("rows", "options"),
    [([((3, 0), 22), ((3, 0), 9)], {}), ([((20, 0), 5)] * 2, {}), (PAIRS, {"unpad": False})],
    ids=["too little", "no padding", "unpad=False"],
)
def test_what_is_left_alone(rows, options):
    patched, plain = pair(options=options)
    assert_same_step(patched, plain, answered(rows), shares=False)
    assert "apart" not in did(patched, "unpad")


def test_a_batch_that_shares_nothing_is_read_once(monkeypatch):
    patched, reads = fw.patch(families.language_model("llama", use_cache=False)), []
    monkeypatch.setattr(prefixes.Prefixes, "agreement", lambda *_: reads.append("agreement"))
    monkeypatch.setattr(torch.Tensor, "cpu", lambda x: reads.append(x.shape[1:]) or x)
    patched(**padding.of_lengths(30, 20, 25))
    assert reads.count((3, 30)) == 1
    assert "agreement" not in reads


def test_dropout_of_a_new_adapter_before_the_blocks_keeps_the_rows_apart():
    settings = {"embedding_size": 16, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    settings |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "intermediate_size": 32}
    config = transformers.ElectraConfig(vocab_size=99, is_decoder=True, use_cache=False, **settings)
    adapter = peft.LoraConfig(target_modules=["embeddings_project"], lora_dropout=0.5)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_config(config), adapter).train()
    found = []
    for each in padding.twins(model):
        torch.manual_seed(1)
        found.append(models.loss_and_gradients(each, answered()))
    torch.testing.assert_close(*found, rtol=1e-3, atol=5e-5)
