"""Write the manual's tables and plots from the files in results/, each between the two marks that name it."""

import re
from collections.abc import Callable
from pathlib import Path

from fusewire.bench.reports import plots
from fusewire.bench.results import Row
from tools import pieces, result_folders
from tools.manual import defeats, families, fine_tuning, operators, programs, readme, steps
from tools.manual.rows import Machines
from tools.manual.tables import plain
from tools.result_folders import Jobs

ROOT = Path(__file__).resolve().parent.parent
PAGES = (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
PLOTS = ROOT / "docs" / "plots"
# The folders whose figures stand in the README and beside the features.
GPU, CPU = "h200", "xeon"
_MARKED = re.compile(r"(?P<mark><!-- make docs: (?P<name>[\w ]+) -->\n).*?(?=<!-- end -->)", re.DOTALL)


def published() -> dict[str, Jobs]:
    """Each folder's jobs, in the order in which they are measured. A job that no piece measures is an error."""
    found = {}
    for folder in sorted(path for path in (ROOT / "results").iterdir() if path.is_dir()):
        known = pieces.ON_A_CPU if folder.name == CPU else pieces.ON_A_GPU
        order, jobs = [job for piece in known.values() for job in piece], result_folders.read(folder)
        if unknown := jobs.keys() - order:
            raise ValueError(f"{folder} has jobs that tools/pieces.py does not measure: {', '.join(sorted(unknown))}")
        found[folder.name] = {job: jobs[job] for job in order if job in jobs}
    return found


def descriptions(folders: dict[str, Jobs]) -> str:
    def line(name: str, rows: list[Row]) -> list[str]:
        versions: dict[str, set[str]] = {}
        for row in rows:
            for package, version in row["machine"]["versions"].items():
                versions.setdefault(package, set()).add(version)
        packages = ", ".join(f"{package} {' and '.join(sorted(found))}" for package, found in versions.items())
        source, *others = {row.get("source") for row in rows}
        return [name, rows[0]["machine"]["device"], f"`{source}`" if source and not others else "several", packages]

    lines = [line(name, [row for rows in jobs.values() for row in rows]) for name, jobs in folders.items()]
    return plain(["machine", "device", "source", "versions"], lines)


def bar_plots(machines: Machines, work: str, values_of: Callable[[list[Row]], dict]) -> dict[Path, str]:
    found = {}
    for name, rows in machines.items():
        if values := values_of(rows):
            title = f"{work.capitalize()} on {rows[0]['machine']['device']}: speed over the fastest peer"
            found[PLOTS / f"{name}-{work}.svg"] = plots.bars(title, values) + "\n"
    return found


def _links(files: dict[Path, str]) -> str:
    return "".join(f"![Speed over the fastest peer](plots/{path.name})\n" for path in files)


def filled(page: str, parts: dict[str, str]) -> str:
    return _MARKED.sub(lambda found: f"{found['mark']}\n{parts[found['name']]}\n", page)


def documents() -> dict[Path, str]:
    folders = published()
    machines = {name: [row for job in jobs.values() for row in job if "kind" in row] for name, jobs in folders.items()}
    job_plots = bar_plots(machines, "fine-tuning", fine_tuning.headline)
    step_plots = bar_plots(machines, "steps", steps.headline)
    parts = {
        "headline jobs": readme.fine_tuning(folders[GPU]),
        "headline steps": readme.full_batches(folders[GPU]),
        "headline CPU": readme.cpu(folders[CPU]),
        "families": families.families(),
        "generation": programs.generation(folders[GPU]),
        "growth": programs.growth(folders[GPU]),
        "longest row": programs.longest_row(folders[GPU]),
        "jobs": f"{programs.first_update(folders[GPU])}\n{_links(job_plots)}\n{fine_tuning.job_tables(machines)}",
        "steps": f"{_links(step_plots)}\n{steps.steps(machines)}\n{steps.steps_in_8_bits(machines)}",
        "operators": f"{operators.operators(machines)}\n{operators.loss_memory(machines)}",
        "experts": operators.experts(machines),
        "defeats": defeats.defeats(machines),
        "machines": descriptions(folders),
    }
    return job_plots | step_plots | {page: filled(page.read_text(encoding="utf-8"), parts) for page in PAGES}


if __name__ == "__main__":
    texts = documents()
    for stale in set(PLOTS.iterdir()) - texts.keys():
        stale.unlink()
    for path, text in texts.items():
        path.write_text(text, encoding="utf-8")
