"""Small silhouette sources for the tests of loading and storage. They do not depend on the synthetic generator."""

import pickle

import cv2
import numpy as np

import workbench as wb

SEQUENCE_PATHS = ("001/nm-01/090", "001/nm-05/090", "002/nm-01/090", "002/nm-05/090")


def draw_clip(seed, frame_count=8):
    """Return unaligned binary frames of a stick figure. Each seed gives other proportions."""
    torso_width, stride, head_radius = np.random.default_rng(seed).integers([6, 12, 6], [15, 30, 10]).tolist()
    clip = np.zeros((frame_count, 120, 160), np.uint8)
    for index, frame in enumerate(clip):
        x, offset = 50 + 2 * index, round(stride * np.sin(0.7 * index + seed))
        cv2.circle(frame, (x, 31), head_radius, 255, cv2.FILLED)
        cv2.ellipse(frame, (x, 56), (torso_width, 22), 0, 0, 360, 255, cv2.FILLED)
        for foot_x in (x - offset, x + offset):
            cv2.line(frame, (x, 72), (foot_x, 108), 255, 7)
    return clip


def write_frames(directory, clip, file_name="{:03d}.png", transform=lambda frame: frame):
    directory.mkdir(parents=True, exist_ok=True)
    for frame_number, frame in enumerate(clip, 1):
        path = directory / file_name.format(frame_number)
        path.write_bytes(cv2.imencode(path.suffix.lower(), transform(frame))[1].tobytes())


def write_source(root, sequence_paths=SEQUENCE_PATHS, **options):
    for seed, path in enumerate(sequence_paths):
        write_frames(root / path, draw_clip(seed), **options)
    return root


def write_pickle(root, content, file_name="090.pkl", protocol=4):
    directory = root / SEQUENCE_PATHS[0]
    directory.mkdir(parents=True, exist_ok=True)
    (directory / file_name).write_bytes(pickle.dumps(content, protocol))
    return root


def make_walks(subjects, first_seed=0, **options):
    """Return two takes of each subject."""
    clips = [draw_clip(first_seed + index) for index in range(2 * len(subjects))]
    return wb.data.from_arrays(clips, subject=np.repeat(subjects, 2), take=["1", "2"] * len(subjects), **options)


def assert_same_walks(actual, expected):
    for label in ("subject", "condition", "take", "view"):
        np.testing.assert_array_equal(actual.index[label], expected.index[label])
    for actual_clip, expected_clip in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(actual_clip, expected_clip)
