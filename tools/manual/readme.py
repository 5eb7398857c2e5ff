"""The figures that the README repeats from the results."""

import statistics
from typing import NamedTuple

from fusewire.bench.reports import figures
from fusewire.bench.results import OFFLOADING, OURS, RECOMPUTING, Row
from tools.manual.fine_tuning import median_update
from tools.manual.rows import our_runs, peak_gib
from tools.manual.tables import plain
from tools.result_folders import Jobs


class Headline(NamedTuple):
    job: str
    label: str
    run: str = OURS


_HEADLINES = (
    Headline("grpo", "GRPO on Qwen3-1.7B, without vLLM"),
    Headline("dpo", "DPO on Qwen3-1.7B"),
    Headline("notebook", "A 1B Llama, small batches"),
    Headline("hybrid", "Qwen3.5-4B"),
    Headline("gemma", "Gemma 4"),
    Headline("experts-lora", "Qwen3-30B-A3B, cut to 8 layers"),
    Headline("chat-lora", "Llama 3 8B"),
    Headline("long", "One row of 65,536 tokens, with `offload=True`", OFFLOADING),
)
_FULL_BATCHES = "llama-1b", "llama-8b-8l", "vit-h", "bert-large", "gpt2", "experts"


class Times(NamedTuple):
    theirs: float
    ours: float

    @property
    def speed_up(self) -> float:
        return self.theirs / self.ours

    def ratio(self) -> str:
        return f"{self.speed_up:.{2 if self.speed_up < 1.2 else 1}f}×"


def cautious_times(row: Row, peer: str, run: str) -> Times:
    """The mean or the median update, whichever favours us less: one stall of a peer's must not make a headline."""
    theirs, ours = row["contenders"][peer], row["contenders"][run]
    both = Times(theirs["step_ms"], ours["step_ms"]), Times(median_update(row, theirs), median_update(row, ours))
    return min(both, key=lambda times: times.speed_up)


def _job_line(headline: Headline, row: Row) -> list[str]:
    runs, times = row["contenders"], cautious_times(row, "unsloth", headline.run)
    speed_up = times.ratio()
    if "compile" in runs:
        speed_up += f", and {cautious_times(row, 'compile', headline.run).ratio()} over `torch.compile`"
    if RECOMPUTING in runs:
        ratio = cautious_times(row, "unsloth", RECOMPUTING).ratio()
        speed_up += f', and {ratio} with `recompute="auto"` in {peak_gib(runs[RECOMPUTING]):.0f} GiB'
    sides = (times.theirs, runs["unsloth"]), (times.ours, runs[headline.run])
    return [headline.label, *(f"{ms:,.0f} ms, {peak_gib(run):.1f} GiB" for ms, run in sides), speed_up]


def fine_tuning(jobs: Jobs) -> str:
    lines = [_job_line(headline, jobs[headline.job][0]) for headline in _HEADLINES]
    return plain(["job", "Unsloth", "`fw.patch(model)`", "speed-up"], lines)


def full_batches(jobs: Jobs) -> str:
    def line(job: str, row: Row) -> list[str]:
        peers, ours, fastest = row["contenders"], our_runs(row), figures.fastest_peer(row, False)
        runs = peers.get("eager"), fastest, ours[None], peers.get("torchao"), ours.get("fp8-all")
        cells = [f"{run['step_ms']:,.0f} ms, {peak_gib(run):.0f} GiB" if run else "" for run in runs]
        return [f"`{job}`", *cells]

    header = ["model", "eager", "fastest 16-bit peer", "fusewire", "torchao's fp8", 'fusewire `"fp8-all"`']
    return plain(header, [line(job, jobs[job][0]) for job in _FULL_BATCHES])


def cpu(jobs: Jobs) -> str:
    def speed_up(row: Row) -> float:
        return figures.speed_up(row, row["contenders"][OURS]) or 0.0

    norms, step = [speed_up(row) for row in jobs["layer-norm"]], jobs["gpt2"][0]["contenders"]
    lines = [
        [f"LayerNorm, the geometric mean of {len(norms)} shapes", f"{statistics.geometric_mean(norms):.1f}×"],
        ["LayerNorm, the worst of them", f"{min(norms):.2f}×"],
        ["The scaler, clipping and AdamW", f"{speed_up(jobs['update'][0]):.1f}×"],
        [
            "A step of GPT-2, which is mostly matrix products",
            f"{step['eager']['step_ms'] / step[OURS]['step_ms']:.2f}×",
        ],
    ]
    return plain(["on two Xeon cores with AVX-512", "speed over torch"], lines)
