"""Leaving the rows without a label out of a fused loss."""

from typing import Any

import torch
from torch import Tensor, nn

from fusewire.patching.match import libraries
from fusewire.patching.unpadding import IGNORED

# Above this share of labelled rows, gathering them saves nothing.
_MOST_LABELLED = 0.9
_GPU_MULTIPLE = 64


class LabelCount:
    """A GPU's labels are counted when the model is called, so that the count has long arrived when the loss asks."""

    def __init__(self, model: nn.Module, shifted: Any, labels: Any) -> None:
        labels, self._arrival = labels if shifted is None else shifted, None
        # These models' targets are their labels, shifted at most, so the count is a limit on them.
        is_known = libraries.is_from_transformers(model) and type(model).__name__.endswith(
            ("CausalLM", "MaskedLM", "LMHeadModel")
        )
        is_known = is_known and not hasattr(model.config, "ngram")  # ProphetNet predicts each label several times.
        if is_known and type(labels) is Tensor and labels.is_cuda and not torch.cuda.is_current_stream_capturing():
            self._count = (labels != IGNORED).sum().to("cpu", non_blocking=True)
            self._arrival = torch.cuda.current_stream(labels.device).record_event()

    def rows(self, target: Tensor, ignore_index: int) -> Tensor | None:
        """Indices that take in every row with a label, or None for all rows."""
        if target.is_cpu:
            count = max(int((target != ignore_index).sum()), 1)
        elif self._arrival is not None and ignore_index == IGNORED:
            self._arrival.synchronize()
            count = (int(self._count) // _GPU_MULTIPLE + 1) * _GPU_MULTIPLE
        else:
            return None
        if count > _MOST_LABELLED * len(target):
            return None
        is_ignored, order = (target == ignore_index).view(torch.uint8).sort(stable=True)
        torch._assert_async(is_ignored[count], "the loss has more targets than the model has labels: pass unpad=False")
        return order[:count]
