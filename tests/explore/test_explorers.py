import gc

import ipywidgets
import numpy as np
import pytest
import traitlets

import workbench as wb
from tests.support import AWKWARD_NAMES


def test_tuning_follows_window_and_k(trace):
    explorer = wb.explore.tuning(trace)
    explorer.window, explorer.k = 7, 1
    expected = wb.evaluate(trace.embed(window=7, k=1))["mean_rank1"].mean().item()
    assert (explorer.window, explorer.k, explorer.error) == (7, 1, "")
    assert explorer.figure.layout.title.text.startswith(f"Rank-1 {expected:.1f}%")
    explorer.window = None
    assert (explorer.figures["mask"].data[0].z > 0).all()
    with pytest.raises(wb.WorkbenchError, match="k cannot be 99"):
        explorer.k = 99
    with pytest.raises(wb.WorkbenchError, match="window=0"):
        explorer.window = 0


def test_tuning_buttons(trace):
    explorer = wb.explore.tuning(trace)
    assert explorer.whole_map()["headline"].shape == explorer.figures["map"].data[0].z.T.shape
    explorer._on_click([{"x": "none", "y": "2", "index": [1, 5]}])
    assert (explorer.window, explorer.k) == (None, 2)
    refitted = explorer.refit()
    assert explorer.scores is refitted
    assert (refitted.attrs["level"], refitted.attrs["training_subjects"]) == ("head refitted", 0)
    explorer.k = 3
    assert explorer.scores.attrs["level"] == "as trained"


def test_tuning_uses_validation_subjects_by_default(finished_run, few):
    for source in (finished_run, wb.trace(finished_run.model, few)):
        assert wb.explore.tuning(source).trace.subjects == finished_run.validation.subjects


def test_open_set_explorers_refit_when_k_moves(trace):
    fit_on, test_on = trace.sel(subject=trace.subjects[:3]), trace.sel(subject=trace.subjects[3:])
    evidence, strangers = wb.explore.evidence(fit_on, test_on), wb.explore.strangers(fit_on, test_on, methods=["none"])
    evidence.k = strangers.k = 2
    assert (evidence.error, evidence.gallery.rejector.source["k"], strangers.table.attrs["k"]) == ("", 2, 2)


def test_prompt_selection_lists_the_sequences_that_use_it(trace):
    explorer, prompt_indices = wb.explore.prompts(trace), trace.prompts()["chosen"][:, 4]
    explorer.prompt = int(prompt_indices[0, 0])
    assert set(explorer.selection) == set(
        prompt_indices["sequence"][(prompt_indices == explorer.prompt).any("rank")].values
    )


def test_walks_filters_and_escapes_labels(few):
    walks = wb.data.from_arrays([few[n] for n in range(4)], subject=AWKWARD_NAMES)
    explorer = wb.explore.walks(walks)
    explorer.subject, explorer.frame = "=1+1", 3
    assert np.array_equal(explorer.figure.data[0].z, few[2][3, :, 10:54])
    assert "<b>bold" not in walks._repr_html_()


def test_an_exception_in_a_callback_is_shown_and_then_cleared(monkeypatch):
    explorer = wb.explore.playground()
    monkeypatch.setattr(wb.plot, "dirichlet", lambda amounts: 1 / 0)
    explorer.controls["e1"].widget.index = 0
    assert "ZeroDivisionError" in explorer.error
    monkeypatch.undo()
    explorer.e1 = 4
    assert (explorer.error, explorer.figure.layout.title.text) == ("", "Dirichlet(5, 3)")


def test_500_slider_moves_leak_no_objects_or_widgets(benchmark_table):
    explorer = wb.explore.strangers(benchmark_table.sel({"method": ["threshold"]}))

    def count_objects_after(move_count):
        for move in range(move_count):
            explorer.controls["fpir"].widget.index = move % 16
        gc.collect()
        return len(ipywidgets.widgets.widget._instances), len(gc.get_objects())

    widget_count, object_count = count_objects_after(20)
    final_counts = count_objects_after(500)
    assert final_counts[0] == widget_count
    assert final_counts[1] < object_count + 1000


def test_an_exception_in_an_assignment_is_raised(monkeypatch):
    explorer = wb.explore.playground()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(wb.plot, "dirichlet", lambda amounts: 1 / 0)
        explorer.e1 = 4
    assert "ZeroDivisionError" in explorer.error
    explorer.kl_weight = 0.5  # the density does not read this, but it is still stale
    assert (explorer.error, explorer.figure.layout.title.text) == ("", "Dirichlet(5, 3)")


def test_controls_are_traits_that_match_their_widgets():
    first, second = wb.explore.playground(3), wb.explore.playground()
    traitlets.link((first, "e1"), (second, "e1"))
    first.controls["e1"].widget.index = 2
    assert (first.e1, second.controls["e1"].value, second.figure.layout.title.text) == (1, 1, "Dirichlet(2, 3)")
    second.e1 = 7
    assert first.controls["e1"].widget.label == "7"
    first.truth, first.classes = 2, 2
    assert (first.truth, len(first.controls["truth"].widget.options), first.error) == (0, 2, "")


def test_only_figures_that_read_a_control_are_redrawn(trace):
    explorer = wb.explore.attention(trace[:2])
    for name, value, expected in [
        ("head", 1, {"attention"}),
        ("pointer", (3, 4), {"frames"}),
        ("window", 2, {"attention", "mask", "prompt share"}),
        ("sequence", 1, {"attention", "mask", "prompt share", "frames"}),
    ]:
        before = explorer.figures
        setattr(explorer, name, value)
        assert {name for name, figure in explorer.figures.items() if figure is not before[name]} == expected
    assert explorer.pointer == (0, 0)


def test_evidence_has_the_controls_that_its_input_supports(halves, rejector):
    enrolled, probes = wb.openset.leave_out(halves[1])
    gallery = wb.Gallery(enrolled, rejector)
    explorer = wb.explore.evidence(gallery, probes)
    explorer.false_accept_rate = 0.5
    assert explorer.answers.identical(gallery.rejudge(gallery.identify(probes), false_accept_rate=0.5))
    assert list(wb.explore.evidence(explorer.answers).controls) == ["probe"]
    with pytest.raises(AttributeError, match="no window control"):
        explorer.window = 4


def test_strangers_explores_a_selection(benchmark_table):
    explorer = wb.explore.strangers(benchmark_table.sel({"method": "threshold", "rate": 0.3}))
    explorer.curve = "DET"
    assert (explorer.rate, [line.name for line in explorer.figures["curve"].data]) == (0.3, ["threshold"])


def test_explorers_show_a_subclasses_mask(few):
    class Dilated(wb.models.VPNet):
        def compute_mask(self, offsets, window):
            return (offsets % 2 == 0) & super().compute_mask(offsets // 2, window)

    network = Dilated(**wb.models.build("vpnet-nano").settings)
    trace = wb.trace(wb.models.wrap_module(network), few.sel(subject=few.subjects[:2], view="090"))
    offsets = np.arange(30) - np.arange(30)[:, None]
    for explorer in (wb.explore.attention(trace), wb.explore.tuning(trace)):
        explorer.window, explorer.k = None, 0
        assert np.array_equal(explorer.figures["mask"].data[0].z > 0, offsets % 2 == 0)
        assert np.array_equal(explorer.figures["attention"].data[0].z > 0, offsets % 2 == 0)
