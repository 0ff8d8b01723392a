import multiprocessing
import pickle
import shutil

import numpy as np
import pytest
import xarray as xr

import workbench as wb
from tests.data.sources import assert_same_walks, draw_clip, make_walks, write_source
from workbench.data.walks import get_subject_keys

TINY_RUN = {"steps": 2, "widths": (4, 4, 8), "channels": 4, "parts": 2, "heads": 2, "pool_size": 8, "frames": 3}


@pytest.fixture(scope="module")
def lab():
    return make_walks(["ann", "bob"], dataset="lab", origin="synthetic")


@pytest.fixture(scope="module")
def street():
    return make_walks(["ann", "cyd"], first_seed=10, dataset="street", origin="real", protocol="casia-a", view="90")


def hide_legs(clip):
    clip[:, 40:] = 0
    return clip


def test_from_arrays_states_only_the_origin_that_it_is_given(lab):
    assert lab.index.attrs["origin"] == "synthetic"
    assert make_walks(["ann", "bob"], dataset="lab").index.attrs["origin"] == "unknown"


def test_from_arrays_reports_realignment(lab):
    assert wb.data.from_arrays(list(lab), subject="ann").report.empty
    realigned = wb.data.from_arrays([hide_legs(clip) for clip in lab], subject="ann")
    assert list(realigned.report["code"]) == ["realigned"] * len(lab)
    assert "realigned" in realigned.index.attrs["preparation"]


def test_preparation_reaches_the_embeddings():
    assert wb.embed("gei", make_walks(["ann"], clean=False)).attrs["preparation"] == "clean=False"


def test_map_clips_keeps_pixels_labels_and_identity(street):
    hidden = street.map_clips(hide_legs)
    for actual, original in zip(hidden, street, strict=True):
        assert original[:, 40:].any()
        np.testing.assert_array_equal(actual, hide_legs(original))
    xr.testing.assert_equal(hidden.index.drop_vars(["digest", "source_digest"]), street.index.drop_vars("digest"))
    assert hidden.index.attrs == street.index.attrs | {"preparation": "clean=True, map_clips(hide_legs)"}
    shortened = hidden.map_clips(lambda clip: clip[:3] > 0)
    assert list(shortened.index["frames"]) == [3] * 4
    np.testing.assert_array_equal(shortened.index["source_digest"], street.index["digest"])
    xr.testing.assert_identical(wb.data.load(hidden.path).index, hidden.index)
    xr.testing.assert_identical(street.map_clips(np.copy).index, street.index)


def test_map_clips_never_returns_a_stale_result(lab):
    settings = {"frame_count": 2}

    def truncate_clip(clip):
        return clip[: settings["frame_count"]]

    first = lab.map_clips(truncate_clip)
    settings["frame_count"] = 5
    assert (len(lab.map_clips(truncate_clip)[0]), len(first[0])) == (5, 2)


@pytest.mark.parametrize(
    "function",
    [lambda clip: None, lambda clip: clip[0], lambda clip: clip[:0], lambda clip: clip / 255, lambda clip: clip * 2.0],
    ids=["None", "one frame", "no frames", "0 to 1", "overflow"],
)
def test_map_clips_refuses_results_that_it_cannot_store_exactly(lab, function):
    with pytest.raises(wb.WorkbenchError, match="For ann/1, function returned"):
        lab.map_clips(function)


def test_concat_walks_keeps_subjects_of_different_data_sets_distinct(lab, street):
    both = wb.data.concat_walks([lab, street])
    assert both.subjects == ["bob", "cyd", "lab:ann", "street:ann"]
    assert get_subject_keys(both.index) == get_subject_keys(lab.index) + get_subject_keys(street.index)
    assert [both.index.attrs[name] for name in ("dataset", "protocol", "origin")] == [
        "lab + street",
        "general",
        "mixed",
    ]
    assert [part.subjects for part in both.split()] == [["lab:ann", "street:ann"], ["bob", "cyd"]]
    np.testing.assert_array_equal(list(both), [*lab, *street])
    assert wb.data.concat_walks([both, lab]).subjects == both.subjects
    assert both.sel(dataset="street").path == street.path


def test_concat_walks_of_one_data_set_restores_it(lab):
    xr.testing.assert_identical(wb.data.concat_walks(lab.split()).index, lab.index)
    augmented = wb.data.concat_walks([lab, lab.map_clips(hide_legs)])
    assert augmented.subjects == lab.subjects
    assert len(set(augmented.index["sequence"].values)) == 8
    assert list(augmented.index["source_digest"].values) == 2 * list(lab.index["digest"].values)


def test_concat_walks_of_conflicting_partitions_cannot_be_split(lab):
    partitions = [{"TRAIN_SET": [train], "TEST_SET": [test]} for train, test in (("ann", "bob"), ("bob", "ann"))]
    both = wb.data.concat_walks(wb.data.load(lab.path, partition=partition) for partition in partitions)
    with pytest.raises(wb.WorkbenchError, match="both the training and test sets"):
        both.split()


def test_concat_walks_requires_a_list_of_walks(lab):
    for argument in (lab, [], [lab, lab[0]], None):
        with pytest.raises(wb.WorkbenchError, match="Walks"):
            wb.data.concat_walks(argument)


def test_mapped_and_joined_walks_train_trace_save_and_reopen(lab, street, tmp_path):
    both = wb.data.concat_walks([lab, street.map_clips(hide_legs)])
    model = wb.load(wb.train(both, out=tmp_path / "run", **TINY_RUN).path).model
    embeddings = wb.embed(model, both)
    assert embeddings["seen"].all()
    assert wb.embed(model, street)["seen"].all()
    assert_same_walks(wb.load(wb.save(wb.trace(model, both), tmp_path / "trace.nc")).walks, both)
    reopened = wb.load(wb.save(both, tmp_path / "both"))
    xr.testing.assert_identical(wb.embed(model, reopened), embeddings)


def test_a_selection_reopens_from_its_index_and_from_a_pickle(lab, street, tmp_path):
    copy = wb.load(wb.save(lab, tmp_path / "lab"))
    selection = wb.data.concat_walks([street, copy])[[5, 0]]
    assert_same_walks(wb.data.Walks.from_index(selection.index, selection.get_store_header()), selection)
    assert_same_walks(pickle.loads(pickle.dumps(selection)), selection)
    shutil.rmtree(copy.path)
    with pytest.raises(wb.WorkbenchError, match="no longer at"):
        wb.data.Walks.from_index(selection.index, selection.get_store_header())


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_forked_process_opens_its_own_connection(lab):
    context = multiprocessing.get_context("fork")
    queue = context.SimpleQueue()
    with lab.stores[0]._connect():  # the child inherits this connection in use
        process = context.Process(target=lambda: queue.put((int(lab[0].sum()), len(lab.stores[0]._connections))))
        process.start()
    process.join(timeout=30)
    assert process.exitcode == 0
    assert queue.get() == (lab[0].sum(), 2)


def test_saving_a_selection_writes_nothing_of_the_other_subjects(tmp_path):
    source = write_source(tmp_path / "source", ["annabel/1", "annabel/2", "roberto/1", "roberto/2"])
    for subject in ("annabel", "roberto"):
        (source / subject / "1/002.png").write_bytes(b"")
    walks = wb.data.load(source)
    selection = walks.sel(subject="annabel")
    selection.index["age"] = ("sequence", [31, 31])
    path = wb.save(selection, tmp_path / "annabel")
    shutil.rmtree(walks.path)
    reopened = wb.data.load(path)
    xr.testing.assert_identical(reopened.index, selection.index)
    assert_same_walks(reopened, wb.data.load(source).sel(subject="annabel"))
    assert list(reopened.report["path"]) == ["annabel/1/002.png"]
    assert reopened.stores[0]._query("SELECT count(*) FROM pixels") == [(2,)]
    assert [file.name for file in path.iterdir() if b"roberto" not in file.read_bytes()] == ["walks.sqlite"]


def test_saving_walks_replaces_only_a_store_and_only_on_request(lab, tmp_path):
    path = wb.save(lab, tmp_path / "walks")
    with pytest.raises(wb.WorkbenchError, match="overwrite=True"):
        wb.save(lab, path)
    wb.save(wb.load(path).drop(subject="bob"), path, overwrite=True)
    assert wb.load(path).subjects == ["ann"]
    with pytest.raises(wb.WorkbenchError, match="holds other files"):
        wb.save(lab, tmp_path, overwrite=True)
    with pytest.raises(wb.WorkbenchError, match="in the cache"):
        wb.save(lab[:1], lab.path, overwrite=True)
    with pytest.raises(wb.WorkbenchError, match="holds other prepared data"):
        wb.data.load(write_source(tmp_path / "source"), out=path)


def test_the_summary_names_subjects_whose_walks_were_all_dropped(tmp_path):
    write_source(tmp_path, ["ann/1", "ann/2", "bob/1", "cyd/1"])
    for file in [*(tmp_path / "ann/2").iterdir(), *(tmp_path / "bob/1").iterdir()]:
        file.write_bytes(b"")
    (tmp_path / "dee").mkdir()
    (tmp_path / "dee/walk.mp4").write_bytes(b"")
    (tmp_path / "notes").mkdir()
    walks = wb.data.load(tmp_path, segmenter="background-subtraction")
    assert walks.summary()["subjects with every walk dropped"] == "bob, dee"
    assert "dropped: bob" in repr(wb.data.from_arrays([draw_clip(0), draw_clip(1) * 0], subject=["ann", "bob"]))


def test_an_invalid_selection_is_a_workbench_error(lab):
    assert len(lab[[]]) == 0
    for key in ([9], [True, False], ["ann"]):
        with pytest.raises(wb.WorkbenchError, match="Cannot select from 4 walks"):
            lab[key]
