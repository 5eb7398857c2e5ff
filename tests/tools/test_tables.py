import pytest

from tools import update_docs
from tools.manual import fine_tuning, readme, steps


def job(**updates):
    """Each run has a slow first pass, and then the given updates."""
    run = {"status": "ok", "spread": 0.01, "peak_bytes": 2**30, "held_out_loss": 2.0, "layers_in_8_bits": 1}
    contenders = {
        name: run | {"step_ms": sum(ms) / 3, "first_pass_ms": sum(ms) / 2, "update_ms": [9999] * 3 + ms + [1] * 4}
        for name, ms in updates.items()
    }
    row = {"kind": "training", "case": "a job", "model": "notebook", "steps": 3, "machine": {"device": "GPU"}}
    return row | {"fine_tuning": {"real_share": 0.5, "passes": 2}, "contenders": contenders}


def test_each_run_of_ours_is_held_to_the_fastest_peer_of_its_job():
    ours = {"fusewire": [150, 150, 300], "fusewire recompute=auto fp8-all": [100] * 3}
    machines = {"gpu": [job(compile=[800] * 3, unsloth=[600] * 3, **ours), job(fusewire=[40] * 3)]}
    tables = fine_tuning.job_tables(machines)
    assert "| 200 | 150 | 1.0% | 3.00× | 300 (1.50×) |" in tables
    assert "| 100 | 100 | 1.0% | 6.00× |" in tables
    assert "| 40.0 | 40.0 | 1.0% | 60.0 (1.50×) |" in tables
    assert fine_tuning.headline(machines["gpu"]) == {"a job": dict(zip(ours, (3, 6), strict=True))}
    assert "a job" not in steps.steps(machines) + steps.steps_in_8_bits(machines)
    assert not steps.headline(machines["gpu"])


@pytest.mark.parametrize(
    ("theirs", "ours", "expected"),
    [([400, 1300, 400], [200] * 3, (400, 200)), ([400] * 3, [200, 500, 200], (400, 300))],
    ids=["theirs", "ours"],
)
def test_a_stall_never_raises_a_headline(theirs, ours, expected):
    assert readme.cautious_times(job(unsloth=theirs, fusewire=ours), "unsloth", "fusewire") == expected


@pytest.mark.parametrize(
    ("sources", "expected"), [(["ab", "ab"], "`ab`"), (["ab", "cd"], "several"), ([None, None], "several")]
)
def test_a_machine_has_one_source_only_if_all_its_rows_say_so(sources, expected):
    rows = [{"source": source, "machine": {"device": "GPU", "versions": {"torch": "2"}}} for source in sources]
    assert f"| gpu | GPU | {expected} | torch 2 |" in update_docs.descriptions({"gpu": {"job": rows}})


def test_only_what_stands_between_marks_is_rewritten():
    page = "a\n<!-- make docs: one -->\n{}<!-- end -->\nb\n<!-- make docs: two -->\n{}<!-- end -->\n"
    assert update_docs.filled(page.format("old\n", ""), {"one": "\\1\n", "two": "2\n"}) == page.format(
        "\n\\1\n\n", "\n2\n\n"
    )
