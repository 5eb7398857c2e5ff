"""sentence-transformers' trainer logs the unpatched run's losses, and reaches its weights."""

import pytest

from tests.stacks.trainer_runs import ARGUMENTS, assert_trains_alike, saved_model, texts

pytestmark = [
    pytest.mark.usefixtures("fresh_accelerate", "fastest"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.xdist_group("datasets"),  # One worker pays for the imports.
]
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("family", "pooling", "loss"),
    [
        ("bert", "mean", "ranking"),
        pytest.param("bert", "cls", "cached", marks=slow),
        pytest.param("roberta", "max", "matryoshka", marks=slow),
        pytest.param("qwen3", "lasttoken", "ranking", marks=slow),
    ],
)
@pytest.mark.parametrize("unpad", [pytest.param(None, marks=slow), True])
def test_trainer(family, pooling, loss, unpad, tmp_path):
    st, datasets = map(pytest.importorskip, ("sentence_transformers", "datasets"))
    from sentence_transformers.sentence_transformer import losses, modules

    folder = saved_model(family, tmp_path / "model")

    def loss_of(model):
        if loss == "cached":  # It embeds without gradients, and again inside backward.
            return losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=2)
        ranking = losses.MultipleNegativesRankingLoss(model)
        # Matryoshka swaps the model's `forward` on every step.
        return losses.MatryoshkaLoss(model, ranking, [32, 8]) if loss == "matryoshka" else ranking

    def make_trainer(patch):
        model = st.SentenceTransformer(modules=[modules.Transformer(folder), modules.Pooling(32, pooling)])
        patch(model, unpad=unpad)
        return st.SentenceTransformerTrainer(
            model,
            st.SentenceTransformerTrainingArguments(tmp_path, **ARGUMENTS),
            datasets.Dataset.from_dict({"anchor": texts(0), "positive": texts(1)}),
            loss=loss_of(model),
        )

    run = assert_trains_alike(make_trainer, in_graph=loss != "cached")
    assert run.was_padded("anchor_attention_mask", "positive_attention_mask")
    assert run.dropped_padding() == bool(unpad)
