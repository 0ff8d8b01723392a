import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import workbench as wb
from tests.data.sources import write_source
from workbench.data.datasets import get_card_name, resolve_layout
from workbench.data.labelling import label_clips

CASES = {
    "casia-a": ("fyc/45_2", {"subject": "fyc", "view": "45", "take": "2", "condition": ""}),
    "casia-b": ("075/bg-02/108", {"subject": "075", "condition": "bg", "take": "02", "view": "108", "split": "test"}),
    "oumvlp": ("Silhouette_195-01/10307", {"subject": "10307", "take": "01", "view": "195", "split": "test"}),
    "gait3d": ("2D_Silhouettes/0002/camid33_videoid2/seq0", {"subject": "0002", "camera": "33", "take": "seq0"}),
    "grew": ("train/00001/4XPn5Z28", {"subject": "00001train", "take": "4XPn5Z28", "split": "train"}),
    "plain": ("ann/monday/first", {"subject": "ann", "take": "monday/first"}),
}


@pytest.mark.parametrize("layout", CASES)
def test_layouts_are_recognised_and_have_a_card(tmp_path, layout):
    directory, labels = CASES[layout]
    walks = wb.data.load(write_source(tmp_path, [directory]))
    assert walks.index.attrs["layout"] == layout
    assert {name: walks.index[name].item() for name in labels} == labels
    assert "Terms" in walks.card


def label_paths(paths, layout=None, pattern=None, **extras):
    """Label directories of frames, and videos with two crossings each, without reading any file."""
    clips = []
    for path in paths:
        if path.endswith(".avi"):
            crossings = [{"video": path, "crossing": number, **extras} for number in (1, 2)]
            clips += [SimpleNamespace(path=f"{path}#{row['crossing']}", sample="", extras=row) for row in crossings]
        else:
            clips.append(SimpleNamespace(path=path, sample="001.png", extras={}))
    return label_clips(clips, Path("/data/corpus.zip"), resolve_layout(layout, pattern))


def get_labels(labelling, name):
    return [labels[name] for _, labels in labelling.rows]


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["ann/monday/first", "ann/monday/second"], ["ann", "ann"]),
        (["ann/monday/first", "ann/tuesday/first"], ["ann", "ann"]),
        (["data/ann/session1/a", "data/ann/session2/a"], ["ann", "ann"]),
        (["corpus/ann/1", "corpus/ann/2"], ["ann", "ann"]),
        (["lab/spring/ann/1", "lab/spring/bob/1"], ["ann", "bob"]),
        (["ann/monday/first", "bob/monday/first"], ["ann", "bob"]),
    ],
)
def test_the_subject_of_a_plain_tree(paths, expected):
    assert get_labels(label_paths(paths), "subject") == expected


def test_a_pattern_keeps_the_named_layouts_split():
    labelling = label_paths(
        [f"090/{n:03d}/nm-01" for n in range(1, 125)], "casia-b", "{view}/{subject}/{condition}-{take}"
    )
    assert get_labels(labelling, "split") == ["train"] * 74 + ["test"] * 50
    assert labelling.dataset == "casia-b"
    assert label_paths(["090/ann/nm-01"], "casia-b", "{view}/{subject}/{condition}-{take}").dataset is None


@pytest.mark.parametrize(
    ("subjects", "views", "expected"),
    [
        ([125], range(0, 181, 18), None),
        (range(1, 21), [90], None),
        (range(1, 125), [45], None),
        ([75], range(0, 181, 18), "casia-b"),
        (range(1, 125), [90], "casia-b"),
    ],
)
def test_data_that_borrows_casia_b_naming_is_not_called_casia_b(subjects, views, expected):
    labelling = label_paths([f"{subject:03d}/nm-01/{view:03d}" for subject in subjects for view in views])
    assert (labelling.layout.protocol_name, labelling.dataset) == ("casia-b", expected)
    assert get_card_name({"layout": "casia-b", "dataset": expected or "mine"}) == (expected or "own-data")


def test_videos_with_casia_b_names_get_its_silhouettes_labels():
    labelling = label_paths(["001-nm-01-090.avi", "001-nm-05-090.avi"])
    assert get_labels(labelling, "take") == ["01", "01", "05", "05"]
    assert len(set(get_labels(labelling, "video"))) == 2


@pytest.mark.parametrize(
    ("directories", "layout", "expected"),
    [
        (("alice/", "bob/"), None, {"alice", "bob"}),
        (("alice/", "bob/"), "kth", {"01", "04"}),
        (("walking/", "walking/"), None, {"01", "04"}),
        (("train/", "test/"), None, {"01", "04"}),
        (("", ""), None, {"01", "04"}),
    ],
)
def test_kth_videos_take_the_names_of_their_subjects_directories(directories, layout, expected):
    paths = [f"{name}person{n}_walking_d1_uncomp.avi" for name, n in zip(directories, ("01", "04"), strict=True)]
    labelling = label_paths(paths, layout)
    assert set(get_labels(labelling, "subject")) == expected
    assert get_labels(labelling, "take") == ["1", "2"] * 2


def test_a_secondary_walker_never_gets_the_subjects_name():
    assert set(get_labels(label_paths(["ann.avi"], walker=2), "subject")) == {"ann (walker 2)"}
    labelling = label_paths(["ann/first", "ann/second.avi"], walker=2)
    assert get_labels(labelling, "take") == ["first"]
    assert [record.action for record in labelling.records] == ["dropped"] * 2


def test_a_pattern_reads_any_other_tree(tmp_path):
    walks = wb.data.load(write_source(tmp_path, ["left/ann_1", "right/bob_2"]), pattern="{view}/{subject}_{take}")
    assert walks.index["sequence"].values.tolist() == ["ann/1/left", "bob/2/right"]
    with pytest.raises(wb.WorkbenchError, match="Did you mean 'subject'"):
        wb.data.load(tmp_path, pattern="{subjet}")


def test_grews_halves_are_different_people_and_its_probes_unnamed(tmp_path):
    walks = wb.data.load(
        write_source(tmp_path, ["train/00001/aaaaaaa1", "test/gallery/00001/aaaaaaa2", "test/probe/aaaaaaa3"])
    )
    train, test = walks.split()
    assert (train.subjects, test.subjects, len(test)) == (["00001train"], ["00001"], 2)


def test_a_partition_gives_the_split_and_the_probes(tmp_path):
    directories = ["0000/camid0_videoid2/seq0", "0001/camid0_videoid2/seq0", "0001/camid3_videoid2/seq0"]
    partition = {"TRAIN_SET": ["0000"], "TEST_SET": ["0001", "0009"], "PROBE_SET": ["0001-camid3_videoid2-seq0"]}
    (tmp_path / "split.json").write_text(json.dumps(partition), encoding="utf-8-sig")
    walks = wb.data.load(write_source(tmp_path / "data", directories), partition=tmp_path / "split.json")
    assert walks.index["role"].values.tolist() == ["train", "gallery", "probe"]
    assert "0009" in set(walks.report["path"])


def test_the_first_casia_b_subjects_alone_have_no_standard_test_set(tmp_path):
    walks = wb.data.load(write_source(tmp_path))
    with pytest.raises(wb.WorkbenchError, match=r"test set is absent.*split\(train=1\)"):
        walks.split()
    assert [side.subjects for side in walks.split(train=1)] == [["001"], ["002"]]


def test_selection_and_validation(demo):
    train, validation, test = demo.split(validation=3)
    assert [len(side.subjects) for side in (train, validation, test)] == [7, 3, 10]
    assert len(demo.sel(view="090")) + len(demo.drop(view="090")) == len(demo)
    with pytest.raises(wb.WorkbenchError, match="Labels are text"):
        demo.sel(view=90)


def test_synthetic_walkers_depend_only_on_their_seed():
    two, three, other = (
        wb.data.synthetic_walks(n, scene="varied", seed=seed, workers=1) for n, seed in ((2, 7), (3, 7), (2, 8))
    )
    assert np.array_equal(two[9], three[9])
    assert not np.array_equal(two[9], other[9])


def test_the_demo_has_eleven_views_of_three_conditions_and_side_views_stride(demo):
    assert (len(set(demo.index["view"].values)), set(demo.index["condition"].values)) == (11, {"nm", "bg", "cl"})
    front, side = (
        np.mean([(clip[:, 50:].max((0, 1)) > 127).sum() for clip in demo.sel(view=view)]) for view in ("000", "090")
    )
    assert side > 1.5 * front
