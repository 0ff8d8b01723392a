"""Sources in every packaging and image format give the same walks, and invalid ones give a clear error."""

import io
import os
import pickle
import shutil
import tarfile
import zipfile

import cv2
import numpy as np
import pytest
from PIL import Image

import workbench as wb
from tests.data.sources import assert_same_walks, draw_clip, write_frames, write_pickle, write_source
from workbench.core.pickling import dump_by_value
from workbench.data.video.segmenters import compute_segmenter_key

TAR_CODECS = ["gz", "bz2", "xz", "zst"]
ZIP_CODECS = ["ZIP_STORED", "ZIP_DEFLATED", "ZIP_BZIP2", "ZIP_LZMA", "ZIP_ZSTANDARD"]


@pytest.fixture(scope="module")
def reference_source(tmp_path_factory):
    return write_source(tmp_path_factory.mktemp("reference"))


@pytest.fixture(scope="module")
def expected(reference_source):
    return wb.data.load(reference_source)


def invert_bytes(path, offset, byte_count=8):
    content = np.frombuffer(path.read_bytes(), np.uint8).copy()
    content[offset : offset + byte_count] ^= 0xFF
    path.write_bytes(content)


def test_a_missing_or_empty_source_names_the_next_step(tmp_path):
    with pytest.raises(wb.WorkbenchError, match="Check the spelling"):
        wb.data.load(tmp_path / "missing")
    with pytest.raises(wb.WorkbenchError, match=r"is empty\. Point at"):
        wb.data.load(tmp_path)


def test_an_unrecognised_source_lists_its_files_and_the_supported_layouts(tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "a.docx").touch()
    with pytest.raises(wb.WorkbenchError, match=r"(?s)notes/a\.docx.*casia-b"):
        wb.data.load(tmp_path)


def test_invalid_frames_are_reported_and_the_others_kept(tmp_path, capfd):
    directory = write_source(tmp_path) / "001/nm-01/090"
    (directory / "002.png").write_bytes(b"")
    (directory / "003.png").write_bytes((directory / "003.png").read_bytes()[:90])
    walks = wb.data.load(tmp_path)
    assert len(walks[0]) == 6
    assert list(walks.report["path"]) == ["001/nm-01/090/002.png", "001/nm-01/090/003.png"]
    assert "png" not in capfd.readouterr().err.lower()


@pytest.mark.filterwarnings("error")
def test_empty_blank_and_short_sequences_are_reported_with_codes(tmp_path):
    write_source(tmp_path)
    (tmp_path / "001/nm-02/000").mkdir(parents=True)
    write_frames(tmp_path / "001/nm-02/018", draw_clip(0) * 0)
    write_frames(tmp_path / "001/nm-02/036", draw_clip(0)[:3])
    report = wb.data.load(tmp_path).report
    assert list(report["code"]) == ["directory_without_data", "no_usable_frames", "short_sequence"]
    for text, reason in zip(["empty", "blank", "3 frames"], report["reason"], strict=True):
        assert text in reason


@pytest.mark.parametrize("packaging", ["doubled", "top directory", "zip of tars", "beside its archive"])
def test_packaging_does_not_change_the_walks(tmp_path, expected, packaging):
    tree, source = write_source(tmp_path / "tree"), tmp_path / "source"
    if packaging == "doubled":
        for subject in ("001", "002"):
            shutil.copytree(tree / subject, source / subject / subject)
    elif packaging == "top directory":
        shutil.copytree(tree, source / "GaitDatasetB-silh")
    elif packaging == "beside its archive":
        shutil.make_archive(tree / "001", "zstdtar", tree, "001")
        source = tree
    else:
        for subject in ("001", "002"):
            shutil.make_archive(tree / subject, "gztar", tree, subject)
            shutil.rmtree(tree / subject)
        source = shutil.make_archive(source, "zip", tree)
    assert_same_walks(wb.data.load(source), expected)


@pytest.mark.parametrize("codec", ZIP_CODECS)
def test_each_zip_codec_is_read_and_a_damaged_member_is_an_error(tmp_path, reference_source, expected, codec):
    path = tmp_path / "data.zip"
    with zipfile.ZipFile(path, "w", getattr(zipfile, codec)) as archive:
        for file in sorted(reference_source.rglob("*.png")):
            archive.write(file, file.relative_to(reference_source))
        member = archive.infolist()[3]
    assert_same_walks(wb.data.load(path), expected)
    for offset in (0, member.compress_size // 2):
        damaged_path = tmp_path / f"damaged-{offset}.zip"
        shutil.copy(path, damaged_path)
        invert_bytes(damaged_path, member.header_offset + len(member.FileHeader()) + offset)
        with pytest.raises(wb.WorkbenchError, match=f"damaged or truncated .member {member.filename}"):
            wb.data.load(damaged_path)


@pytest.mark.parametrize("codec", TAR_CODECS)
def test_each_tar_codec_is_read_and_damage_is_an_error(tmp_path, reference_source, expected, codec):
    path = tmp_path / f"data.tar.{codec}"
    with tarfile.open(path, f"w:{codec}") as archive:
        archive.add(reference_source, ".")
    assert_same_walks(wb.data.load(path), expected)
    content = path.read_bytes()
    path.write_bytes(content[:-3])
    with pytest.raises(wb.WorkbenchError, match="damaged or truncated"):
        wb.data.load(path)
    if codec != "zst":  # tarfile writes zstd without a checksum, so only truncation is always detected
        path.write_bytes(content)
        invert_bytes(path, len(content) // 2)
        with pytest.raises(wb.WorkbenchError, match="damaged or truncated"):
            wb.data.load(path)


def test_a_damaged_or_missing_tar_header_is_not_treated_as_the_end(tmp_path, reference_source):
    path = tmp_path / "data.tar"
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
        archive.add(reference_source, ".")
    with tarfile.open(path) as archive:
        offset = archive.getmember("./002").offset
    invert_bytes(path, offset)
    with pytest.raises(wb.WorkbenchError, match="invalid header"):
        wb.data.load(path)
    os.truncate(path, offset)
    with pytest.raises(wb.WorkbenchError, match="no end-of-archive marker"):
        wb.data.load(path)


def test_tar_links_are_followed_only_inside_the_archive(tmp_path):
    directory = write_source(tmp_path / "tree") / "001/nm-01/090"
    write_frames(tmp_path / "outside", draw_clip(5)[:1])
    (directory / "009.png").hardlink_to(directory / "001.png")
    (directory / "010.png").symlink_to("002.png")
    (directory / "011.png").symlink_to(tmp_path / "outside/001.png")
    clip = wb.data.load(shutil.make_archive(tmp_path / "data", "tar", tmp_path / "tree"))[0]
    np.testing.assert_array_equal(clip[8:], clip[:2])


def test_unusual_paths_and_system_files_are_ignored(tmp_path, monkeypatch, expected):
    root = write_source(tmp_path / "mes données 步态")
    for name in (
        ".DS_Store",
        "__MACOSX/001/._x.png",
        *(f"001/nm-01/090/{n}" for n in ("Thumbs.db", "._1.png", "a.gif")),
    ):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"invalid")
    original_paths = sorted(root.rglob("*"))
    root.chmod(0o555)
    monkeypatch.chdir(tmp_path)
    walks = wb.data.load(root.name)
    assert_same_walks(walks, expected)
    assert walks.report.empty
    assert sorted(root.rglob("*")) == original_paths


def test_frames_are_read_in_numeric_order(tmp_path):
    write_frames(tmp_path / "ann" / "one", draw_clip(0, 12), "{}.png")
    assert np.array_equal(wb.data.load(tmp_path)[0], wb.data.from_arrays([draw_clip(0, 12)], subject="ann")[0])


@pytest.mark.parametrize(
    ("file_name", "transform"),
    [
        pytest.param("{:03d}.png", lambda frame: frame // 255, id="0 and 1"),
        pytest.param("{:03d}.png", lambda frame: np.dstack([frame] * 3), id="RGB"),
        pytest.param("{:03d}.png", lambda frame: frame.astype(np.uint16) * 257, id="16-bit"),
        pytest.param("{:03d}.png", lambda frame: 255 - frame, id="dark on white"),
        pytest.param("{:03d}.PNG", lambda frame: frame, id="uppercase"),
        pytest.param("{:03d}.bmp", lambda frame: frame, id="BMP"),
        pytest.param("{:03d}.jpg", lambda frame: frame, id="JPEG"),
    ],
)
def test_the_image_format_does_not_change_the_walks(tmp_path, expected, file_name, transform):
    assert_same_walks(wb.data.load(write_source(tmp_path, file_name=file_name, transform=transform)), expected)


def test_palette_images_are_read(tmp_path, expected):
    for file in write_source(tmp_path).rglob("*.png"):
        image = Image.fromarray(cv2.imread(str(file), 0) // 255)
        image.putpalette([0, 0, 0, 128, 0, 0])
        image.save(file)
    assert_same_walks(wb.data.load(tmp_path), expected)


@pytest.mark.parametrize("shape", [(64, 64), (64, 44), (128, 128), (128, 88)])
def test_pickles_of_every_aligned_shape_are_cropped_once(tmp_path, expected, shape):
    frames = expected[0].repeat(shape[0] // 64, 1).repeat(shape[0] // 64, 2)
    margin = (shape[0] - shape[1]) // 2
    walks = wb.data.load(write_pickle(tmp_path, frames[..., margin : shape[0] - margin].copy()))
    assert np.array_equal(walks[0][..., 10:54], expected[0][..., 10:54])


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 1, 0), (1, 2, 0), (0, 2, 1)])
def test_pickles_of_every_memory_order_give_the_same_frames(tmp_path, expected, axes, protocol):
    frames = expected[0].transpose(axes).copy().transpose(np.argsort(axes))
    assert np.array_equal(wb.data.load(write_pickle(tmp_path, frames, protocol=protocol))[0], expected[0])


def test_among_several_pickles_the_silhouettes_are_selected_or_the_candidates_listed(tmp_path, expected):
    write_pickle(tmp_path, np.zeros((8, 17, 3)), "pose.pkl")
    assert np.array_equal(wb.data.load(write_pickle(tmp_path, expected[0], "a.pkl"))[0], expected[0])
    with pytest.raises(wb.WorkbenchError, match=r"a\.pkl.*b\.pkl"):
        wb.data.load(write_pickle(tmp_path, expected[1], "b.pkl"))


def test_a_pickle_that_names_a_function_is_refused(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    with pytest.raises(wb.WorkbenchError, match="refused"):
        wb.data.load(write_pickle(tmp_path / "data", DirectoryCreator()))
    assert not (tmp_path / "created").exists()


def test_a_segmenter_with_unresolved_annotations_has_a_stable_cache_key():
    def make_segmenter(threshold):
        def segment(frame: NeverImported, *, channel: NeverImported = 1):  # noqa: F821
            return frame[..., channel] > threshold

        return segment

    assert pickle.loads(dump_by_value(make_segmenter(1)))(np.array([0, 2, 0]))
    keys = [compute_segmenter_key(make_segmenter(threshold)) for threshold in (1, 1, 2)]
    assert keys[0] == keys[1] != keys[2]


def test_archive_members_outside_the_archive_are_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("../out.png", b"x")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("../out.png"), io.BytesIO())
    for name in ("a.zip", "a.tar"):
        with pytest.raises(wb.WorkbenchError, match="absolute path or contains"):
            wb.data.load(tmp_path / name)


def test_an_encrypted_archive_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "train.zip", "w") as archive:
        archive.writestr("a/1.png", b"x")
        archive.infolist()[0].flag_bits |= 1
    with pytest.raises(wb.WorkbenchError, match="Unpack it first"):
        wb.data.load(tmp_path / "train.zip")


def test_input_above_the_limits_is_refused(tmp_path):
    write_frames(tmp_path / "tree/ann/1", np.zeros((1, 2, 9000), np.uint8))
    with pytest.raises(wb.WorkbenchError, match="limit is 8192"):
        wb.data.load(tmp_path / "tree")
    with pytest.raises(wb.WorkbenchError, match="limit is 100,000"):
        wb.data.from_arrays([np.broadcast_to(draw_clip(0)[0], (100_001, 120, 160))], subject="a")
    with zipfile.ZipFile(tmp_path / "large.zip", "w") as archive:
        archive.writestr("a/1.png", b"x")
        archive.infolist()[0].file_size = 1 << 30
    member = tarfile.TarInfo("a/1.png")
    member.size = 1 << 30
    (tmp_path / "large.tar").write_bytes(member.tobuf())
    for name in ("large.zip", "large.tar"):
        with pytest.raises(wb.WorkbenchError, match="expands"):
            wb.data.load(tmp_path / name)
