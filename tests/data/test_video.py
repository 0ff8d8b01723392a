"""Videos, from file to walks. The pose segmenter runs with its real weights."""

import shutil
import struct
import sys
import tracemalloc
from dataclasses import replace
from itertools import islice
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from PIL import Image

import workbench as wb
from tests.drawn_video import GREEN, Walker, draw_frames, draw_reference_clip, write_video
from workbench.data.video import weights
from workbench.data.video.decoding import VideoReader
from workbench.data.video.detections import Box
from workbench.data.video.extraction import prepare_video
from workbench.data.video.splitting import split_track

SUBTRACTION = "background-subtraction"
RIGHTWARD = Walker(((0, 60), (1.4, 420)))
LEFTWARD = Walker(((0, 420), (1.4, 60)), shirt=GREEN, trousers=(60, 60, 60))
STATIONARY = Walker(((0, 240),))
REFERENCE_CLIP = draw_reference_clip()


def write_walkers(path, walkers, *, seconds=1.4, rate=25, codec="mp4v", **options):
    return write_video(path, draw_frames(walkers, seconds=seconds, rate=rate, **options), rate=rate, codec=codec)


def compute_energy_iou(clip, reference=REFERENCE_CLIP):
    energy, reference_energy = clip.mean(0), reference.mean(0)
    return np.minimum(energy, reference_energy).sum() / np.maximum(energy, reference_energy).sum()


def get_report_codes(walks, action):
    return walks.report.query("action == @action")["code"].tolist()


def read_frames(path):
    return list(VideoReader(path, path.name, 960))


@pytest.mark.parametrize(
    "segmenter", [None, SUBTRACTION, lambda image: image[..., 1] < 152 - 30 * (image[..., 0] < 190)]
)
def test_each_segmenter_recovers_the_silhouettes(tmp_path, segmenter):
    write_walkers(tmp_path / "ann" / "a.mp4", [Walker()], seconds=2)
    walks = wb.data.load(tmp_path, segmenter=segmenter)
    assert (walks.subjects, walks.index["direction"].item()) == (["ann"], "right")
    assert 32 <= len(walks[0]) <= 44  # 50 frames, less those at the borders
    assert compute_energy_iou(walks[0]) > 0.75
    assert get_report_codes(walks, "dropped") == []


def test_a_treadmill_under_a_moving_camera_and_changing_exposure_gives_a_walk(tmp_path):
    frames = draw_frames([STATIONARY], seconds=1.2, pan_speed=200)
    frames = (cv2.convertScaleAbs(frame, alpha=1 + 0.08 * np.sin(index)) for index, frame in enumerate(frames))
    (clip,) = wb.data.load(write_video(tmp_path / "a.mp4", frames))
    assert len(clip) >= 28
    assert compute_energy_iou(clip) > 0.75


def test_standing_frames_are_removed_and_a_slow_source_is_resampled(tmp_path):
    walker = Walker(((0, 60), (1, 240), (3, 240), (4, 420)), pause=(1, 3))
    walks = wb.data.load(write_walkers(tmp_path / "a.mp4", [walker], seconds=4, rate=10))
    assert len(walks) == 1
    assert 42 <= len(walks[0]) <= 56  # two seconds of walking at 25 Hz
    assert "standing" in get_report_codes(walks, "repaired")


def test_a_reversal_starts_a_new_walk_of_the_same_subject(tmp_path):
    walker = Walker(((0, 80), (1.2, 400), (2.4, 80)))
    walks = wb.data.load(write_walkers(tmp_path / "a.mp4", [walker], seconds=2.4, rate=15))
    assert (walks.subjects, walks.index["direction"].values.tolist()) == (["a"], ["right", "left"])


def test_a_track_is_split_only_where_position_and_heading_both_reverse():
    def count_parts(positions, heights, headings):
        track = [
            SimpleNamespace(center_x=x, box=Box(0, 0, 40, height), heading=heading)
            for x, height, heading in np.broadcast(positions, heights, headings)
        ]
        return len(list(split_track(track)))

    out_and_back = 40 - np.abs(np.arange(-40, 40))
    reversed_headings = np.repeat([1, -1], 40)
    assert count_parts(5 * out_and_back, 100, reversed_headings) == 2
    assert count_parts(0, 100 + 2 * out_and_back, 1j * reversed_headings) == 2  # towards the camera, then away
    assert count_parts(5 * out_and_back, 100, 1) == 1  # the camera overtakes the walker
    assert count_parts(np.arange(80), np.tile([100] * 7 + [60], 10), np.tile([1, -1], 40)) == 1  # noisy masks


def test_isolated_frames_are_removed(tmp_path):
    def segment_walker(image):
        nonlocal frame_index
        frame_index += 1
        mask = image[..., 1] < 120
        mask[:70, 238:243] |= 3 <= frame_index < 15  # a bar from the head to the frame's top
        return mask

    frame_index = -1
    prepared = prepare_video(write_walkers(tmp_path / "a.mp4", [STATIONARY], seconds=2), "a.mp4", segment_walker)
    assert [len(clip.frames) for clip in prepared.clips] == [35]
    assert {record.code for record in prepared.notes} >= {"truncated_body", "isolated_frames"}


@pytest.fixture(scope="module")
def passer_by_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("videos")
    passer_by = Walker(LEFTWARD.waypoints, height=110, ground_y=190, shirt=GREEN)
    write_walkers(directory / "ann" / "a.mp4", [passer_by, RIGHTWARD])
    return directory


def test_only_the_main_walker_gets_the_directory_name(passer_by_directory):
    walks = wb.data.load(passer_by_directory)
    assert (walks.subjects, walks.index["direction"].item()) == (["ann"], "right")
    assert get_report_codes(walks, "dropped") == ["secondary_walker"]


def test_the_explorer_shows_each_track_with_its_status(passer_by_directory):
    explorer = wb.explore.walks(wb.data.load(passer_by_directory))
    labels = [label for label, _ in explorer.controls["crossing"].widget.options]
    assert labels == ["Kept: ann/a.mp4#1", "Dropped: ann/a.mp4#2"]
    explorer.crossing = "ann/a.mp4#2"
    title = explorer.figures["stages"].layout.title
    assert title.text == labels[1]
    assert "main walker" in title.subtitle.text
    assert "secondary walker" in explorer.figures["damage"].data[0].y
    overlays = explorer.walks.preview(0)[:-160].astype(int)
    assert np.mean(overlays[..., 2] - overlays[..., 0] > 80) > 0.02  # blue masks on the video frames


def test_two_crossing_walkers_give_one_walk_each(tmp_path):
    walks = wb.data.load(write_walkers(tmp_path / "a.mp4", [LEFTWARD, RIGHTWARD]))
    assert walks.subjects == ["a", "a (walker 2)"]
    clips = dict(zip(walks.index["direction"].values, walks, strict=True))
    assert min(map(len, clips.values())) >= 22
    assert compute_energy_iou(clips["right"]) > 0.7
    assert compute_energy_iou(clips["left"][..., ::-1]) > 0.7


@pytest.mark.parametrize(
    ("walkers", "options", "segmenter", "expected_code"),
    [
        ([], {}, "pose", "no_person"),
        ([Walker(((0, 240),), pause=(0, 9))], {"rate": 10}, "pose", "standing"),
        ([Walker(RIGHTWARD.waypoints, height=300, ground_y=330)], {"rate": 10}, "pose", "truncated_body"),
        ([], {}, SUBTRACTION, "no_person"),
        ([replace(walker, height=90) for walker in (LEFTWARD, RIGHTWARD)], {}, SUBTRACTION, "multiple_regions"),
        ([RIGHTWARD], {"pan_speed": 100}, SUBTRACTION, "moving_camera"),
    ],
)
def test_an_unusable_video_is_reported_with_its_cause(tmp_path, walkers, options, segmenter, expected_code):
    prepared = prepare_video(write_walkers(tmp_path / "a.mp4", walkers, **options), "a.mp4", segmenter)
    assert (prepared.clips, {record.code for record in prepared.notes}) == ([], {expected_code})


def test_a_mask_without_a_head_is_dropped(tmp_path):
    def segment_legs(image):
        return (image[..., 1] < 120) & (np.arange(len(image)) > 135)[:, None]

    prepared = prepare_video(write_walkers(tmp_path / "a.mp4", [RIGHTWARD]), "a.mp4", segment_legs)
    assert not prepared.clips
    assert {record.code for record in prepared.notes} <= {"missing_head", "malformed_mask"}


def test_videos_of_masks_are_read_as_masks_in_any_container(tmp_path):
    frames = list(draw_frames([STATIONARY], seconds=1.2, as_masks=True))
    write_video(tmp_path / "white.ts", frames)
    write_video(tmp_path / "black.mp4", [255 - frame for frame in frames])
    write_video(tmp_path / "aligned.avi", np.stack([REFERENCE_CLIP] * 3, axis=-1), codec="MJPG")
    shutil.copy(tmp_path / "white.ts", tmp_path / "camcorder.MTS")
    first, *others = map(Image.fromarray, frames)
    first.save(tmp_path / "animated.gif", save_all=True, append_images=others, duration=40)
    walks = wb.data.load(tmp_path)
    assert walks.subjects == ["aligned", "animated", "black", "camcorder", "white"]
    assert min(map(compute_energy_iou, walks)) > 0.88


@pytest.mark.parametrize(("rate", "expected_count"), [(10, 20), (24, 48), (25, 50), (30, 50), (120, 51)])
def test_frames_are_indexed_at_25_hz(tmp_path, rate, expected_count):
    frames = read_frames(write_walkers(tmp_path / "a.mp4", [], seconds=2, rate=rate, size=(96, 54)))
    assert len(frames) == expected_count
    assert frames[-1].index == pytest.approx(25 * (2 - 1 / rate), abs=1)


def test_a_variable_frame_rate_follows_the_timestamps(tmp_path):
    first, *others = (Image.new("L", (32, 32), 100 + 10 * index) for index in range(5))
    first.save(tmp_path / "a.gif", save_all=True, append_images=others, duration=[40, 40, 120, 200, 40])
    assert [frame.index for frame in read_frames(tmp_path / "a.gif")] == [0, 1, 2, 5, 10]


def test_non_square_pixels_are_resampled(tmp_path):
    path = write_walkers(tmp_path / "a.avi", [], seconds=0.2, size=(96, 72), codec="MJPG")
    assert read_frames(path)[0].image.shape == (72, 96, 3)
    # The JFIF header of each frame has its pixel aspect ratio.
    content = cv2.imencode(".jpg", read_frames(path)[0].image)[1].tobytes()
    (tmp_path / "a.mjpeg").write_bytes(3 * (content[:13] + struct.pack(">BHH", 0, 4, 3) + content[18:]))
    assert read_frames(tmp_path / "a.mjpeg")[0].image.shape == (54, 96, 3)


def test_the_rotation_flag_is_applied(tmp_path):
    frames = (cv2.rotate(frame, cv2.ROTATE_90_COUNTERCLOCKWISE) for frame in draw_frames([RIGHTWARD], seconds=1.4))
    path = write_video(tmp_path / "a.mov", frames)
    identity, rotation = (
        struct.pack(">9i", *(value << 16 for value in row), 1 << 30)
        for row in ((1, 0, 0, 0, 1, 0, 0, 0), (0, 1, 0, -1, 0, 0, 0, 0))
    )
    before, _, after = path.read_bytes().rpartition(identity)
    path.write_bytes(before + rotation + after)
    assert compute_energy_iou(wb.data.load(path, segmenter=SUBTRACTION)[0]) > 0.75


def test_letterbox_bars_are_cropped(tmp_path):
    frames = (np.pad(frame, ((0, 0), (64, 64), (0, 0))) for frame in draw_frames([], seconds=0.2))
    assert read_frames(write_video(tmp_path / "a.mp4", frames))[0].image.shape == pytest.approx((270, 480, 3), abs=2)


@pytest.mark.parametrize("name", ["a.avi", "a.mkv", "a.mp4"])
@pytest.mark.parametrize("damage", ["none", "truncated", "zeroed"])
def test_a_damaged_file_is_reported(tmp_path, name, damage):
    path = write_walkers(tmp_path / name, [STATIONARY], size=(240, 136), seconds=2, as_masks=True)
    content = path.read_bytes()
    middle, length = len(content) // 2, len(content) // 5
    if damage != "none":
        path.write_bytes(content[:middle] + (bytes(length) + content[middle + length :] if damage == "zeroed" else b""))
    codes = {record.code for record in prepare_video(path, name, None).notes}
    assert bool(codes & {"damaged_video", "undecodable_video"}) == (damage != "none")


def test_memory_does_not_grow_with_frames(tmp_path):
    peak_bytes = []
    for seconds in (2.4, 9.6):
        path = write_walkers(tmp_path / f"{seconds}.mp4", [], seconds=seconds)
        tracemalloc.start()
        prepare_video(path, "a.mp4", "pose")
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[1] < 1.1 * peak_bytes[0]


def test_casia_b_video_names_give_its_labels(tmp_path):
    for subject in ("001", "002"):
        for take in ("01", "05"):
            walker = Walker(((0, 240),), height=170 + 5 * int(subject) + 3 * int(take))
            write_walkers(tmp_path / f"{subject}-nm-{take}-090.avi", [walker], as_masks=True)
    scores = wb.evaluate(wb.embed("gei", wb.data.load(tmp_path)))
    assert scores.attrs["protocol"] == "casia-b"


def test_a_file_name_does_not_make_its_walker_a_stranger(tmp_path):
    probe = wb.embed("starter", wb.data.load(write_walkers(tmp_path / "clip.mp4", [STATIONARY], as_masks=True)))
    answer = wb.Gallery(probe[:0], wb.openset.starter()).enrol(probe, subject="Ann").identify(probe)
    assert (answer["nearest"].item(), answer["outcome"].item()) == ("Ann", "")


def test_an_invalid_segmenter_is_refused(tmp_path):
    path = write_walkers(tmp_path / "a.mp4", [], seconds=0.2)
    with pytest.raises(wb.WorkbenchError, match=r"segmenter='sam'.*'pose'"):
        wb.data.load(path, segmenter="sam")
    with pytest.raises(wb.WorkbenchError, match="segmenter returned shape"):
        wb.data.load(path, segmenter=lambda image: image[:10, :10, 0])


def test_a_weights_directory_is_used_and_verified(tmp_path, monkeypatch):
    directory = shutil.copytree(weights.fetch_pose_weights(), tmp_path / "weights")
    monkeypatch.setenv(weights.DIRECTORY_VARIABLE, str(directory))
    assert weights.fetch_pose_weights() == directory
    (directory / weights.LANDMARK_FILE).write_bytes(b"corrupt")
    with pytest.raises(wb.WorkbenchError, match=f"{weights.LANDMARK_FILE} does not have SHA-256.*{SUBTRACTION}"):
        weights.fetch_pose_weights()


def test_a_failed_download_names_the_cause_and_the_other_segmenter(tmp_path, monkeypatch):
    path = write_walkers(tmp_path / "a.mp4", [RIGHTWARD])
    monkeypatch.delenv(weights.DIRECTORY_VARIABLE, raising=False)
    monkeypatch.setenv("GAIT_WORKBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    with pytest.raises(wb.WorkbenchError, match=f"No matching distribution.*{SUBTRACTION}"):
        wb.data.load(path)
    assert len(wb.data.load(path, segmenter=SUBTRACTION)) == 1


def test_a_missing_runtime_names_the_cause_and_the_other_segmenter(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert.interpreter", None)
    with pytest.raises(wb.WorkbenchError, match=f"ai-edge-litert.*{SUBTRACTION}"):
        wb.data.load(write_walkers(tmp_path / "a.mp4", [], seconds=0.2))


def test_a_kth_video_with_a_wall_shadow_gives_every_crossing(shared, tmp_path):
    (tmp_path / "alice").mkdir()
    shutil.copy(shared / "data" / "kth" / "person04_walking_d4_uncomp.avi", tmp_path / "alice")
    walks = wb.data.load(tmp_path)
    assert walks.subjects == ["alice"]
    assert walks.index["direction"].values.tolist() == ["left", "right"] * 2
    assert walks.index["frames"].min() >= 30
    assert walks.index["quality"].min() > 0.7


def test_background_subtraction_keeps_clean_kth_crossings_and_drops_the_others(shared):
    def prepare_kth_video(name):
        return prepare_video(shared / "data" / "kth" / f"{name}_uncomp.avi", name, SUBTRACTION)

    assert [clip.extras["direction"] for clip in prepare_kth_video("person01_walking_d1").clips] == [
        "left",
        "right",
    ] * 2
    for name in ("person05_walking_d1", "person04_walking_d3"):
        prepared = prepare_kth_video(name)
        assert not prepared.clips
        assert {record.action for record in prepared.notes} == {"dropped"}


def test_a_real_person_who_stands_gives_a_walk_without_the_standing_frames(shared, tmp_path):
    # One person enters, stands for about ten seconds, and leaves.
    frames = islice(VideoReader(shared / "data" / "room.mp4", "room.mp4", 960), 55, 200)
    walks = wb.data.load(write_video(tmp_path / "a.mp4", (frame.image for frame in frames), rate=10))
    assert len(walks) == 1
    assert 25 <= len(walks[0]) <= 75
    assert "standing" in get_report_codes(walks, "repaired")
