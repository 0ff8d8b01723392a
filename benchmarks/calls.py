"""python -m benchmarks.calls [PEOPLE ...]: the time of every kind of public call, on a usual input and a large one."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

import workbench as wb


def times(people: int, folder: Path) -> dict[str, float]:
    taken = {}

    def timed(name: str, call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        began = time.perf_counter()
        result = call(*arguments, **options)
        taken[name] = time.perf_counter() - began
        return result

    walks = timed("synthetic_walks", wb.data.synthetic_walks, people, scene="short-studio", seed=9)
    timed("data.load, a store", wb.data.load, walks.path)
    fitting, test = timed("split", walks.split)
    timed("from_arrays", wb.data.from_arrays, list(test), subject=test.index["subject"].values)
    fit_on, trace = timed("embed", wb.embed, "starter", fitting), timed("trace", wb.trace, "starter", test)
    tested = timed("trace.embed", trace.embed)
    scores = timed("evaluate", wb.evaluate, tested)
    timed("trace.sweep, 4 cells", trace.sweep, window=[4, 8], k=[2, 4])
    timed("trace.refit", trace.refit, window=4)
    prompts = timed("trace.prompts", trace.prompts)
    rejector = timed("openset.fit", wb.openset.fit, fit_on)
    enrolled, probes = timed("leave_out", wb.openset.leave_out, tested)
    gallery = timed("Gallery", wb.Gallery, enrolled[1:], rejector)
    timed("enrol", gallery.enrol, enrolled[0])
    answers = timed("identify", gallery.identify, probes)
    timed("identify, one probe", gallery.identify, probes[0])
    table = timed("openset.benchmark", wb.openset.benchmark, fit_on, tested)
    timed("explain", wb.explain, "starter", test[0], gallery)
    timed("project", wb.project, tested)
    timed("table", lambda: wb.table(answers).to_latex())
    for name, item in {"embeddings": tested, "trace": trace, "gallery": gallery}.items():
        timed(f"load, {name}", wb.load, timed(f"save, {name}", wb.save, item, folder / f"{name}-{people}"))
    for name, result in {
        "prompts": prompts,
        "evidence": answers,
        "strangers": table,
        "cmc": scores,
        "embeddings": tested,
    }.items():
        figure = timed(f"plot.{name}", getattr(wb.plot, name), result)
    timed("plot.save", wb.plot.save, figure, folder / f"{people}.pdf")
    given = {"walks": test, "evidence": answers, "strangers": table} | dict.fromkeys(
        ["prompts", "attention", "embeddings", "tuning"], trace
    )
    for name, source in given.items():
        explorer = timed(f"explore.{name}", getattr(wb.explore, name), source)
    timed("tuning.k = 2", setattr, explorer, "k", 2)
    timed("explore.why", wb.explore.why, "starter", test)
    run = timed("train, 20 steps", wb.train, fitting, steps=20)
    timed("explore.training", wb.explore.training, run)
    embedded = folder / f"command-{people}.nc"
    for name, *arguments in (
        ("prepare", walks.path),
        ("train", walks.path, "--steps=20", f"--out={folder / f'run-{people}'}"),
        ("embed", "starter", walks.path, "--split=test", f"--out={embedded}"),
        ("evaluate", embedded),
    ):
        command = [sys.executable, "-m", "workbench", name, *arguments]
        timed(f"gait-workbench {name}", subprocess.run, command, check=True, capture_output=True)
    return taken


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        columns = {f"{people} people": times(int(people), Path(scratch)) for people in sys.argv[1:] or (20, 200)}
    print(pd.DataFrame(columns).round(2).to_string())
