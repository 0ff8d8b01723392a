import cv2
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.data.sources import draw_clip
from workbench.data.alignment import align, remove_specks


def test_alignment_matches_the_reference_pixel_for_pixel(shared):
    walks = wb.data.load(shared / "data" / "casia-a.zip", clean=False)
    for key, expected in np.load(shared / "reference" / "aligned.npz").items():
        subject, view, take = key.replace("_", "-").split("-")
        assert np.array_equal(walks.sel(subject=subject, view=view, take=take)[0], expected)


@given(st.integers(0, 60), st.integers(0, 39))
def test_alignment_ignores_empty_rows_and_centres_the_figure(top_padding, seed):
    frame = draw_clip(seed)[0]
    aligned = align(np.pad(frame, ((top_padding, 60 - top_padding), (0, 0))))
    assert np.array_equal(aligned, align(frame))
    assert aligned[0].any() and aligned[-1].any()
    assert aligned[:, :32].sum() <= aligned.sum() / 2 < aligned[:, :33].sum()


def test_a_speck_far_above_the_head_does_not_shrink_the_body():
    noisy_clip = draw_clip(0)
    noisy_clip[:, 1:3, 50:52] = 255
    cleaned, expected = (wb.data.from_arrays([clip], subject="a") for clip in (noisy_clip, draw_clip(0)))
    assert np.array_equal(cleaned[0], expected[0])
    assert list(cleaned.report["code"]) == ["specks_removed"]
    assert wb.data.from_arrays([noisy_clip], subject="a", clean=False)[0].sum() < 0.8 * expected[0].sum()


def test_a_detached_head_and_foot_are_kept():
    frame = np.zeros((140, 100), np.uint8)
    frame[36:110, 40:60] = frame[114:120, 44:60] = 255
    cv2.circle(frame, (50, 23), 8, 255, cv2.FILLED)
    assert np.array_equal(remove_specks(frame)[0], frame)


def test_the_store_is_a_quarter_of_the_pickles_or_less(casia_a):
    assert (len(casia_a), len(casia_a.subjects)) == (240, 20)
    assert (
        sum(file.stat().st_size for file in casia_a.path.iterdir()) < int(casia_a.index["frames"].sum()) * 64 * 64 / 4
    )
