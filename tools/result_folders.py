"""`results/` has a folder for each machine, and in it a file for each job of `tools.measure`.

Rows of `compare` and `bench` are in NAME.jsonl, which `fusewire report` reads. Other programs' rows are in NAME.json.
"""

import functools
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

import fusewire
from fusewire.bench import results
from fusewire.bench.results import Row

# A machine's rows, by the name of their job.
Jobs = dict[str, list[Row]]


@functools.cache
def source_digest() -> str:
    """Of the package's source. It stands in for the commit, which a machine without git cannot tell."""
    root, digest = Path(fusewire.__file__).parent, hashlib.sha256()
    for path in sorted(root.rglob("*")):
        if path.suffix in (".py", ".cpp", ".h", ".cu", ".cuh"):
            digest.update(path.relative_to(root).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()[:12]


def is_current(rows: Sequence[Row]) -> bool:
    return {row.get("source") for row in rows} == {source_digest()}


def read(folder: Path) -> Jobs:
    jobs = {path.stem: results.read(path) for path in folder.glob("*.jsonl")}
    jobs |= {path.stem: json.loads(path.read_text(encoding="utf-8")) for path in folder.glob("*.json")}
    return dict(sorted(jobs.items()))


def write(folder: Path, job: str, rows: Sequence[Row]) -> None:
    """The job's old rows stay until all the new ones are on disk."""
    rows = [row | {"source": source_digest()} for row in rows]
    draft = folder / f"{job}.draft"
    if "kind" in rows[0]:
        with results.writer(draft, overwrite=True) as write_row:
            for row in rows:
                write_row(row)
        draft.replace(draft.with_suffix(".jsonl"))
    else:
        draft.write_text(json.dumps(rows, indent=1) + "\n", encoding="utf-8")
        draft.replace(draft.with_suffix(".json"))
