from dataclasses import replace

import numpy as np
import pytest
import xarray as xr

import workbench as wb
from tests.support import ROOT, make_gaussian_embeddings
from workbench.core.provenance import list_caveats

SAMPLES = ROOT / "tests" / "samples" / "format-1"


@pytest.fixture(scope="module")
def threshold():
    return wb.openset.fit(make_gaussian_embeddings(12, noise=0.3, seed=9), method="threshold")


def format_caveats(result):
    return " | ".join(list_caveats(result))


def test_enrol_remove_and_candidates(threshold):
    features = make_gaussian_embeddings(12, noise=0.2, seed=1)
    gallery = wb.Gallery(features[6::6], threshold)
    assert not gallery.identify(features[1])["accepted"].item()
    answers = gallery.enrol(features[0], subject="Ann").enrol(features[0], subject="Ann").identify(features[1], top=3)
    assert (len(gallery), answers["nearest"].item(), answers["accepted"].item()) == (12, "Ann", True)
    assert answers["candidates"].values[0, 0] == "Ann" and len(set(answers["candidates"].values[0])) == 3
    assert "Ann" not in gallery.remove("Ann").subjects
    with pytest.raises(wb.WorkbenchError, match="Nobody is enrolled"):
        gallery.remove(gallery.subjects).identify(features)


def test_leave_out_removes_named_subjects():
    enrolled, probes = wb.openset.leave_out(make_gaussian_embeddings(3), subject="0-1")
    assert (set(enrolled["subject"].values), len(set(probes["subject"].values))) == ({"0-0", "0-2"}, 3)
    with pytest.raises(wb.WorkbenchError, match=r"wb\.openset\.starter"):
        wb.Gallery(enrolled)


def test_embeddings_of_another_model_are_refused(threshold):
    first, second = make_gaussian_embeddings(3, model="first"), make_gaussian_embeddings(3, seed=1, model="second")
    gallery = wb.Gallery(first.assign_attrs(code="aaaa"), threshold)
    rewrapped = xr.DataArray(second.values, second.coords, second.dims)
    for probes in (second, rewrapped, xr.concat([first, second], "sequence"), first.assign_attrs(code="bbbb")):
        for call in (gallery.identify, gallery.enrol):
            with pytest.raises(wb.WorkbenchError, match="different models"):
                call(probes)
    with pytest.raises(wb.WorkbenchError, match=r"different models.*wb\.openset\.fit"):
        gallery.rejector = replace(threshold, source={"shape": [1, 25]})


def test_a_probe_never_matches_its_own_copy(threshold):
    noise = make_gaussian_embeddings(30, 2, noise=100)
    answers = wb.Gallery(noise, threshold).identify(noise)
    assert (answers["entry"] != answers["sequence"]).all()
    assert (answers["outcome"] == "known").mean() == pytest.approx(
        wb.evaluate(noise, gallery=noise)["mean_rank1"] / 100
    )
    assert "60 of 60 probes are enrolled" in format_caveats(answers)


def test_a_probe_with_every_entry_excluded_is_rejected(rejector, halves):
    gallery = wb.Gallery(halves[1][:1], rejector)
    answers = gallery.identify(halves[1][:1], top=2)
    for result in (answers, gallery.rejudge(answers, stranger_rate=0)):
        assert (result["nearest"].item(), result["accepted"].item(), result["uncertainty"].item()) == ("", False, 1)


def test_identify_agrees_with_the_search_table_under_the_camera_rule(threshold):
    features = make_gaussian_embeddings(20, noise=1.5, camera=np.tile([0, 1, 2], 40))
    enrolled, probes = wb.openset.leave_out(features, rate=0)
    answers, expected = wb.Gallery(enrolled, threshold).identify(probes), wb.evaluate_probes(features)
    assert answers["nearest"].values.tolist() == expected["nearest"].values.tolist()
    assert (answers["outcome"] == "known").values.tolist() == expected["is_correct"].values.tolist()


@pytest.mark.parametrize("protocol", ["casia-a", "general"])
def test_answers_say_when_same_view_matches_count(threshold, protocol):
    features = make_gaussian_embeddings(4, 8, view=np.tile(["0", "90"], 16), protocol=protocol)
    features = features.assign_coords(take=("sequence", np.tile(np.repeat(list("1234"), 2), 4)))
    enrolled, probes = wb.openset.leave_out(features)
    answers = wb.Gallery(enrolled, threshold).identify(probes)
    for text in (repr(wb.table(answers)), wb.plot.evidence(answers).layout.title.subtitle.text):
        assert "same-view matches count" in text
    cross_view = wb.Gallery(enrolled[enrolled.view == "0"], threshold).identify(probes[probes.view == "90"])
    assert "same-view" not in format_caveats(cross_view)


def test_answers_report_fitting_subjects_and_preparation(threshold):
    features = make_gaussian_embeddings(12, noise=0.3, seed=9)
    gallery = wb.Gallery(features[::2].assign_attrs(preparation="clean=True"), threshold)
    caveats = format_caveats(gallery.identify(features[1::2].assign_attrs(preparation="clean=False")))
    assert "fitted on 12 of these subjects" in caveats
    assert "prepared with clean=False and the gallery with clean=True" in caveats


def test_subjects_of_two_named_data_sets_stay_apart(threshold, tmp_path):
    first = make_gaussian_embeddings(3, noise=0.1, dataset="first")
    second = make_gaussian_embeddings(3, noise=0.1, seed=1, dataset="second").assign_coords(
        subject=("sequence", first.subject.values)
    )
    gallery = wb.Gallery(first[::2], threshold)
    assert set(gallery.identify(second)["outcome"].values) == {"stranger"}
    gallery = wb.load(gallery.enrol(second[::2]).save(tmp_path / "gallery"))
    assert len(gallery.subjects) == 6
    assert set(gallery.identify(second[1::2])["outcome"].values) == {"known"}


def test_one_subject_from_two_directories_stays_one_subject(threshold, tmp_path):
    monday, friday = (
        make_gaussian_embeddings(3, dataset="monday 0a1b2c"),
        make_gaussian_embeddings(3, dataset="friday 3d4e5f"),
    )
    gallery = wb.Gallery(monday[::6], threshold).enrol(friday[1::6])
    assert wb.load(gallery.save(tmp_path / "gallery")).subjects == gallery.subjects == ["0-0", "0-1", "0-2"]
    assert "joined by subject name" in format_caveats(gallery.identify(monday[2::6]))


@pytest.mark.parametrize("initial_count", [0, 2])
def test_renaming_leaves_no_trace_of_the_old_name(threshold, tmp_path, initial_count):
    values = make_gaussian_embeddings(1, 2, noise=0.1, seed=5).values[:, 0]
    named = wb.embeddings(values, subject="Zelda", take=["zelda_1", "zelda_2"], dataset="Zelda.mp4 0a1b2c")
    named = named.assign_coords(notes=("sequence", ["filmed at Zelda's", ""]))
    initial = make_gaussian_embeddings(2, 1) if initial_count else named[:0]
    gallery = wb.Gallery(initial, threshold).enrol(named[0], subject="P17")
    assert b"zelda" not in gallery.save(tmp_path / "gallery").read_bytes().lower()
    assert gallery.identify(named)["entry"].values.tolist() == ["P17/P17_1"] * 2


def test_removing_leaves_no_trace_of_the_subject(threshold, tmp_path):
    named = wb.embeddings(np.ones((1, 24)), subject="Zelda", dataset="Zelda.mp4 0a1b2c")
    for index, gallery in enumerate(
        [wb.Gallery(named, threshold), wb.Gallery(named, threshold).enrol(make_gaussian_embeddings(2, 1))]
    ):
        path = gallery.remove("Zelda").save(tmp_path / str(index))
        assert b"zelda" not in path.read_bytes().lower()
        assert len(wb.load(path).enrol(make_gaussian_embeddings(1, 1, seed=3))) == 2 * index + 1


def test_coordinates_survive_enrolment_and_saving(threshold, tmp_path):
    features, date = make_gaussian_embeddings(3, 1), np.datetime64("2026-05-01", "s")
    gallery = wb.Gallery(features[:2].assign_coords(consent=("sequence", [True, True]), signed=date), threshold)
    gallery.enrol(features[2].assign_coords(site="lab", age=41))
    entries = wb.load(gallery.save(tmp_path / "gallery")).entries
    xr.testing.assert_identical(entries, gallery.entries)
    assert entries["consent"].values.tolist() == [True, True, False]
    assert entries["site"].values.tolist() == ["", "", "lab"]
    np.testing.assert_equal(entries["age"].values, [np.nan, np.nan, 41])
    np.testing.assert_equal(entries["signed"].values, np.array([date, date, "NaT"], date.dtype))


def test_rejudge_refuses_answers_of_a_changed_gallery(threshold, tmp_path):
    enrolled, probes = wb.openset.leave_out(make_gaussian_embeddings(6, noise=0.3))
    gallery = wb.Gallery(enrolled, threshold)
    answers = wb.load(wb.save(gallery.identify(probes), tmp_path / "answers.nc"))
    expected = wb.Gallery(enrolled, threshold.with_settings(false_accept_rate=0.5)).identify(probes)
    reopened = wb.load(gallery.save(tmp_path / "gallery"))
    xr.testing.assert_identical(reopened.rejudge(answers, false_accept_rate=0.5), expected)
    for changed in (gallery.remove(gallery.subjects[0]), reopened.enrol(probes[0], subject="new")):
        with pytest.raises(wb.WorkbenchError, match=r"gallery\.identify\(probes\) again"):
            changed.rejudge(answers, false_accept_rate=0.5)
    with pytest.raises(wb.WorkbenchError, match="no longer holds"):
        gallery.rejudge(answers.drop_attrs())


@pytest.mark.parametrize("method", ["evidential", "residual", "threshold-metric"])
def test_format_1_galleries_give_their_saved_answers(method):
    gallery, expected = wb.load(SAMPLES / f"{method}-gallery.safetensors"), wb.load(SAMPLES / f"{method}-answers.nc")
    actual = gallery.identify(wb.load(SAMPLES / "probes.nc"), top=expected.sizes.get("rank", 1))
    for name, variable in expected.data_vars.items():
        if variable.dtype.kind == "f":
            np.testing.assert_allclose(actual[name], variable, atol=1e-4)
        else:
            np.testing.assert_array_equal(actual[name], variable)
    assert actual.attrs["cut"] == pytest.approx(expected.attrs["cut"])
    assert gallery.rejudge(expected)["nearest"].equals(expected["nearest"])
