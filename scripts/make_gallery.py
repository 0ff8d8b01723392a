"""Photograph every explorer, on synthetic walkers, for the docs: python -m scripts.make_gallery [FOLDER [Dark]]."""

import sys
import tempfile
from pathlib import Path

from tests.browser.lab import start_jupyterlab

SETUP = """import workbench as wb
validation, test = wb.data.demo().split()
trace, tested = wb.trace("starter", validation), wb.embed("starter", test)
wild = wb.trace("starter", wb.data.demo("wild"))
enrolled, probes = wb.openset.leave_out(tested)
gallery = wb.Gallery(enrolled, wb.openset.fit(trace.embed()))
methods = ["none", "verification", "residual", "threshold", "evidential"]"""
EXPLORERS = {
    "walks": ("test", "shown.view = '090'"),
    "prompts": ("trace", "shown.prompt = int(trace.prompts().chosen[5, 4, 0])"),
    "attention": ("trace", "shown.sequence = 5; shown.pointer = (4, 11)"),
    "tuning": ("wild", "shown.whole_map(); shown.by_length(); shown.window = 8; shown.k = 4"),
    "evidence": ("gallery, probes, walks=test", "shown.probe = 5"),
    "playground": ("3", ""),
    "strangers": ("trace.embed(), tested, methods=methods, rates=[0, .1, .2, .3, .4, .5, .6]", ""),
    "embeddings": ("tested, walks=test", "shown.selection = [3, 5, 50, 100]"),
    "why": ("'starter', test, gallery=gallery", "shown.probe = 16"),
    "training": ("wb.train(validation, steps=150, validation=3)", ""),
}


def main(out: str = "docs/images", *themes: str) -> None:
    cells = [f"shown = wb.explore.{name}({given})\n{then}\nshown" for name, (given, then) in EXPLORERS.items()]
    with tempfile.TemporaryDirectory() as folder, start_jupyterlab(Path(folder)) as lab:
        notebook = lab.open_notebook("gallery.ipynb", [SETUP, *cells])
        notebook.run_all()
        for theme in ("Light", *themes):
            notebook.set_theme(theme)
            for name in EXPLORERS:
                explorer = notebook.get_cell(f"wb.explore.{name}(").locator(".widget-vbox").first
                explorer.locator(".main-svg").first.wait_for()
                explorer.screenshot(path=Path(out) / f"{name}{'' if theme == 'Light' else '-dark'}.png")


if __name__ == "__main__":
    main(*sys.argv[1:])
