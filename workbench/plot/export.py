"""Figure export at print width."""

import base64
import html
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from workbench.analysis.tables import format_csv
from workbench.core.errors import WorkbenchError
from workbench.core.files import PathLike, validate_output_path, write_bytes
from workbench.core.validation import validate_choice
from workbench.plot import theme

WIDTH_INCHES = {"column": 3.5, "page": 7.16}
PIXELS_PER_INCH = 96
FONT_SIZE = 10.7  # pixels, which is 8 points
CHARACTER_ASPECT_RATIO = 0.52  # mean character width over font size
MIN_PLOT_HEIGHT = 84  # pixels
PNG_SCALE = 4


def _wrap_to_width(text: str | None, width: int, font_size: float) -> list[str]:
    return theme.wrap_text(text or "", int(width / (CHARACTER_ASPECT_RATIO * font_size)))


def _apply_print_layout(figure: go.Figure, width_inches: float, height_inches: float | None, title: bool) -> go.Figure:
    figure, width = go.Figure(figure), round(width_inches * PIXELS_PER_INCH)
    heading = figure.layout.title
    screen_caption_height = theme.SUBTITLE_LINE_HEIGHT * (heading.subtitle.text or "").count("<br>")
    title_lines = _wrap_to_width(heading.text, width, FONT_SIZE + 1) if title else []
    caption_lines = _wrap_to_width(heading.subtitle.text, width, FONT_SIZE - 1) if title else []
    # Title lines after the first move into the subtitle, because plotly anchors a multi-line title unreliably.
    overflow_lines = [
        f'<span style="font-size:{FONT_SIZE + 1}px;color:#222222">{line}</span>' for line in title_lines[1:]
    ]
    heading.update(text="".join(title_lines[:1]), font_size=FONT_SIZE + 1)
    heading.subtitle.update(text="<br>".join(overflow_lines + caption_lines), font_size=FONT_SIZE - 1)
    top_margin = 12 + theme.SUBTITLE_LINE_HEIGHT * (len(title_lines) + len(caption_lines))
    names = [trace.name for trace in figure.data if trace.name and getattr(trace, "showlegend", None) is not False]
    legend_column_count = max(width // (6 * max(map(len, names), default=0) + 50), 1)
    legend_row_count = min(-(-len(names) // legend_column_count), 8) if len(names) > 1 else 0
    plot_height = ((figure.layout.height or 340) - screen_caption_height) * (0.62 if width_inches < 5 else 0.8)
    default_height = top_margin + plot_height + 20 * legend_row_count
    height = round(height_inches * PIXELS_PER_INCH if height_inches else default_height)
    height = max(height, top_margin + MIN_PLOT_HEIGHT)  # below this, plotly draws the plot over the caption
    figure.update_layout(width=width, height=height, font_size=FONT_SIZE, margin_t=top_margin, title_y=1 - 15 / height)
    return figure.update_xaxes(title_font_size=FONT_SIZE).update_yaxes(title_font_size=FONT_SIZE)


def _render_image(figure: go.Figure, file_format: str) -> bytes:
    import kaleido
    from kaleido.errors import ChromeNotFoundError

    options: Any = {"format": file_format, "width": figure.layout.width, "height": figure.layout.height}
    options["scale"] = PNG_SCALE if file_format == "png" else 1
    try:
        return kaleido.calc_fig_sync(figure, opts=options, kopts={"mathjax": False})  # or it downloads MathJax
    except ChromeNotFoundError as error:
        raise WorkbenchError(
            f"Writing {file_format.upper()} needs Chrome or Chromium on the kernel's machine. Install one (apt install "
            "chromium, or kaleido_get_chrome) or set BROWSER_PATH. Saving .html and an explorer's SVG button do not."
        ) from error


def _decode_array(values: Any) -> Any:
    """Decode plotly's base64 form, in which a copied or reopened figure holds its arrays."""
    if not isinstance(values, dict):
        return values
    flat = np.frombuffer(base64.b64decode(values["bdata"]), values["dtype"])
    return flat.reshape([int(size) for size in values.get("shape", "-1").split(",")])


def extract_data(figure: go.Figure) -> pd.DataFrame:
    """Return every plotted value, one in each row."""
    tables = []
    for trace in figure.data:
        arrays = {name: _decode_array(getattr(trace, name, None)) for name in ("x", "y", "z", "text", "customdata")}
        columns = {name: np.asarray(values) for name, values in arrays.items() if np.ndim(values)}
        if trace.type == "heatmap":
            y_indices, x_indices = np.indices(columns["z"].shape).reshape(2, -1)
            coordinates = {
                axis: columns[axis][indices] if axis in columns else indices
                for axis, indices in (("x", x_indices), ("y", y_indices))
            }
            columns = coordinates | {"z": columns["z"].ravel()}
        if (custom_data := columns.pop("customdata", None)) is not None:
            names = trace.meta or range(custom_data[0].size)
            columns |= dict(zip(map(str, names), custom_data.reshape(len(custom_data), len(names)).T, strict=True))
        for axis in ("x", "y"):
            if (error_bars := getattr(trace, f"error_{axis}", None)) is not None and error_bars.array is not None:
                columns[f"{axis} error"] = np.asarray(_decode_array(error_bars.array))
        if columns:
            tables.append(pd.DataFrame({"series": trace.name or ""} | columns))
    table = pd.concat(tables or [pd.DataFrame()])
    return table.map(lambda cell: html.unescape(cell) if isinstance(cell, str) else cell)


def save(
    figure: Any,
    path: PathLike,
    *,
    width: str | float = "column",
    height: float | None = None,
    title: bool = True,
    data: bool = False,
    overwrite: bool = False,
) -> Path:
    """Write a figure with 8-point type.

    Parameters
    ----------
    figure
        A plotly figure, or an explorer, whose main figure is written.
    path
        A file name that ends in .pdf, .svg, .png or .html. The first three need Chrome or Chromium.
    width
        ``"column"`` (3.5 inches), ``"page"`` (7.16 inches), or a number of inches.
    height
        The height in inches. By default it follows from the figure. It grows if the caption leaves no room to plot.
    title
        Whether to print the title and the caveats below it. Without them, put the caveats in your own caption.
    data
        Whether to also write the plotted values, to a .csv file of the same name.
    overwrite
        Whether to replace existing files.

    Returns
    -------
    The path of the figure.

    Examples
    --------
    >>> wb.plot.save(wb.plot.mask(), "mask.html", width="page", data=True).name
    'mask.html'
    """
    figure = getattr(figure, "figure", figure)
    if not isinstance(figure, go.Figure):
        raise WorkbenchError(f"figure must be a plotly figure, not {type(figure).__name__}. Save results with wb.save.")
    file_format = Path(path).suffix.lower().lstrip(".")
    validate_choice("figure format", file_format, ("pdf", "svg", "png", "html"))
    if isinstance(width, str):
        validate_choice("width", width, WIDTH_INCHES)
        width = WIDTH_INCHES[width]
    if not all(1 <= inches <= 50 for inches in (width, height or 1)):
        raise WorkbenchError(f"width={width} and height={height} must be in inches, from 1 to 50.")
    output_path = validate_output_path(path, overwrite)
    if data:
        validate_output_path(output_path.with_suffix(".csv"), overwrite)
    printed = _apply_print_layout(figure, width, height, title)
    content = (
        printed.to_html(config=theme.CONFIG).encode() if file_format == "html" else _render_image(printed, file_format)
    )
    write_bytes(output_path, content, overwrite=overwrite)
    if data:
        csv_text = format_csv(extract_data(figure), index=False)
        write_bytes(output_path.with_suffix(".csv"), csv_text.encode(), overwrite=overwrite)
    return output_path
