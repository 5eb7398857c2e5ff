"""One thing to measure."""

import math
from dataclasses import dataclass

import torch

from fusewire.bench.catalog import all_specs
from fusewire.bench.errors import UsageError
from fusewire.bench.spec import Input, Shape, Spec

MOST_ELEMENTS = 2**33


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Case:
    """An operator at one shape. For matrix products the shape ends with the features projected to."""

    operator: str
    shape: Shape
    dtype: torch.dtype
    backward: bool = True
    # The operator's 8-bit forms to measure in the same run, against the same peers.
    precisions: tuple[str, ...] = ()
    # In place of the operator's usual inputs.
    given: tuple[tuple[str, Input], ...] | None = None
    label: str | None = None
    preset: str = ""
    # The unit ("FLOP" or "B") and the amount of the forward pass's work, in place of the usual count.
    metric: tuple[str, float] | None = None

    @property
    def name(self) -> str:
        return self.label or self._plain_name

    @property
    def _plain_name(self) -> str:
        return f"{self.operator} {'x'.join(map(str, self.shape))} {dtype_name(self.dtype)}"

    @property
    def summary(self) -> str:
        """The name, and for a manifest's case what it stands for."""
        return (
            self.name
            if self.name.startswith(self._plain_name)
            else f"{self.name}  {self._plain_name} {self.preset}".strip()
        )

    @property
    def spec(self) -> Spec:
        return all_specs()[self.operator]

    @property
    def inputs(self) -> dict[str, Input]:
        if self.given is not None:
            return dict(self.given)
        return self.spec.inputs(self.shape[:-1], self.shape[-1]) if self.spec.products else self.spec.inputs(self.shape)

    @property
    def rows(self) -> int:
        return math.prod(next(iter(self.inputs.values())).shape[:-1])

    @property
    def weights(self) -> list[Input]:
        return [given for given in self.inputs.values() if given.parameter and len(given.shape) == 2]

    @property
    def experts(self) -> list[Input]:
        """The stacked weights of a mixture of experts."""
        return [
            given for given in self.inputs.values() if given.parameter and len(given.shape) == 3 and self.spec.products
        ]

    @property
    def choices(self) -> int:
        """Of an expert by a token, in all."""
        return math.prod(self.inputs["weight"].shape)

    @property
    def largest_tensor(self) -> int:
        """In elements, among the inputs and the products' results."""
        results = [self.rows * max(given.shape) for given in self.weights]
        results += [self.choices * max(given.shape[1:]) for given in self.experts]
        return max(results + [math.prod(given.shape) for given in self.inputs.values()])


def check_size(case: Case) -> None:
    if case.spec.products and case.given is None and len(case.shape) < 3:
        raise UsageError(f"a shape for {case.operator} ends with both widths, as in 4096x768x3072")
    if case.largest_tensor > MOST_ELEMENTS:
        raise UsageError(f"a tensor of {case.largest_tensor:,} elements is more than the limit of {MOST_ELEMENTS:,}")
