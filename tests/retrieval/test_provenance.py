import numpy as np
import pytest
import xarray as xr

import workbench as wb
from tests.support import ROOT, make_gaussian_embeddings
from workbench.core.provenance import ResultType, get_result_type, list_caveats
from workbench.retrieval.embeddings import validate_embeddings

SAMPLES = ROOT / "tests" / "samples" / "format-1"
OPERATIONS = {
    "re-wrap": lambda array: xr.DataArray(array.values, coords=array.coords, dims=array.dims),
    "drop_attrs": lambda array: array.drop_attrs(),
    "transpose": lambda array: array.T,
    "apply_ufunc": lambda array: xr.apply_ufunc(np.positive, array, keep_attrs=False),
    "concat halves": lambda array: xr.concat([array[:9], array[9:]], "sequence", combine_attrs="drop"),
    "concat rows": lambda array: xr.concat(list(array), "sequence", coords="different", compat="equals"),
    "integer take": lambda array: array.assign_coords(take=array["take"].astype(int)),
    "object labels": lambda array: array.assign_coords(subject=array["subject"].astype(object)),
    "scalar view": lambda array: array.assign_coords(view=90),
    "no names": lambda array: array.drop_vars("sequence"),
    "MultiIndex": lambda array: array.drop_vars("sequence").set_index(sequence=["subject", "take"]),
    "stale attributes": lambda array: xr.concat([make_gaussian_embeddings(2, model="other"), array], "sequence")[12:],
}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_xarray_operations_keep_the_score_and_the_provenance(operation):
    features = make_gaussian_embeddings(6, noise=1.5, protocol="casia-a", model="mine", dataset="study")
    features = validate_embeddings(features.assign_attrs(departures="stopped at step 3"))
    expected, actual = wb.evaluate(features), wb.evaluate(OPERATIONS[operation](features))
    assert actual["mean_rank1"].item() == expected["mean_rank1"].item()
    assert actual.attrs == expected.attrs
    assert (actual.attrs["protocol"], actual.attrs["departures"]) == ("casia-a", "stopped at step 3")


def test_embeddings_without_any_provenance_are_refused():
    with pytest.raises(wb.WorkbenchError, match="lack the coordinates provenance"):
        wb.evaluate(make_gaussian_embeddings(3).drop_vars("provenance").drop_attrs())


def test_assigned_attributes_apply_and_are_validated():
    features = make_gaussian_embeddings(3)
    attributes = wb.evaluate(features.assign_attrs(protocol="casia-a", dataset="study")).attrs
    assert (attributes["protocol"], attributes["dataset"]) == ("casia-a", "study")
    with pytest.raises(wb.WorkbenchError, match="origin 'rael'"):
        wb.evaluate(features.assign_attrs(origin="rael"))


def test_a_scalar_subject_labels_every_row():
    features = make_gaussian_embeddings(2)
    assert wb.search(features[0], features.assign_coords(subject="Ann"))["nearest"].item() == "Ann"


@pytest.mark.parametrize("field", ["fingerprint", "code"])
def test_two_models_are_refused_together(field):
    first, second = (validate_embeddings(make_gaussian_embeddings(3).assign_attrs({field: name})) for name in "ab")
    for call in (wb.evaluate, wb.project):
        with pytest.raises(wb.WorkbenchError, match="different models"):
            call(xr.concat([first, second], "sequence"))
    with pytest.raises(wb.WorkbenchError, match="different models"):
        wb.search(first.drop_attrs(), second.drop_attrs())


def test_joined_and_mapped_walks_keep_their_identity(demo):
    first = demo.sel(view="090", condition=["nm", "bg"], subject=demo.subjects[:2])
    second = wb.data.from_arrays(list(demo[-2:]), subject=first.subjects, dataset="other")
    original, joined = (wb.embed("gei", walks) for walks in (first, wb.data.concat_walks([first, second])))
    mapped = wb.embed("gei", first.map_clips(lambda clip: clip[::-1] // 2))
    for probes in (mapped, joined[: len(first)]):
        searches = wb.evaluate_probes(probes, gallery=original)
        assert searches["has_mate"].all()
        assert (searches["entry"].values != original["sequence"].values).all()
    assert wb.evaluate(original, gallery=joined, protocol="general")["gallery_subject_count"] == 4


def test_subjects_of_two_data_sets_stay_apart():
    first = make_gaussian_embeddings(4, dataset="first")
    values = make_gaussian_embeddings(4, seed=1).values[:, 0]
    second = wb.embeddings(values, subject=first["subject"], take=first["take"], dataset="second")
    scores = wb.evaluate(xr.concat([first, second], "sequence"))
    assert (scores["gallery_subject_count"], scores["mean_rank1"], scores.attrs["dataset"]) == (
        8,
        100,
        "first + second",
    )
    searches = wb.evaluate_probes(first[::2], gallery=xr.concat([first[1::2], second], "sequence"))
    assert searches["is_correct"].all()
    assert searches["nearest"].values[0] == "first:0-0"
    with pytest.raises(wb.WorkbenchError, match="different people"):
        wb.evaluate(first, gallery=second)
    with pytest.raises(wb.WorkbenchError, match="different protocols"):
        wb.evaluate(xr.concat([first, make_gaussian_embeddings(2, protocol="casia-a")], "sequence"))


def test_two_directories_of_one_study_are_matched_by_name_with_a_caveat():
    features = make_gaussian_embeddings(4)
    probes, gallery = features[::2].assign_coords(dataset="probe 0a1b2c"), features[1::2]
    scores = wb.evaluate(probes, gallery=gallery.assign_coords(dataset="gallery 3d4e5f"))
    assert scores["mean_rank1"] == 100
    assert "matched by name" in scores.attrs["warning"]


@pytest.mark.parametrize("value", [np.nan, np.inf, -1e30])
def test_invalid_values_name_their_rows(value):
    values = np.ones((4, 3))
    values[2, 1] = value
    with pytest.raises(wb.WorkbenchError, match=r"rows 2 \(c\)"):
        wb.embeddings(values, subject=list("abcd"))


def test_arrays_of_unknown_origin_are_not_called_real(demo):
    walks = demo.sel(view="090", condition="nm", subject=demo.subjects[:2])
    arrays = wb.data.from_arrays(list(walks), subject=walks.index["subject"], take=walks.index["take"])
    assert list_caveats(wb.evaluate(wb.embed("gei", arrays)))[0] == "measured on data of unknown origin"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("embeddings", ResultType.EMBEDDINGS),
        ("scores", ResultType.SCORES),
        ("sweep", ResultType.SWEEP),
        ("benchmark", ResultType.BENCHMARK),
        ("evidential-answers", ResultType.ANSWERS),
    ],
)
def test_format_1_results_get_their_type(name, expected):
    assert get_result_type(wb.load(SAMPLES / f"{name}.nc").drop_attrs()) is expected


def test_format_1_embeddings_give_their_saved_scores():
    expected, actual = wb.load(SAMPLES / "scores.nc"), wb.evaluate(wb.load(SAMPLES / "embeddings.nc").drop_attrs())
    xr.testing.assert_allclose(actual[list(expected)].drop_vars("provenance"), expected.drop_vars("provenance"))
    assert actual.attrs["departures"] == expected.attrs["departures"]


def test_pca_keeps_the_distances_within_a_plane():
    rng = np.random.default_rng(0)
    features = wb.embeddings(rng.normal(size=(30, 2)) @ np.linalg.qr(rng.normal(size=(50, 2)))[0].T + 3, subject="a")
    points, values = wb.project(features).values, features.values[:, 0]
    assert np.linalg.norm(points - points[0], axis=1) == pytest.approx(np.linalg.norm(values - values[0], axis=1), 1e-3)
    assert wb.project(features[0]).values.tolist() == [[0, 0]]
