import numpy as np
import pytest
import xarray as xr

import workbench as wb
from tests.support import make_gaussian_embeddings
from workbench.core.provenance import list_caveats
from workbench.openset import curves


def compute_closed_set_accuracy(test_on):
    table = wb.openset.benchmark(
        make_gaussian_embeddings(4, seed=9), test_on, methods=["none"], rates=[0], draws=1, protocol="general"
    )
    return table["accuracy"].item()


def test_benchmark_equals_identify_on_each_reduced_gallery():
    fit_on, test_on = make_gaussian_embeddings(20), make_gaussian_embeddings(90, noise=0.9, seed=1)
    rejector = wb.openset.fit(fit_on)
    table = wb.openset.benchmark(fit_on, test_on, methods={"fitted": rejector}, rates=[0.2, 0.9], draws=2)
    enrolled, probes = wb.openset.leave_out(test_on, rate=0)
    for rate, draw in ((0.2, 0), (0.9, 1)):
        trial = table.sel({"method": "fitted"}).sel(rate=rate, draw=draw)
        removed_subjects = trial["subject"][trial["removed"]].values
        answers = wb.Gallery(enrolled[~np.isin(enrolled["subject"], removed_subjects)], rejector).identify(probes)
        is_correct = np.where(answers["accepted"], answers["outcome"] == "known", answers["outcome"] == "stranger")
        assert trial["accuracy"] == pytest.approx(100 * is_correct.mean())
        assert trial["stranger_share"] == pytest.approx(100 * rate)


def test_accuracy_without_strangers_or_rejector_equals_rank1(halves, benchmark_table):
    actual = benchmark_table["accuracy"].sel({"method": "none"}).sel(rate=0).values
    assert actual == pytest.approx(wb.evaluate(halves[1])["mean_rank1"].mean().item())
    assert "each view is searched alone, and same-view matches are excluded" in list_caveats(benchmark_table)


def test_ties_are_scored_as_in_evaluate():
    values = np.random.default_rng(0).integers(3, size=(80, 24)) * (np.arange(24) < 2)
    tied = wb.embeddings(values, subject=np.repeat(np.arange(20), 4), take=np.tile(np.arange(4), 20))
    assert compute_closed_set_accuracy(tied) == pytest.approx(wb.evaluate(tied)["mean_rank1"].item())


def test_residual_reproduces_the_papers_pattern_or_reports_collapse():
    def run_benchmark(noise):
        fit_on, test_on = (make_gaussian_embeddings(150, noise=noise, size=64, seed=seed) for seed in (0, 1))
        return wb.openset.benchmark(fit_on, test_on, methods=["none", "residual"], rates=[0, 0.55])

    separable, overlapping = run_benchmark(0.4), run_benchmark(1.5)
    none, residual = separable["accuracy"].mean("draw").values
    assert residual[0] >= none[0] - 5 and residual[1] >= none[1] + 15
    assert separable["collapsed"].values.tolist() == [False, False]
    assert overlapping["collapsed"].values.tolist() == [False, True]
    assert "collapsed" in wb.plot.strangers(overlapping).layout.title.subtitle.text


def test_overlapping_subjects_are_refused_by_row_coordinates():
    first, second = make_gaussian_embeddings(5, dataset="first"), make_gaussian_embeddings(5, seed=1, dataset="second")
    renamed_copy = first.assign_coords(dataset="copy", subject=np.strings.add("copy of ", first["subject"]))
    for fit_on, test_on in [
        (make_gaussian_embeddings(5), make_gaussian_embeddings(9)),
        (first[::2], xr.DataArray(first.values, first.coords, first.dims)[1::2]),
        (xr.concat([second, first[::2]], "sequence"), first[1::2]),
        (first, renamed_copy),
    ]:
        with pytest.raises(wb.WorkbenchError, match="both the fitting and the test"):
            wb.openset.benchmark(fit_on, test_on, methods=["none"])
    homonyms = second.assign_coords(subject=("sequence", first["subject"].values))
    assert wb.openset.benchmark(first, homonyms, methods=["none"], rates=[0])["accuracy"].min() > 90


def test_probes_without_a_mate_count_towards_the_rate():
    test_on = make_gaussian_embeddings(20, 2, seed=1, protocol="oumvlp")[np.r_[0:36, 36, 38]]
    table = wb.openset.benchmark(
        make_gaussian_embeddings(9, 2), test_on, methods=["none"], rates=[0, 0.5], gallery_per_subject=1
    )
    assert table["stranger_share"].mean("draw").values.tolist() == [10, 50]


def test_curves_on_a_worked_example():
    scores, outcomes = np.array([0.95, 0.85, 0.75, 0.65, 0.25, 0.15]), np.array([0, 1, 2, 0, 2, 0])
    assert curves.compute_fnir(scores, outcomes, [0, 50]).tolist() == [75, 50]
    assert curves.compute_auroc(scores, outcomes) == pytest.approx(100 * 5 / 8)
    expected_error = 100 * (0.05 + 0.85 + 0.75 + 0.35 + 0.25 + 0.85) / 6
    assert curves.compute_reliability(scores, outcomes)[2] == pytest.approx(expected_error)
    assert curves.compute_risk(scores, outcomes)[[24, 49]] == pytest.approx([200 / 3, 50])


def test_signatures_benchmark_matches_the_documented_figures(shared):
    features = wb.load(shared / "data/casia-b-signatures.npz")
    fit_mask = features["subject"].values <= "074"
    expected = {"none": 60.3, "threshold": 70.4, "threshold+metric": 83.7, "evidential": 87.6}
    table = wb.openset.benchmark(
        features[fit_mask], features[~fit_mask], methods=list(expected), draws=20, protocol="casia-b"
    )
    assert table["accuracy"].mean(("rate", "draw")).to_series().to_dict() == pytest.approx(expected, abs=0.5)
