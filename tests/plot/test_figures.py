import copy
import os
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from tests.support import AWKWARD_NAMES, ROOT, make_gaussian_embeddings, run_python
from workbench.core.provenance import get_provenance, get_result_type
from workbench.plot.export import MIN_PLOT_HEIGHT, _apply_print_layout, extract_data

BENCHMARK_FIGURES = ("strangers", "det", "operating_point", "reliability", "risk_coverage")
SINGLE_RUN_FIGURES = ("mask", "attention", "views", "embeddings", "why")


@pytest.fixture(scope="module")
def results(trace, few, halves, rejector, benchmark_table, finished_run):
    """The input of each figure that draws a result."""
    scores, attention = wb.evaluate(trace.embed()), trace.attention(0)
    enrolled, probes = wb.openset.leave_out(halves[1])
    attribution = wb.explain("gei", few[0], few[1])
    return dict.fromkeys(BENCHMARK_FIGURES, benchmark_table) | {
        "prompts": trace.prompts(),
        "prompt_information": trace.prompt_information(),
        "prompt_share": attention,
        "mask": attention,
        "attention": attention,
        "tuning": trace.sweep(window=[4, 16], k=[0, 6]),
        "lengths": trace.by_length(frames=[8, 30]),
        "evidence": wb.Gallery(enrolled, rejector).identify(probes),
        "cmc": scores,
        "views": scores,
        "embeddings": trace.embed(),
        "why": attribution,
        "why_by": attribution,
        "training": finished_run.history,
    }


@pytest.fixture(scope="module")
def figures(results):
    return {name: getattr(wb.plot, name)(result) for name, result in results.items()}


def get_caption(figure):
    return figure.layout.title.subtitle.text.replace("<br>", " ")


def test_every_figure_exports_its_data_and_has_no_upload_button(figures, few):
    others = [
        wb.plot.walks(few),
        wb.plot.energy_image(few[0]),
        wb.plot.dirichlet([1, 2, 3]),
        wb.plot.evidence_loss([1, 2]),
    ]
    for figure in [*figures.values(), *others]:
        assert "sendChartToCloud" in figure.layout.modebar.remove
        assert len(extract_data(figure))
        assert extract_data(copy.deepcopy(figure)).equals(extract_data(figure))


def test_a_dict_compares_runs(results):
    for name in results.keys() - SINGLE_RUN_FIGURES:
        figure = getattr(wb.plot, name)({"first": results[name], "second": results[name]})
        assert {"first", "second"} <= {trace.name.split(",")[0] for trace in figure.data}
        assert len(extract_data(figure))


def test_figures_hold_their_results_values(figures, results):
    expected = results["strangers"]["accuracy"].sel({"method": "evidential"}).mean("draw").values
    assert figures["strangers"].data[2].y == pytest.approx(expected)
    assert figures["prompts"].data[0].customdata[:, 1].sum() == pytest.approx(3 * 6 * 100)
    assert np.nansum(figures["attention"].data[0].z, axis=1) == pytest.approx(1, abs=1e-5)
    expected = results["attention"]["prompt_share"].mean("head").values
    assert figures["prompt_share"].data[0].y == pytest.approx(expected, abs=1e-3)
    assert figures["tuning"].data[0].z == pytest.approx(results["tuning"]["headline"].values.T)
    assert "measured on synthetic data" in get_caption(figures["cmc"])


def test_every_figure_prints_caveats_and_departures(results):
    for name, result in results.items():
        provenance = get_provenance(result).replace(departures="stopped at step 3 of 9").with_caveats("<b>caveat")
        caption = get_caption(getattr(wb.plot, name)(provenance.attach(result, get_result_type(result))))
        assert "stopped at step 3 of 9" in caption and "&lt;b&gt;caveat" in caption, name


def test_a_caveat_of_one_run_names_that_run(results):
    runs = {"finished": results["cmc"], "partial": results["cmc"].assign_attrs(departures="stopped early")}
    assert "partial: departures: stopped early" in get_caption(wb.plot.cmc(runs))


def test_a_benchmark_fitted_on_training_subjects_says_so():
    fit_on = make_gaussian_embeddings(8).assign_coords(seen=("sequence", np.ones(48, bool)))
    table = wb.openset.benchmark(
        fit_on, make_gaussian_embeddings(4, seed=1), methods=["verification"], rates=[0.25], draws=1
    )
    captions = [get_caption(getattr(wb.plot, name)(table.isel(method=0))) for name in BENCHMARK_FIGURES]
    assert all("fitted on training subjects" in text for text in [*captions, wb.table(table).to_latex()])


def test_a_long_caption_wraps_and_does_not_shrink_the_plot(results):
    short, long = (wb.plot.cmc(results["cmc"].assign_attrs(warning="caveat " * count)).layout for count in (1, 80))
    lines = long.title.subtitle.text.split("<br>")
    assert len(lines) > 4 and max(map(len, lines)) <= 115
    assert long.height - long.margin.t == short.height - short.margin.t


def test_every_figure_draws_a_selection_along_each_dimension(results):
    skipped = {"prompt_share": ("key",), "embeddings": ("part", "channel")}  # these change the quantity
    for name, result in results.items():
        for dim in set(result.dims) - set(skipped.get(name, ())):
            assert len(extract_data(getattr(wb.plot, name)(result.isel({dim: -1})))), (name, dim)


def test_a_selection_keeps_its_labels_and_values(results, figures):
    table, sweep = results["det"], results["tuning"]
    (line,) = wb.plot.det(table.sel({"method": "threshold", "rate": 0.3})).data
    assert line.name == "threshold" and line.y == pytest.approx(figures["det"].data[1].y)
    (heatmap,) = wb.plot.tuning(sweep.sel(k=6)).data
    assert heatmap.y == ("6",) and heatmap.z[0] == pytest.approx(sweep["headline"].sel(k=6).values)
    expected = sweep["mean_rank1"].sel(condition="cl").values.T
    assert wb.plot.tuning(sweep.sel(condition="cl")).data[0].z == pytest.approx(expected)
    bars = wb.plot.prompts(results["prompts"].sel(part=2, prompt=slice(10, None))).data[0]
    expected = wb.plot.prompts(results["prompts"], part=2).data[0].customdata
    assert bars.customdata == pytest.approx(expected[expected[:, 0] >= 10])
    with pytest.raises(wb.WorkbenchError, match="no 'k' coordinate"):
        wb.plot.tuning(sweep.sel(k=6, drop=True))


def test_attention_figures_draw_the_results_own_mask(results):
    weights = results["attention"]
    dilated = weights["mask"].where((weights["query"] - weights["key"]) % 2 == 0, 0).values
    weights = weights.assign_coords(mask=(("query", "key"), dilated))
    assert np.array_equal(wb.plot.mask(weights).data[0].z, dilated)
    assert np.array_equal(np.isfinite(wb.plot.attention(weights).data[0].z), dilated > 0)


def test_cmc_names_both_types_of_rank():
    scores = wb.evaluate(make_gaussian_embeddings(20, noise=2))
    figure = wb.plot.cmc(scores)
    assert figure.layout.xaxis.title.text == "rank among gallery entries, or subjects (dotted)"
    lines = {line.name: line.y.tolist() for line in figure.data}
    assert lines == {
        "among entries": list(scores["cmc"].values),
        "among subjects": list(scores["cmc_by_subject"].values),
    }


def test_lengths_shows_how_many_walks_reach_each_length(results):
    scores = results["lengths"].assign_coords(walk_count=("frames", [72, 5]))
    assert wb.plot.lengths(scores).layout.xaxis.ticktext == ("8<br>(72)", "30<br>(5)")


@pytest.mark.parametrize(
    ("name", "stem"), [("cmc", "scores"), ("tuning", "sweep"), ("det", "benchmark"), ("evidence", "residual-answers")]
)
def test_format_1_results_are_drawn(name, stem):
    assert len(extract_data(getattr(wb.plot, name)(wb.load(ROOT / f"tests/samples/format-1/{stem}.nc"))))


def test_densities_agree_with_closed_forms():
    line, heatmap = wb.plot.dirichlet([2, 1]).data[0], wb.plot.dirichlet([3, 1, 2]).data[0]
    assert line.y == pytest.approx(12 * line.x**2 * (1 - line.x))
    third = heatmap.y[40] / (3**0.5 / 2)
    first = heatmap.x[70] - third / 2
    assert heatmap.z[40, 70] == pytest.approx(3360 * first**3 * (1 - first - third) * third**2, rel=1e-4)


def test_labels_are_escaped_in_figures_and_csv(tmp_path):
    figure = wb.plot.embeddings(
        make_gaussian_embeddings(4, 2).assign_coords(subject=("sequence", np.repeat(AWKWARD_NAMES, 2)))
    )
    assert not any(character in trace.name for trace in figure.data for character in "<$")
    wb.plot.save(figure, tmp_path / "a.html", data=True)
    assert set(pd.read_csv(tmp_path / "a.csv")["series"]) == {*AWKWARD_NAMES, "'=1+1"} - {"=1+1"}
    with pytest.raises(wb.WorkbenchError, match="already exists"):
        wb.plot.save(figure, tmp_path / "a.html")


def test_the_wrong_result_type_is_refused(trace, results):
    for result in (trace, results["cmc"], results["prompts"]["used"], {}):
        with pytest.raises(wb.WorkbenchError, match=r"trace\.prompts\(\)"):
            wb.plot.prompts(result)


@pytest.mark.skipif(
    not (os.environ.get("CI") or (shutil.which("chromium") and shutil.which("pdfinfo"))),
    reason="needs Chromium and poppler",
)
def test_exports_have_the_print_width(figures, tmp_path):
    figure = figures["strangers"]
    info = subprocess.check_output(["pdfinfo", wb.plot.save(figure, tmp_path / "a.pdf")], text=True)
    assert float(info.split("Page size:")[1].split()[0]) == pytest.approx(3.5 * 72, abs=1.5)
    assert 'width="687"' in wb.plot.save(figure, tmp_path / "a.svg", width="page").read_text()


def test_save_without_chrome_says_what_to_install(tmp_path):
    code = "import workbench as wb; wb.plot.save(wb.plot.mask(), 'a.pdf')"
    process = run_python(
        "-c", code, check=False, cwd=tmp_path, env=os.environ | {"BROWSER_PATH": str(tmp_path / "none")}
    )
    assert "WorkbenchError: Writing PDF needs Chrome" in process.stderr


def test_an_export_grows_where_its_caption_would_cover_the_plot():
    figure = wb.plot.cmc(wb.evaluate(make_gaussian_embeddings(3)).assign_attrs(warning="caveat " * 120))
    layout = _apply_print_layout(figure, 3.5, 2, title=True).layout
    assert layout.height - layout.margin.t == MIN_PLOT_HEIGHT
    assert _apply_print_layout(figure, 3.5, 2, title=False).layout.height == 2 * 96
