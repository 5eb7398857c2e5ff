"""Every operator refuses a bad tensor by name, before any launch."""

import pytest
import torch

from tests.support.contract import SHAPE, every_spec

FAULTS = {
    "shape": (ValueError, lambda tensor: tensor.new_zeros((*tensor.shape[:-1], tensor.shape[-1] + 1, 2))),
    "dtype": (TypeError, lambda tensor: tensor.detach().long()),
    "device": (ValueError, lambda tensor: tensor.to("meta")),
    "sparse": (TypeError, lambda tensor: tensor.detach().to_sparse()),
    "type": (TypeError, lambda tensor: [1.0]),
}


@every_spec
@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_tensor_is_named(spec, fault, backend):
    inputs = spec.build(SHAPE, torch.float32, backend.device)
    error, spoil = FAULTS[fault]
    # The first tensor sets the shape and the device, so it cannot be wrong about them.
    for name in list(inputs)[0 if fault in ("dtype", "sparse") else 1 :]:
        with pytest.raises(error, match=rf"^{name} must .*, got "):
            spec.fused(**inputs | {name: spoil(inputs[name])})
    assert not backend.launches
