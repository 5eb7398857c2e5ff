"""Parameters and gradients for optimizer tests."""

import torch

# Less than a chunk, none, a scalar, a chunk and a bit, and several whole blocks.
SHAPES = ((7, 3), (0,), (), (8200,), (128, 128))


def parameters(device, dtype=torch.float32, shapes=SHAPES):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]


def give_gradients(params, seed, scale=1.0):
    generator = torch.Generator().manual_seed(seed)
    for param in params:
        param.grad = (torch.randn(param.shape, generator=generator) * scale).to(param)


def snapshot(optimizer):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return [tensor.detach().clone() for param in params for tensor in (param, *optimizer.state.get(param, {}).values())]


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
