"""python -m benchmarks.widgets: in real JupyterLab, the time of each notebook, and from a key to the paint."""

import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.rows import DATA
from tests.browser.lab import start_jupyterlab

SETUP = """import workbench as wb
fitting, test = wb.data.demo().split()
trace = wb.trace("starter", test)
long = wb.data.synthetic_walks(6, seed=3).sel(view=["000", "054", "090", "144"])
enrolled, probes = wb.openset.leave_out(trace.embed())
fit_on = wb.embed("starter", fitting)
gallery = wb.Gallery(enrolled, wb.openset.fit(fit_on))"""
# An explorer, the plot to wait for, and its sliders.
CASES = {
    "tuning(trace)": ("Rank-1", ["window", "k"]),
    "tuning(wb.trace('starter', long))": ("Rank-1", ["window", "k"]),
    "walks(test)": ("011/", ["frame"]),
    "prompts(trace)": ("Prompts chosen", ["k", "part"]),
    "attention(trace)": ("Attention:", ["window", "k", "part"]),
    "evidence(gallery, probes, walks=test)": ("Evidence", ["false accepts"]),
    "playground(3)": ("Dirichlet", ["evidence 1"]),
    "why('starter', test)": ("Why this match", ["from frame"]),
    "strangers(fit_on, trace.embed(), rates=[n / 10 for n in range(7)])": (
        "operating point",
        ["strangers", "false accepts"],
    ),
}
if (DATA / "casia-a.zip").exists():
    CASES[f"tuning(wb.trace('starter', wb.data.load({str(DATA.resolve() / 'casia-a.zip')!r})))"] = (
        "Rank-1",
        ["window", "k"],
    )


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        start_jupyterlab(Path(folder), GAIT_WORKBENCH_CACHE=f"{folder}/cache") as lab,
    ):
        for file in sorted(lab.directory.glob("*.ipynb")):
            lesson, began = lab.open_notebook(file.name), time.perf_counter()
            if file.name == "01_tour.ipynb":
                lesson.run_all(wait=False)
                lesson.page.locator(".main-svg").first.wait_for()
                print(f"Run All to the tour's first figure, with an empty cache: {time.perf_counter() - began:.1f} s")
                lesson.find_plot(lesson.get_cell("wb.explore.strangers"), "against stranger rate")
            else:
                lesson.run_all()
            print(f"{file.name}: {time.perf_counter() - began:.0f} s", flush=True)
            lesson.page.close()
        notebook = lab.open_notebook("timing.ipynb", [SETUP, *(f"wb.explore.{call}" for call in CASES)])
        notebook.run_all()
        for call, (title, sliders) in CASES.items():
            cell = notebook.get_cell(f"wb.explore.{call}")
            cell.scroll_into_view_if_needed()
            for slider in sliders:
                times = []
                for _ in range(3 if slider in ("strangers", "part") else 5):
                    notebook.page.wait_for_timeout(500)
                    times.append(
                        notebook.move_slider(cell, slider, title, "ArrowRight" if "frame" in slider else "ArrowLeft")
                    )
                print(f"{call[:40]}, {slider}: median {median(times):.0f} ms, worst {max(times):.0f} ms", flush=True)


if __name__ == "__main__":
    main()
