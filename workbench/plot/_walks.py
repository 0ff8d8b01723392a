"""Figures of silhouette sequences and of their preparation."""

import base64
import textwrap
from collections.abc import Mapping, Sequence

import cv2
import numpy as np
import pandas as pd
import plotly.graph_objects as go

from workbench.core.errors import WorkbenchError
from workbench.core.validation import validate_integer
from workbench.data.alignment import CUT, SIZE, Pixels
from workbench.data.video.preview import PANEL_SIDE, STAGES
from workbench.data.walks import Walks
from workbench.plot import theme

MAX_ROW_COUNT = 12
ROW_GAP = 4  # pixels
CROPPED_WIDTH = SIZE - 2 * CUT
ACTION_COLORS = {"dropped": theme.VERMILION, "repaired": theme.BLUE}
MAX_REASON_LENGTH = 60  # characters in a line of hover text


def _validate_clip(frames: Pixels) -> Pixels:
    if isinstance(frames, Walks) or np.shape(frames)[1:] != (SIZE, SIZE) or not len(frames):
        raise WorkbenchError("This figure needs one walk's frames, with shape (frames, 64, 64), such as walks[0].")
    return np.asarray(frames)


def walks(
    source: Walks | Mapping[str, Pixels] | Pixels, *, frames: Sequence[int] | None = None, title: str = ""
) -> go.Figure:
    """Draw silhouette sequences, one to a row.

    Parameters
    ----------
    source
        One clip of shape (frames, 64, 64), a dict of clips by name, or walks, of which the first 12 are drawn.
    frames
        Frame indices, which wrap around a shorter clip. The default is eight frames over about one stride.
    title
        The figure's title.

    Returns
    -------
    The figure.

    Examples
    --------
    >>> wb.plot.walks(wb.data.demo()[:2], frames=[0, 5, 10]).data[0].z.shape
    (132, 132)
    """
    if isinstance(source, Walks):
        source = dict(zip(source.index["sequence"].values[:MAX_ROW_COUNT], source[:MAX_ROW_COUNT], strict=True))
    named_clips = source if isinstance(source, Mapping) else {"": source}
    clips = [_validate_clip(clip) for clip in named_clips.values()]
    indices = np.array(range(0, 24, 3) if frames is None else [validate_integer("frames", item, 0) for item in frames])
    rows = [np.pad(np.hstack(list(clip[indices % len(clip), :, CUT:-CUT])), ((0, ROW_GAP), (0, 0))) for clip in clips]
    row_centers = (SIZE + ROW_GAP) * np.arange(len(rows)) + SIZE / 2
    y_axis = {"tickvals": row_centers, "ticktext": theme.escape_labels(list(named_clips)), "ticks": ""}
    x_axis = {"tickvals": CROPPED_WIDTH * (np.arange(len(indices)) + 0.5), "ticktext": theme.escape_labels(indices)}
    return theme.create_figure(
        [theme.create_image(np.vstack(rows)[:-ROW_GAP])] if rows else [],
        theme.escape_text(title or "Silhouettes"),
        height=300 if len(indices) == 1 else 90 + 66 * max(len(rows), 2),
        **theme.create_image_axes(theme.HIDDEN_AXIS if frames is None else x_axis, y_axis),
    )


def energy_image(frames: Pixels) -> go.Figure:
    """Draw the gait energy image, which is the mean of a sequence's frames.

    Parameters
    ----------
    frames
        One clip of shape (frames, 64, 64).

    Returns
    -------
    The figure.

    Examples
    --------
    >>> wb.plot.energy_image(wb.data.demo()[0]).data[0].z.shape
    (64, 64)
    """
    image = theme.create_image(_validate_clip(frames).mean(0).astype(np.uint8))
    return theme.create_figure([image], "Gait energy image", height=300, **theme.create_image_axes())


def stages(preview: Pixels, *, title: str = "From video to silhouette", subtitle: str = "") -> go.Figure:
    """Draw a video track: its masks on its video frames, above the stages of one frame's segmentation.

    Parameters
    ----------
    preview
        The RGB image that ``walks.preview`` returns.
    title, subtitle
        The text above the image.

    Returns
    -------
    The figure.

    Examples
    --------
    >>> import numpy as np
    >>> preview = np.zeros((160, 640, 3), np.uint8)  # for a video: walks.preview(0)
    >>> wb.plot.stages(preview).layout.xaxis.ticktext
    ('video', 'scores', 'mask', 'silhouette')
    """
    png = base64.b64encode(cv2.imencode(".png", preview[..., ::-1])[1].tobytes()).decode()
    image = {"type": "image", "source": f"data:image/png;base64,{png}", "hoverinfo": "skip"}
    x_axis = {"tickvals": PANEL_SIDE * (np.arange(len(STAGES)) + 0.5), "ticktext": STAGES}
    return theme.create_figure(
        [image],
        theme.escape_text(title),
        theme.escape_text(subtitle),
        height=110 + int(0.8 * len(preview)),
        **theme.create_image_axes(x_axis),
    )


def damage(report: pd.DataFrame) -> go.Figure:
    """Draw the number of report rows for each ``code``, stacked by ``action``.

    Parameters
    ----------
    report
        ``walks.report``, or some of its rows.

    Returns
    -------
    The figure. Hovering over a bar shows one of its reasons.

    Examples
    --------
    >>> wb.plot.damage(wb.data.demo().report).layout.title.text
    'Nothing was dropped or repaired'
    """
    categories = report["code"].str.replace("_", " ") if "code" in report else report["reason"]
    bars = []
    for action, rows in report.groupby("action"):
        summary = rows["reason"].groupby(categories).agg(["size", "first"]).sort_values("size", ascending=False)
        examples = [
            "<br>".join(textwrap.wrap(text, MAX_REASON_LENGTH)) for text in theme.escape_labels(summary["first"])
        ]
        values = {"x": summary["size"].to_numpy(), "y": theme.escape_labels(summary.index), "hovertext": examples}
        marker = {"color": ACTION_COLORS.get(str(action), theme.GREY)}
        bars.append({"type": "bar", "orientation": "h", "name": action, "marker": marker, **values})
    return theme.create_figure(
        bars,
        "What preparation dropped or repaired" if bars else "Nothing was dropped or repaired",
        height=140 + 30 * categories.nunique(),
        barmode="stack",
        showlegend=True,
        xaxis=theme.create_axis("rows of the report"),
        yaxis={"type": "category", "dtick": 1},
    )
