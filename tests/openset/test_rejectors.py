import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

import workbench as wb
from tests.support import make_gaussian_embeddings
from workbench.openset.cohort import SubjectRanker
from workbench.openset.fitting import Fitter, parse_method
from workbench.openset.mining import MINERS
from workbench.openset.rejector import MatchScores
from workbench.openset.simulation import CalibrationSet
from workbench.retrieval.protocols import PROTOCOLS


@pytest.fixture(scope="module")
def evidential():
    return wb.openset.fit(make_gaussian_embeddings(60))


def test_context_columns_on_a_worked_example():
    entries, probe = np.array([[0.0], [1], [4], [10], [12]]), np.array([[0.25]])
    entry_distances = torch.tensor(cdist(entries, entries)).float()
    ranker = SubjectRanker(torch.tensor([0, 0, 1, 2, 2]), lambda indices: entry_distances[indices])
    ranking = ranker.rank_subjects(torch.tensor(cdist(probe, entries)).float())
    assert ranker.build_result(ranking).context[0].tolist() == [0.5, 3.75, 6.75, 6.75, 7, 1]
    result = ranker.build_result(ranking, torch.tensor([False, True, False]))
    assert (result.entry_indices.item(), result.cohort_size.item(), result.context.isnan().all()) == (2, 0, True)


@pytest.mark.parametrize("mining", MINERS)
def test_mined_triplets_are_genuine_and_impostor_with_few_subjects(mining):
    data = CalibrationSet.from_embeddings(make_gaussian_embeddings(3, 4), PROTOCOLS["general"])
    anchors, positives, negatives = (indices.numpy() for indices in MINERS[mining](data, np.random.default_rng(0)))
    assert (data.subject_ids[anchors] == data.subject_ids[positives]).all() and (anchors != positives).all()
    assert (data.subject_ids[anchors] != data.subject_ids[negatives]).all()
    if mining != "random":
        distances = cdist(data.embeddings[anchors, 0], data.embeddings[:, 0])
        is_genuine = data.subject_ids[anchors, None] == data.subject_ids
        assert (np.where(is_genuine, distances, 0).argmax(1) == positives).all()
        assert (np.where(is_genuine, np.inf, distances).argmin(1) == negatives).all()


@pytest.mark.parametrize("method", wb.openset.METHODS)
def test_every_method_returns_masses_and_is_scale_invariant(method):
    options = {"hidden": 32, "steps_per_round": 3} if method in ("residual", "classifier", "anomaly") else {}
    decisions = []
    for scale in (0.01, 100):
        rejector = Fitter(make_gaussian_embeddings(20, noise=0.4, scale=scale), None, None, 0).fit(
            parse_method(method, **options)
        )
        enrolled, probes = wb.openset.leave_out(make_gaussian_embeddings(20, noise=0.4, seed=1, scale=scale))
        answers = wb.Gallery(enrolled, rejector).identify(probes)
        assert (answers["match"] + answers["mismatch"] + answers["uncertainty"]).values == pytest.approx(1, abs=1e-5)
        decisions.append(answers["accepted"].values)
    assert np.array_equal(*decisions)


@pytest.mark.parametrize(("subject_count", "entry_count"), [(1, 3), (2, 1), (30, 1), (30, 3), (2000, 1)])
def test_false_accept_rate_holds_at_any_gallery_size(evidential, subject_count, entry_count):
    rejector, fpirs = evidential.with_settings(false_accept_rate=0.05), []
    for seed in range(1, 2 + 24 // subject_count):  # a small gallery's FPIR depends on who is enrolled
        features = make_gaussian_embeddings(subject_count + 400, 4, seed=seed)
        subject_ids, takes = np.repeat(np.arange(subject_count + 400), 4), features["take"].values.astype(int)
        gallery = wb.Gallery(features[(subject_ids < subject_count) & (takes < entry_count)], rejector)
        answers = gallery.identify(features[takes == 3])
        fpirs.append(answers["accepted"].values[answers["outcome"].values == "stranger"].mean())
    assert 0.015 < np.mean(fpirs) < 0.1


def test_uncertainty_rises_without_a_cohort_and_for_outliers(evidential):
    enrolled, probes = wb.openset.leave_out(make_gaussian_embeddings(30, seed=1))
    gallery = wb.Gallery(enrolled, evidential)
    baseline = gallery.identify(probes)["uncertainty"].mean()
    assert wb.Gallery(enrolled[:1], evidential).identify(probes)["uncertainty"].mean() > 1.5 * baseline
    for outliers in (probes * 8, probes * 0, probes + 5):
        answers = gallery.identify(outliers)
        assert answers["uncertainty"].mean() > 0.8
        assert not answers["accepted"].any()


def test_probes_are_independent_unless_the_rate_is_auto(evidential):
    for rate in (0.1, 0.7):
        enrolled, probes = wb.openset.leave_out(make_gaussian_embeddings(100, seed=1), rate=rate)
        gallery = wb.Gallery(enrolled, evidential)
        expected = gallery.identify(probes)["match"][7].item()
        assert gallery.identify(probes[7])["match"].item() == pytest.approx(expected, abs=1e-4)
        answers = wb.Gallery(enrolled, evidential.with_settings(stranger_rate="auto")).identify(probes)
        assert answers.attrs["stranger_rate"] == pytest.approx(rate, abs=0.08)


def test_metric_removes_a_nuisance_subspace():
    def make_embeddings(seed):
        features = make_gaussian_embeddings(30, noise=0.3, seed=seed)
        features.values[:, 0, :3] += 5 * np.random.default_rng(seed + 9).normal(size=(len(features), 3))
        return features

    table = wb.openset.benchmark(make_embeddings(0), make_embeddings(1), methods=["none", "none+metric"], rates=[0])
    without_metric, with_metric = table["accuracy"].mean(("rate", "draw")).values
    assert with_metric > 95 > 75 > without_metric


def test_collapse_is_reported():
    with pytest.warns(UserWarning, match="collapsed"):
        rejector = wb.openset.fit(
            make_gaussian_embeddings(12, noise=3), method="residual", hidden=16, steps_per_round=2
        )
    assert rejector.collapsed


@pytest.mark.parametrize(
    ("text", "keywords", "expected"),
    [
        ("residual:random", {"hidden": 8}, ("residual:random", {"mining": "random", "hidden": 8}, False)),
        ("similarity:0.5", {}, ("similarity:0.5", {"threshold": 0.5}, False)),
        ("threshold", {"metric": True}, ("threshold+metric", {}, True)),
        ("evidential", {"metric": False}, ("evidential", {}, False)),
    ],
)
def test_method_strings_are_parsed(text, keywords, expected):
    method = parse_method(text, **keywords)
    assert (method.name, method.options, method.learns_metric) == expected


@pytest.mark.parametrize(
    "options",
    [
        {"method": "evidental"},
        {"method": "residual+metric"},
        {"minning": "batch"},
        {"stranger_rate": 30},
        {"method": "none", "false_accept_rate": 0.1},
    ],
)
def test_invalid_options_are_refused(options):
    with pytest.raises(wb.WorkbenchError):
        wb.openset.fit(make_gaussian_embeddings(4), **options)


def test_a_subclass_with_learn_and_opinion_is_a_method(monkeypatch, tmp_path):
    class Margin(wb.openset.Rejector):
        @classmethod
        def learn(cls, data, held_out, rng):
            return {"cut": torch.tensor(0.2 * data.mean_distance)}

        def opinion(self, result, probes, entries):
            return MatchScores(result.context[:, 1] - result.distance)

    monkeypatch.setitem(wb.openset.METHODS, "margin", Margin)
    rejector = wb.load(
        wb.openset.fit(make_gaussian_embeddings(5, noise=0.1), method="margin").save(tmp_path / "margin")
    )
    enrolled, probes = wb.openset.leave_out(make_gaussian_embeddings(20, noise=0.1, seed=1))
    answers = wb.Gallery(enrolled, rejector).identify(probes)
    assert np.array_equal(answers["accepted"], answers["outcome"] == "known")


def test_two_subjects_with_two_sequences_are_enough_to_fit():
    features = make_gaussian_embeddings(2, 2, noise=0.1)
    rejector = wb.openset.fit(features)
    assert wb.Gallery(features[::2], rejector).identify(features[1::2])["nearest"].values.tolist() == ["0-0", "0-1"]
    assert "only 2 people" in rejector.warning
