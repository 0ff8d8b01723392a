"""Results as tables that state each row's provenance."""

import os
import textwrap
from collections.abc import Mapping
from pathlib import Path
from string import ascii_lowercase
from typing import IO, Any, cast

import numpy as np
import pandas as pd
import xarray as xr

from workbench.analysis.published import find_quoted_table
from workbench.core.errors import WorkbenchError
from workbench.core.files import PathLike, convert_to_path, translate_write_errors, write_atomically, write_bytes
from workbench.core.provenance import (
    ResultType,
    get_provenance,
    get_result_type,
    list_caveats,
)
from workbench.core.validation import validate_choice

SOURCE_COLUMN, SOURCE_SEPARATOR = "Source", "; "
DEVIATION_SUFFIX = " sd"
DEFAULT_MEASURE = "accuracy"
RATE_TOLERANCE_PERCENT = 2  # between a requested stranger rate and the one drawn
NOTE_WIDTH = 70  # characters in a line below a LaTeX table
REPEAT_DIMS = ("draw", "seed")
# After result.sel(name=value), these are restored as dimensions so that the table still shows the value.
SELECTABLE_DIMS = ("method", "variant", "window", "k", "mask", "frames", "condition", "rate")
SCORE_TYPES = (ResultType.SCORES, ResultType.SWEEP, ResultType.LENGTHS, ResultType.ABLATION)
SCORE_HEADINGS = {
    "mean_rank1": "Rank-1",
    "cross_view": "Cross-view",
    "same_view": "Same view",
    "mean_rank1_enrolled": "Rank-1, enrolled probes",
    "rank5": "Rank-5",
    "rank10": "Rank-10",
    "mAP": "mAP",
    "mINP": "mINP",
}
ANSWER_COLUMNS = ("subject", "nearest", "accepted", "outcome", "distance")
LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\textquotedbl{}", "[": "{[}", "*": "{*}"}
)


def _escape_formulas(frame: pd.DataFrame) -> pd.DataFrame:
    """Prefix an apostrophe to text that a spreadsheet would run as a formula."""

    def escape(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell

    return pd.DataFrame(frame).map(escape).rename(index=escape, columns=escape)


def format_csv(frame: pd.DataFrame, **options: Any) -> str:
    """Return CSV text in which no label is a formula."""
    return _escape_formulas(frame).to_csv(lineterminator="\n", **options)


def _extract_notes(cells: pd.DataFrame) -> list[str]:
    """Remove the text of the Source column from ``cells`` and return it. A letter remains where the rows differ."""
    sources = list(dict.fromkeys(cells.get(SOURCE_COLUMN, [])))
    if len(sources) == 1:
        del cells[SOURCE_COLUMN]
        return [str(sources[0])]
    if not 0 < len(sources) <= len(ascii_lowercase):
        return []
    marks = {source: f"({letter})" for source, letter in zip(sources, ascii_lowercase, strict=False)}
    cells[SOURCE_COLUMN] = cells[SOURCE_COLUMN].map(marks)
    return [f"{mark} {source}" for source, mark in marks.items()]


def _wrap_note(note: str) -> list[str]:
    """Wrap a note between its caveats, and within one only if it is longer than a line."""
    lines: list[str] = []
    for caveat in note.split(SOURCE_SEPARATOR):
        if lines and len(lines[-1] + SOURCE_SEPARATOR + caveat) <= NOTE_WIDTH:
            lines[-1] += SOURCE_SEPARATOR + caveat
        else:
            lines += textwrap.wrap(caveat, NOTE_WIDTH, break_on_hyphens=False)
    return lines


class Table(pd.DataFrame):
    """A DataFrame whose exports keep labels as text. A column named ``x sd`` is shown as the ± of column ``x``."""

    @property
    def _constructor(self) -> type["Table"]:
        return Table

    def _format_cells(self, decimals: int) -> pd.DataFrame:
        def format_cell(cell: Any) -> str:
            if pd.isna(cell):
                return ""
            return f"{cell:.{decimals}f}" if isinstance(cell, float) else str(cell)

        cells = pd.DataFrame(self).map(format_cell)
        for column in [name for name in cells.columns if f"{name}{DEVIATION_SUFFIX}" in cells]:
            deviations = cells.pop(f"{column}{DEVIATION_SUFFIX}")
            cells[column] += (" ± " + deviations).where(deviations != "", "")
        return cells.reset_index().map(str).rename(columns=str)

    def __repr__(self) -> str:
        cells = pd.DataFrame(self, copy=True)
        notes = _extract_notes(cells)  # pandas would truncate them as a column
        return "\n".join([cells.to_string(max_rows=60, float_format="{:.2f}".format), *notes])

    def _repr_html_(self) -> str:
        return self._format_cells(1).to_html(index=False, max_rows=60, classes=["tex2jax_ignore", "mathjax_ignore"])

    def to_latex(
        self, path: PathLike | None = None, *, decimals: int = 1, overwrite: bool = False, **options: Any
    ) -> str | Path:
        """Format the table for LaTeX's booktabs package, with each row's source and caveats below it.

        Parameters
        ----------
        path
            The file to write.
        decimals
            The number of decimal places.
        overwrite
            Whether to replace an existing file.
        **options
            Passed to ``pandas.DataFrame.to_latex``, such as ``caption`` and ``label``.

        Returns
        -------
        The path, or the text if ``path`` is None.

        Examples
        --------
        >>> features = wb.embeddings([[0], [1], [5], [6]], subject=["a", "a", "b", "b"], take=[1, 2, 1, 2])
        >>> "measured on imported features" in wb.table(wb.evaluate(features)).to_latex()
        True
        """
        cells = self._format_cells(decimals)
        notes = _extract_notes(cells)
        if any(str(name).endswith(DEVIATION_SUFFIX) for name in self.columns):
            notes.append("± is the deviation over draws or seeds")
        numeric_columns = set(map(str, self.select_dtypes("number").columns))
        column_format = "".join("r" if name in numeric_columns else "l" for name in cells.columns)
        footer = "".join(
            f"\\multicolumn{{{cells.shape[1]}}}{{l}}{{\\footnotesize {line.translate(LATEX_ESCAPES)}}} \\\\\n"
            for note in notes
            for line in _wrap_note(note)
        )
        cells = cells.map(lambda cell: cell.translate(LATEX_ESCAPES))
        cells = cells.rename(columns=lambda name: name.translate(LATEX_ESCAPES))
        text = cells.to_latex(**{"index": False, "column_format": column_format} | options)
        text = text.replace("\\bottomrule\n", "\\bottomrule\n" + footer)
        return text if path is None else write_bytes(path, text.encode(), overwrite=overwrite)

    def to_csv(
        self, path: PathLike | IO[Any] | None = None, *, overwrite: bool = False, **options: Any
    ) -> str | Path | None:
        """Write the table as ``pandas.DataFrame.to_csv`` does, without replacing a file unless asked to.

        Text that a spreadsheet would run as a formula gets a leading apostrophe.

        Parameters
        ----------
        path
            The file or buffer to write.
        overwrite
            Whether to replace an existing file, as ``mode="w"`` also does. ``mode="a"`` always appends.
        **options
            Passed to pandas, such as ``mode``, ``encoding`` and ``compression``.

        Returns
        -------
        The path of a file, None for a buffer, or the text if ``path`` is None.

        Examples
        --------
        >>> features = wb.embeddings([[0], [1], [5], [6]], subject=["a", "a", "b", "b"], take=[1, 2, 1, 2])
        >>> table = wb.table(wb.evaluate(features))
        >>> path = table.to_csv("scores.csv")
        >>> len(table.to_csv(path, mode="a", header=False).read_text().splitlines())
        3
        """
        destination = options.pop("path_or_buf", path)
        frame, options = _escape_formulas(self), {"lineterminator": "\n"} | options
        if not isinstance(destination, str | os.PathLike):
            return frame.to_csv(destination, **options)
        target, mode = convert_to_path(destination), options.get("mode", "")
        if "a" in mode:
            with translate_write_errors(target):
                target.parent.mkdir(parents=True, exist_ok=True)
                frame.to_csv(target, **options)
        else:
            with write_atomically(target, overwrite="w" in mode or (overwrite and "x" not in mode)) as temporary_path:
                frame.to_csv(temporary_path, **options)
        return target


def _get_score_columns(scores: xr.Dataset) -> dict[str, xr.DataArray]:
    if selected := [
        dim for dim in ("probe_view", "gallery_view", "subject") if dim in scores.coords and not scores[dim].ndim
    ]:
        raise WorkbenchError(
            f"Selecting a {selected[0]} of the scores does not change mean_rank1. Select the embeddings before "
            "wb.evaluate, or read scores['rank1']."
        )
    headline = scores["mean_rank1"]
    if "condition" in headline.dims:
        columns = {str(name).upper(): headline.sel(condition=name, drop=True) for name in headline["condition"].values}
        return columns | {"Mean": headline.mean("condition")}
    columns = {heading: scores[name] for name, heading in SCORE_HEADINGS.items() if name in scores}
    if "mean_rank1_enrolled" in scores and scores["mean_rank1_enrolled"].equals(headline):
        del columns[SCORE_HEADINGS["mean_rank1_enrolled"]]
    return columns


def _get_benchmark_columns(benchmark: xr.Dataset, measure: str) -> dict[str, xr.DataArray]:
    dims = benchmark["accuracy"].dims
    validate_choice("measure", measure, [str(name) for name, values in benchmark.items() if values.dims == dims])
    columns = {}
    for rate in benchmark["rate"].values.tolist():
        # Whole subjects are removed, so a small test set cannot meet every rate.
        heading, drawn_percent = f"{100 * rate:g}%", float(benchmark["stranger_share"].sel(rate=rate).mean())
        if abs(drawn_percent - 100 * rate) > RATE_TOLERANCE_PERCENT:
            heading += f" ({drawn_percent:.0f}% drawn)"
        columns[heading] = benchmark[measure].sel(rate=rate, drop=True)
    return columns | {"Mean": benchmark[measure].mean("rate")}


def _describe_row(row: xr.Dataset, measure: str) -> str:
    """Return the Source cell for the part of a result that one row shows."""
    notes = list_caveats(row)
    if "probe_count" in row:
        notes.insert(
            1, f"{int(row['probe_count'].max()):,} probes, {int(row['gallery_subject_count'].max()):,} gallery subjects"
        )
    elif "subject" in row.dims:
        notes.insert(1, f"{row.sizes['subject']:,} subjects")
    if measure != DEFAULT_MEASURE:
        notes.insert(0, f"fnir at {row.attrs['fnir_at_fpir']:g}% FPIR" if measure == "fnir" else measure)
    if "collapsed" in row and row["collapsed"].any():
        notes.append("collapsed")
    return SOURCE_SEPARATOR.join(notes)


def _tabulate_answers(answers: xr.Dataset) -> pd.DataFrame:
    columns = {name: np.atleast_1d(answers[name]) for name in ANSWER_COLUMNS if name in answers.variables}
    for name in ("match", "mismatch", "uncertainty"):
        columns[f"{name} (%)"] = 100 * np.atleast_1d(answers[name]).astype(float)
    rows = pd.DataFrame(columns, pd.Index(np.atleast_1d(answers["sequence"]), name="sequence"))
    return rows.assign(**{SOURCE_COLUMN: _describe_row(answers, DEFAULT_MEASURE)})


def _tabulate(result: xr.Dataset, measure: str) -> pd.DataFrame:
    result_type = get_result_type(result)
    if not isinstance(result, xr.Dataset) or result_type not in (
        *SCORE_TYPES,
        ResultType.BENCHMARK,
        ResultType.ANSWERS,
    ):
        raise WorkbenchError(
            "wb.table takes the Dataset that evaluate, benchmark, identify, sweep, by_length or ablate returns, or a "
            f"dict of them, not this {type(result).__name__}{f' of {result_type}' if result_type else ''}."
        )
    if result_type is not ResultType.BENCHMARK and measure != DEFAULT_MEASURE:
        raise WorkbenchError(f"measure={measure!r} applies to a benchmark only, and this result is {result_type}.")
    required_name = {ResultType.BENCHMARK: "stranger_share", ResultType.ANSWERS: "match"}.get(result_type, "mean_rank1")
    if required_name not in result:
        raise WorkbenchError(f"This result lacks the variable {required_name!r}. Pass it with all its variables.")
    if result_type is ResultType.ANSWERS:
        return _tabulate_answers(result)

    has_interval = "interval" in result and result["interval"].dims == ("bound",) and "condition" in result.dims
    for dim in SELECTABLE_DIMS:
        if dim in result.coords and not result[dim].ndim and result[dim].item() != "":
            result = result.expand_dims(dim)
    is_benchmark = result_type is ResultType.BENCHMARK
    columns = _get_benchmark_columns(result, measure) if is_benchmark else _get_score_columns(result)
    column_dims = next(iter(columns.values())).dims
    repeat_dims = [dim for dim in column_dims if dim in REPEAT_DIMS]
    row_dims = [dim for dim in column_dims if dim not in (*REPEAT_DIMS, *SELECTABLE_DIMS)]
    row_dims += [dim for dim in SELECTABLE_DIMS if dim in column_dims]
    cells: dict[str, Any] = {}
    for heading, column in columns.items():
        column = column.transpose(*row_dims, ...)
        cells[heading] = column.mean(repeat_dims).values.ravel()
        if any(column.sizes[dim] > 1 for dim in repeat_dims):
            cells[heading + DEVIATION_SUFFIX] = column.std(repeat_dims, ddof=1).values.ravel()
    if has_interval:
        cells["Rank-1 interval"] = "{:.1f} to {:.1f}".format(*result["interval"].values.ravel())

    indices = np.ndindex(*(result.sizes[dim] for dim in row_dims))
    rows = [result.isel(dict(zip(row_dims, index, strict=True))) for index in indices]
    cells[SOURCE_COLUMN] = [_describe_row(row, measure) for row in rows]
    if not row_dims:
        names = pd.Index([get_provenance(result).model or "features"], name="model")
    elif len(row_dims) == 1:
        names = pd.Index(result[row_dims[0]].values, name=row_dims[0])
    else:
        names = pd.Index([", ".join(f"{dim} {row[dim].item()}" for dim in row_dims) for row in rows], name="setting")
    return pd.DataFrame(cells, names)


def _add_quoted_rows(rows: pd.DataFrame, results: list[xr.Dataset], measure: str) -> pd.DataFrame:
    """Append the published figures, or add to each row's source the reason why none is comparable."""
    if measure != DEFAULT_MEASURE:
        raise WorkbenchError(f"The published figures are accuracy, not measure={measure!r}. Omit one of the two.")
    quoted, reason = find_quoted_table(results)
    if quoted and "Mean" in quoted.columns and not set(quoted.columns) <= set(rows.columns):
        quoted, reason = None, "their mean is over conditions that this table lacks"
    if quoted is None:
        return rows.assign(**{SOURCE_COLUMN: rows[SOURCE_COLUMN] + f"{SOURCE_SEPARATOR}no published rows: {reason}"})
    quoted_rows = pd.DataFrame(list(quoted.rows.values()), list(quoted.rows), quoted.columns, float)
    quoted_rows[SOURCE_COLUMN] = f"quoted from {quoted.source}, on {get_provenance(results[0]).test_set.upper()}"
    return pd.concat([rows, quoted_rows]).rename_axis(rows.index.name)


def table(
    results: xr.Dataset | Mapping[str, xr.Dataset], *, published: bool = False, measure: str = DEFAULT_MEASURE
) -> Table:
    """Tabulate results. The ``Source`` column gives each row's origin, size, departures and caveats.

    Parameters
    ----------
    results
        Scores, a benchmark, answers, a sweep or an ablation; or a dict of them, to compare runs.
    published
        Add the figures that papers report, if the results are from the same test set and protocol. Otherwise
        ``Source`` says why they are left out.
    measure
        The variable that a benchmark's table shows, such as ``"accuracy"``, ``"fnir"`` or ``"auroc"``.

    Returns
    -------
    A DataFrame of percentages, with ``to_latex`` and ``to_csv``.

    Examples
    --------
    >>> features = wb.embeddings([[0], [1], [5], [2]], subject=["a", "a", "b", "b"], take=[1, 2, 1, 2])
    >>> wb.table({"mine": wb.evaluate(features)}).loc["mine", ["Rank-1", "Source"]].tolist()
    [np.float64(50.0), 'measured on imported features; 2 probes, 2 gallery subjects']
    """
    if isinstance(results, Mapping) and not isinstance(results, xr.Dataset) and results:
        datasets, blocks = list(results.values()), []
        for name, result in results.items():
            block = _tabulate(result, measure)
            blocks.append(block.set_axis([str(name)] if len(block) == 1 else [f"{name}: {row}" for row in block.index]))
        rows = pd.concat(blocks).rename_axis("run")
        protocols = [get_provenance(result).protocol for result in datasets]
        if len(set(protocols)) > 1:
            row_protocols = np.repeat(protocols, [len(block) for block in blocks])
            rows[SOURCE_COLUMN] += [f"{SOURCE_SEPARATOR}{protocol} protocol" for protocol in row_protocols]
    else:
        datasets = [cast(xr.Dataset, results)]
        rows = _tabulate(datasets[0], measure)
    if published:
        rows = _add_quoted_rows(rows, datasets, measure)
    return Table(rows[sorted(rows.columns, key=lambda column: column == SOURCE_COLUMN)])
