import torch

from fusewire.runtime import backends


def test_names_versions_and_back_ends(fusewire):
    done = fusewire("info")
    assert done.status == 0
    assert torch.__version__.partition("+")[0] in done.out
    assert ("uses the triton back end" if torch.cuda.is_available() else "triton back end is not active: ") in done.out
    assert ("Its GEMM is" in done.out) == torch.cuda.is_available()


def test_a_bad_back_end_in_the_environment(fusewire, monkeypatch):
    monkeypatch.setattr(backends, "_forced", "fast")
    done = fusewire("info")
    assert done.status == 2
    assert "FUSEWIRE_BACKEND must be one of" in done.err
