"""The watchers use private functions of torch. Both they and their fallbacks must notice every change."""

import pytest
import torch

from fusewire.ops.multi_tensor import watchers


@pytest.fixture(params=["native", "fallback"], autouse=True)
def _route(request, monkeypatch):
    confirms, answers = watchers._confirms, []

    def recorded(check):
        answers.append(request.param == "native" and confirms(check))
        return answers[-1]

    monkeypatch.setattr(watchers, "_confirms", recorded)
    yield
    # Only CUDA builds of torch compare addresses natively.
    expected = request.param == "native" and ("memory" not in request.node.name or torch.backends.cuda.is_built())
    assert any(answers) == expected


def test_moved_memory_is_noticed():
    tensors = [torch.zeros(3), torch.zeros(0), torch.zeros(2)]
    unchanged = watchers.watch_addresses(tensors)
    assert unchanged(tensors)
    tensors[2].data = tensors[2].clone()
    assert not unchanged(tensors)


def test_other_forms_are_noticed():
    x = torch.zeros(3, 3)
    same = watchers.watch_forms([x, x.clone()])
    assert same([x, torch.ones(3, 3)])
    assert not any(same([x, other]) for other in (x.T, x[:2], x.half(), x.to_sparse(), torch.nn.Parameter(x)))
    assert not same([x, torch._neg_view(x)])
    assert not same([x, 1.0])
    assert not same([x])
