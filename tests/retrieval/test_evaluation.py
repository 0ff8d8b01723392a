import json
from itertools import product

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.metrics import average_precision_score

import workbench as wb
from tests.support import make_gaussian_embeddings
from workbench.retrieval import distances
from workbench.retrieval.bootstrap import compute_paired_difference

DIMS = ("sequence", "part", "channel")


def make_one_hot_embeddings(view_count, is_missing=lambda subject, take, view: False):
    rows = [row for row in product(range(4), ("00", "01"), range(view_count)) if not is_missing(*row)]
    subjects, takes, views = zip(*rows, strict=True)
    return wb.embeddings(np.eye(4)[list(subjects)], subject=subjects, take=takes, view=views, protocol="oumvlp")


def make_multi_view_embeddings(**options):
    """Eight subjects, four takes and three views. Each view displaces a subject, so same-view matches are easier."""
    rng = np.random.default_rng(0)
    subjects, takes, views = np.array(list(product(range(8), range(1, 5), range(3)))).T
    values = rng.normal(size=(8, 6))[subjects] + rng.normal(size=(8, 3, 6))[subjects, views]
    values += 0.3 * rng.normal(size=values.shape)
    return wb.embeddings(values, subject=subjects, take=takes, view=views, **options)


def get_rank1(*arguments, **options):
    return wb.evaluate(*arguments, **options)["mean_rank1"].item()


def test_reference_scores(shared):
    directory = shared / "reference"
    reference = json.loads((directory / "scores-expected.json").read_text())
    expected = {name: pytest.approx(list(row.values()), abs=0.02) for name, row in reference.items()}
    casia, oumvlp = (wb.evaluate(wb.load(directory / f"scores-{name}.npz")) for name in ("casia-b", "oumvlp"))
    gait3d = wb.evaluate(wb.load(directory / "scores-gait3d.npz", partition=directory / "scores-gait3d-partition.json"))
    assert casia["mean_rank1"].sel(condition=["nm", "bg", "cl"]).values == expected["casia-b"]
    assert [oumvlp["mean_rank1"].item()] == expected["oumvlp"]
    assert [gait3d[name].item() for name in ("mean_rank1", "rank5", "rank10", "mAP", "mINP")] == expected["gait3d"]


@pytest.mark.parametrize("view_count", [1, 3, 14])
def test_perfect_embeddings_score_100(view_count):
    scores = wb.evaluate(make_one_hot_embeddings(view_count))
    assert scores["mean_rank1"] == 100
    assert scores["interval"].values.tolist() == [100, 100]
    assert ("same-view matches count" in scores.attrs.get("warning", "")) == (view_count == 1)


def test_a_view_with_no_probes_does_not_count_as_zero():
    assert get_rank1(make_one_hot_embeddings(3, lambda subject, take, view: (take, view) == ("00", 1))) == 100


def test_probes_with_no_gallery_entry_get_both_scores():
    scores = wb.evaluate(make_one_hot_embeddings(2, lambda *row: row == (0, "01", 1)))
    assert (scores["mean_rank1"], scores["mean_rank1_enrolled"]) == (87.5, 100)
    assert (scores["probes"][0, 0, 1], scores["enrolled_probes"][0, 0, 1]) == (4, 3)


@given(
    st.integers(0, 1000),
    st.integers(1, 4),
    st.sampled_from([0.01, 1.0, 100.0]),
    st.sampled_from(["euclidean", "cosine"]),
)
def test_searches_agree_with_scipy_and_sklearn(seed, part_count, scale, metric):
    rng = np.random.default_rng(seed)
    values = (scale * (5 + rng.normal(size=(40, part_count, 6)))).astype(np.float32)
    subjects = np.append(np.arange(20) % 5, rng.integers(6, size=20))
    features = wb.embeddings(values, subject=subjects, dims=DIMS)
    probes, gallery, gallery_ids = features[:15], features[15:], subjects[15:]
    expected = np.mean([cdist(values[:15, part], values[15:, part], metric) for part in range(part_count)], axis=0)
    is_mate = subjects[:15, None] == gallery_ids
    neighbors = wb.search(probes, gallery, top=3, distance_metric=metric)
    assert neighbors["distance"].values == pytest.approx(np.sort(expected)[:, :3], rel=1e-3)

    searches = wb.evaluate_probes(probes, gallery=gallery, distance_metric=metric)
    rankings = [gallery_ids[order].tolist() for order in expected.argsort(1)]
    entry_ranks = np.array([ranking.index(mate) + 1 for ranking, mate in zip(rankings, subjects, strict=False)])
    mate_ranks = np.array([len(set(ranking[:rank])) for ranking, rank in zip(rankings, entry_ranks, strict=True)])
    margins = np.where(is_mate, np.inf, expected).min(1) - np.where(is_mate, expected, np.inf).min(1)
    assert searches["entry_rank"].values.tolist() == entry_ranks.tolist()
    assert searches["mate_rank"].values.tolist() == mate_ranks.tolist()
    assert searches["entry"].values.tolist() == gallery["sequence"].values[expected.argmin(1)].tolist()
    assert searches["distance_margin"].values == pytest.approx(margins, abs=1e-4 * expected.mean())

    scores = wb.evaluate(probes, gallery=gallery, distance_metric=metric)
    precisions = [average_precision_score(mask, -row) for mask, row in zip(is_mate, expected, strict=True)]
    assert scores["mAP"] == pytest.approx(100 * np.mean(precisions), abs=1e-3)
    for name, ranks in (("cmc", entry_ranks), ("cmc_by_subject", mate_ranks)):
        assert scores[name].values == pytest.approx(100 * (ranks <= np.arange(1, 21)[:, None]).mean(1))


def test_scores_by_view_reduce_the_searches_in_any_block_size(monkeypatch):
    features = make_multi_view_embeddings(protocol="casia-a")
    scores = wb.evaluate(features)
    monkeypatch.setattr(distances, "TILE_SIZE", 7)
    searches = wb.evaluate_probes(features).to_dataframe()
    rank1 = 100 * searches.groupby(["view", "gallery_view"])["is_correct"].mean().unstack()
    assert len(searches) == 48 * 3
    assert scores["rank1"].values[0] == pytest.approx(rank1.to_numpy())


def test_general_protocol_states_same_view_matches_and_gives_the_cross_view_score():
    features = make_multi_view_embeddings()
    scores = wb.evaluate(features)
    assert scores["cross_view"] == pytest.approx(get_rank1(features, protocol="casia-a"))
    assert scores["cross_view"] < scores["mean_rank1"] - 20
    assert all(text in wb.table(scores).to_latex() for text in ("Cross-view", "same-view matches count"))


def test_ties_count_as_errors():
    features = make_gaussian_embeddings(5) * 0
    searches = wb.evaluate_probes(features)
    assert get_rank1(features) == 0
    assert (searches["nearest"] != searches["subject"]).all()


@pytest.mark.parametrize(("outlier", "outlier_count"), [(-9999, 1), (1e12, 1), (-9999, 200)])
def test_outlying_gallery_rows_do_not_change_the_score(outlier, outlier_count):
    features = make_gaussian_embeddings(12, noise=1.3)
    probes, gallery = features[::2], features[1::2]
    outliers = wb.embeddings(np.full((outlier_count, 24), outlier), subject="", take=range(outlier_count))
    with_outliers = xr.concat([gallery, outliers], "sequence")
    expected, actual = wb.search(probes, gallery), wb.search(probes, with_outliers)
    assert get_rank1(probes, gallery=with_outliers) == get_rank1(probes, gallery=gallery)
    assert actual["distance"].values == pytest.approx(expected["distance"].values, rel=1e-3)


def test_binary_codes_tie_exactly():
    codes, subjects = np.random.default_rng(0).integers(2, size=(120, 12)), np.arange(120) % 6
    features = wb.embeddings(codes, subject=subjects)
    hamming, is_mate = cdist(codes[:60], codes[60:], "hamming"), subjects[:60, None] == subjects[60:]
    expected = np.where(is_mate, hamming, np.inf).min(1) < np.where(is_mate, np.inf, hamming).min(1)
    assert wb.evaluate_probes(features[:60], gallery=features[60:])["is_correct"].values.tolist() == expected.tolist()


def test_a_zero_vector_is_orthogonal_to_every_other():
    neighbors = wb.search(*(wb.embeddings([row], subject="a") for row in ([1, 2], [0, 0])), distance_metric="cosine")
    assert neighbors["distance"].item() == pytest.approx(1)


def test_a_copy_never_matches_itself():
    values, subjects = np.random.default_rng(0).normal(size=(80, 16)), np.arange(80) // 2
    noise = wb.embeddings(values, subject=subjects)
    doubled = wb.embeddings(np.tile(values, (2, 1)), subject=np.tile(subjects, 2), take=np.arange(160))
    assert get_rank1(noise, gallery=noise) == get_rank1(doubled) < 15
    with pytest.raises(wb.WorkbenchError, match="copy of itself"):
        wb.evaluate(noise[::2], gallery=noise[::2])


def test_a_mapped_or_differently_prepared_sequence_is_a_copy():
    values, subjects = np.random.default_rng(0).normal(size=(80, 16)), np.arange(80) // 2
    original, altered = (
        wb.embeddings(values + offset, subject=subjects, take=np.arange(80), dataset="study") for offset in (0, 0.01)
    )
    assert get_rank1(altered, gallery=original) == 100
    assert get_rank1(altered.assign_coords(source_digest=original["digest"].variable), gallery=original) < 15
    scores = wb.evaluate(
        altered.assign_attrs(preparation="clean=False"), gallery=original.assign_attrs(preparation="clean=True")
    )
    assert scores["mean_rank1"] < 15
    assert "probes were prepared with clean=False and the gallery with clean=True" in wb.table(scores).to_latex()


def test_a_clip_copied_as_another_take_is_excluded(demo):
    walks = demo.sel(view="090", condition="bg", subject=demo.subjects[:3])
    copies = wb.data.from_arrays([*walks, *walks], subject=walks.subjects * 2, take=[1, 1, 1, 2, 2, 2])
    with pytest.raises(wb.WorkbenchError, match="copy of itself"):
        wb.evaluate(wb.embed("gei", copies))


def test_a_match_from_the_probes_own_camera_does_not_count():
    roles = ["query"] + ["gallery"] * 3
    features = wb.embeddings([[0], [0.1], [1], [5]], subject=list("aaba"), camera=[1, 1, 2, 2], role=roles)
    assert wb.evaluate(features)["cmc"].values[:2].tolist() == [0, 100]
    assert get_rank1(features.assign_coords(camera="")) == 100
    with pytest.raises(wb.WorkbenchError, match="own camera"):
        wb.evaluate(features.assign_coords(camera=0))


@pytest.mark.parametrize("labels", [("take", "view"), ("take",), ("view",)])
def test_row_order_changes_nothing(labels):
    features = make_multi_view_embeddings()
    for label in {"take", "view"} - set(labels):
        features = features[features[label].values == "1"]
    results = []
    for rows in (features, features[np.random.default_rng(0).permutation(len(features))]):
        columns = {name: rows[name].values for name in ("subject", *labels)}
        results.append(wb.evaluate(wb.embeddings(rows.values, dims=DIMS, **columns)))
    xr.testing.assert_allclose(*(result.drop_vars("provenance") for result in results))


def test_rows_with_equal_labels_keep_their_input_order_and_say_so():
    labelled = make_gaussian_embeddings(6, 12, noise=1.5)
    features = wb.embeddings(labelled.values, subject=labelled["subject"], dims=DIMS)
    assert get_rank1(features[::-1]) == get_rank1(features) == get_rank1(labelled)
    assert "input order" in wb.evaluate(features).attrs["warning"]


def test_probes_come_from_other_videos_where_a_subject_has_them():
    takes = ["x.1", "x.2", "x.3", "y.1"] * 2 + ["z.1", "z.2"]
    features = wb.embeddings(np.arange(10)[:, None] + 0.5, subject=list("aaaabbbbcc"), take=takes)
    format_1 = features.assign_coords(direction="left")
    current = features.assign_coords(video=("sequence", list("1112333455")))
    for rows in (format_1, current):
        searches = wb.evaluate_probes(rows)
        assert searches["probe"].values.tolist() == ["a/y.1", "b/y.1", "c/z.2"]
        assert "1 of 3 probes share a video" in searches.attrs["warning"]


def test_unscored_rows_are_counted():
    features = make_gaussian_embeddings(20, 2)
    source = wb.table(wb.evaluate(features[::2], gallery=features[1:10:2]))["Source"].item()
    assert "20 probes, 5 gallery subjects" in source
    assert "15 of 20 probes have no mate" in source
    assert "8 sequences are neither" in wb.evaluate(make_gaussian_embeddings(4, protocol="casia-a")).attrs["warning"]


def test_a_gallery_of_one_subject_is_refused_or_not_searched():
    features = make_gaussian_embeddings(4)
    with pytest.raises(wb.WorkbenchError, match="one subject"):
        wb.evaluate(features[::2], gallery=features[1:6:2])
    scores = wb.evaluate(make_one_hot_embeddings(3, lambda subject, take, view: subject and (take, view) == ("01", 2)))
    assert scores["gallery_view"].values.tolist() == ["0", "1"]
    assert "not searched: 2" in scores.attrs["warning"]


def test_a_thousand_distinct_views_allocate_no_matrix():
    features = make_gaussian_embeddings(250, 4, view=np.arange(1000))
    assert wb.evaluate(features)["rank1"].size == 1
    with pytest.raises(wb.WorkbenchError, match=r"750 views.*Round the view labels"):
        wb.evaluate(features, protocol="casia-a")


def test_paired_differences_align_subjects_by_name():
    features = make_gaussian_embeddings(8, noise=1.5)
    scores = wb.evaluate(features)
    difference = compute_paired_difference(scores, scores.isel(subject=slice(None, None, -1)))
    assert difference["difference_interval"].values.tolist() == [0, 0]
    assert difference["headline_interval"].values == pytest.approx(scores["interval"].values)
    with pytest.raises(wb.WorkbenchError, match="same subject labels"):
        compute_paired_difference(wb.evaluate(features[6:]), wb.evaluate(features[:-6]))


def test_scoring_training_subjects_is_flagged(finished_run, few):
    assert "trained on 4" in wb.evaluate(wb.embed(finished_run.model, few)).attrs["warning"]
    assert "warning" not in wb.evaluate(wb.embed(finished_run.model, finished_run.validation)).attrs


def test_imported_features_of_training_subjects_are_flagged():
    features = make_gaussian_embeddings(4).assign_coords(split=("sequence", np.repeat(["train", "test"], 12)))
    assert "training subjects" in wb.evaluate(features).attrs["warning"]
    assert "warning" not in wb.evaluate(features[12:]).attrs


def test_the_energy_image_gets_its_known_score_on_casia_a(shared):
    scores = wb.evaluate(wb.embed("gei", wb.data.load(shared / "data/casia-a.zip", clean=False)))
    assert [scores["same_view"].item(), scores["mean_rank1"].item()] == pytest.approx([95.0, 17.1], abs=1)
    assert scores["cmc"].sel(rank=20) < scores["cmc_by_subject"].sel(rank=20) == 100


def test_grews_submission_and_unofficial_score(tmp_path):
    numbers = np.tile(np.arange(12), 2)
    features = wb.embeddings(
        np.eye(12)[[*numbers, 7, 3]],
        subject=[f"{number + 1:05d}" for number in numbers] + [""] * 2,
        take=[f"clip{number:04d}" for number in range(26)],
        role=["gallery"] * 24 + ["probe"] * 2,
        protocol="grew",
    )
    with pytest.raises(wb.WorkbenchError, match="12,000 probes"):
        wb.grew_submission(features, tmp_path / "s.zip")
    table = pd.read_csv(wb.grew_submission(features, tmp_path / "s.zip", partial=True))
    assert table.iloc[:, :3].values.tolist() == [["clip0024", 8, 8], ["clip0025", 4, 4]]
    assert table.shape == (2, 21)
    assert "Unofficial" in wb.evaluate(features).attrs["warning"]
