import csv
import io
from itertools import product

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import workbench as wb
from tests.support import AWKWARD_NAMES, make_gaussian_embeddings
from workbench.core.provenance import ResultType, concat_results


@pytest.fixture(scope="module")
def benchmark():
    fit_on, test_on = (make_gaussian_embeddings(4, noise=1.5, seed=seed) for seed in (0, 1))
    return wb.openset.benchmark(fit_on, test_on, methods=["none", "threshold"], rates=[0.25, 0.45])


@pytest.fixture(scope="module")
def scores():
    return wb.evaluate(make_gaussian_embeddings(4))


@pytest.fixture(scope="module")
def casia_b(tmp_path_factory):
    """Random features with the labels of CASIA-B's last training subject and of its whole test set."""
    types = [f"nm-0{take}" for take in range(1, 7)] + ["bg-01", "bg-02", "cl-01", "cl-02"]
    rows = np.array(list(product([f"{n:03d}" for n in range(74, 125)], types, [f"{n:03d}" for n in range(0, 181, 18)])))
    path = tmp_path_factory.mktemp("casia") / "features.npz"
    values = np.random.default_rng(0).normal(size=(len(rows), 4))
    np.savez(path, embeddings=values, labels=rows[:, 0], types=rows[:, 1], views=rows[:, 2])
    return wb.load(path)


def test_a_benchmark_table_has_means_deviations_and_the_rates_drawn(benchmark):
    table = wb.table(benchmark)
    accuracy = benchmark["accuracy"].sel({"method": "threshold", "rate": 0.25})
    assert f"{accuracy.mean():.1f} $\\pm$ {accuracy.std(ddof=1):.1f}" in table.to_latex()
    assert {"25%", "45% (50% drawn)"} <= set(table.columns)
    body, notes = table.to_latex().split(r"\bottomrule")
    assert ("imported features" in body, "imported features" in notes, "{lrrr}" in body) == (False, True, True)


def test_a_selection_keeps_its_labels_and_values(benchmark):
    table = wb.table(benchmark)
    assert wb.table(benchmark.sel(rate=0.25))["25%"].equals(table["25%"])
    row = wb.table(benchmark.sel({"method": "threshold", "rate": 0.25}))
    assert row["25%"].to_dict() == {"threshold": table.loc["threshold", "25%"]}


def test_what_a_table_cannot_show_is_refused(scores, benchmark):
    for result in (scores, benchmark):
        with pytest.raises(wb.WorkbenchError, match=r"measure.*'eer'"):
            wb.table(result, measure="eer")
    with pytest.raises(wb.WorkbenchError, match=r"wb\.table takes"):
        wb.table(make_gaussian_embeddings(2))
    with pytest.raises(wb.WorkbenchError, match="does not change mean_rank1"):
        wb.table(scores.isel(probe_view=0))


def test_quoted_rows_appear_only_beside_the_same_test_set_and_protocol(casia_b):
    test = casia_b[casia_b["split"].values == "test"]
    scores = wb.evaluate(test)
    table = wb.table(scores, published=True)
    assert table.loc["VPNet-T", ["NM", "Mean"]].tolist() == [98.3, 94.9]
    assert table.loc["VPNet-T", "Source"] == "quoted from Ma et al., CVPR 2024, on CASIA-B"
    one_view = wb.evaluate(test[test["view"].values == "090"])
    others = {
        "one view": one_view,
        "a training subject": wb.evaluate(casia_b[:-110]),
        "another protocol": wb.evaluate(test, protocol="casia-a"),
        "one condition": scores.sel(condition="nm"),
        "one run of two": {"whole": scores, "part": one_view},
    }
    for name, results in others.items():
        table = wb.table(results, published=True)
        assert "VPNet-T" not in table.index, name
        assert "no published rows" in table.to_latex(), name


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"departures": "stopped at step 3 of 9"}, "stopped at step 3 of 9"),
        ({"level": "as trained"}, "window or k changed without retraining"),
        ({"level": "untrained"}, "untrained weights"),
        ({"preparation": "clean=False"}, "prepared with clean=False"),
        ({"warning": "fitted on training subjects"}, "fitted on training subjects"),
    ],
)
def test_a_caveat_reaches_its_own_row_in_every_export(scores, attributes, expected):
    flagged = wb.evaluate(make_gaussian_embeddings(4).assign_attrs(attributes))
    stacks = [
        {"plain": scores, "flagged": flagged.drop_attrs()},
        concat_results([scores, flagged], "variant", ResultType.ABLATION),
        xr.concat([scores, flagged], "run", data_vars="all", coords="all"),
    ]
    for table in map(wb.table, stacks):
        assert [expected in source for source in table["Source"]] == [False, True]
        assert all(expected in text for text in (repr(table), table._repr_html_(), table.to_latex(), table.to_csv()))


def test_names_stay_text_in_latex_html_and_csv(scores):
    table = wb.table(dict.fromkeys(AWKWARD_NAMES, scores))
    latex = table.to_latex()
    assert all(text in latex for text in (r"\textless{}b\textgreater{}", r"\& \$x\$", r"50\%\_a\#"))
    assert "<b>" not in table._repr_html_()
    names = [row[0] for row in csv.reader(io.StringIO(table.to_csv()))][1:]
    assert names == [*AWKWARD_NAMES[:2], "'=1+1", AWKWARD_NAMES[3]]


def test_to_csv_appends_and_replaces_only_when_asked(scores, tmp_path):
    table, path = wb.table(scores), tmp_path / "scores.csv"
    table.to_csv(path, mode="a")
    table.to_csv(path, mode="a", header=False, overwrite=True)
    for options in ({}, {"mode": "x", "overwrite": True}):
        with pytest.raises(wb.WorkbenchError, match="already exists"):
            table.to_csv(path, **options)
    with pytest.raises(UnicodeEncodeError):
        table.rename(index={"features": "José"}).to_csv(path, overwrite=True, encoding="ascii")
    assert len(pd.read_csv(path)) == 2
    assert len(pd.read_csv(table.to_csv(path, mode="w"))) == 1


def test_to_csv_takes_encodings_compression_and_buffers(scores, tmp_path):
    table, buffer = wb.table({"José": scores}), io.StringIO()
    assert "José".encode("latin-1") in table.to_csv(tmp_path / "a.csv", encoding="latin-1").read_bytes()
    for name in ("a.csv.gz", "a.csv.zip"):
        assert pd.read_csv(table.to_csv(tmp_path / name))["run"].item() == "José"
    assert table.to_csv(path_or_buf=buffer) is None
    assert buffer.getvalue() == table.to_csv()


def test_a_sweep_has_a_row_for_each_setting(trace):
    sweep = trace.sweep(window=[4, 8], k=[2])
    assert wb.table(sweep).index.tolist() == ["window 4, k 2", "window 8, k 2"]
    assert wb.table(sweep.sel(k=2)).loc["window 8, k 2", "Mean"] == pytest.approx(sweep["headline"].values[1, 0])
