"""Files saved by each release open whole. The samples are never rewritten."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import workbench as wb
from workbench.core.files import FORMAT_VERSION

SAMPLES = Path(__file__).parent / "samples"


@pytest.fixture(scope="module", params=sorted(path.name for path in SAMPLES.glob("format-*")))
def directory(request, tmp_path_factory):
    return shutil.copytree(SAMPLES / request.param, tmp_path_factory.mktemp("samples") / request.param)


@pytest.fixture(scope="module")
def samples(directory):
    return {path.stem: wb.load(path) for path in directory.iterdir()}


def assert_close(actual, expected):
    assert np.linalg.norm(actual.values - expected.values) < 1e-4 * np.linalg.norm(expected.values)


def test_results_keep_every_stored_value(directory):
    for path in sorted(set(directory.glob("*.nc")) - {directory / "trace.nc"}):
        result = wb.load(path)
        result = result.to_dataset(name="values") if isinstance(result, xr.DataArray) else result
        with xr.open_dataset(path) as stored:
            assert stored.data_vars
            for name in set(stored.variables) - {"provenance"}:
                np.testing.assert_array_equal(result[name], stored[name], err_msg=f"{path.name}: {name}")


@pytest.mark.parametrize(("model_name", "result_name"), [("model", "embeddings"), ("gaitbase", "gaitbase-embeddings")])
def test_a_model_reproduces_its_embeddings(samples, model_name, result_name):
    actual, expected = wb.embed(samples[model_name], samples["walks"], precision="float32"), samples[result_name]
    assert_close(actual, expected)
    for name in ("model", "fingerprint", "dataset", "protocol", "origin"):
        assert actual.attrs[name] == expected.attrs[name]
    np.testing.assert_array_equal(actual["seen"], expected["seen"])


def test_the_run_trace_and_scores_match_the_model(samples):
    assert (samples["run"].state, samples["run"].model.fingerprint) == ("finished", samples["model"].fingerprint)
    assert_close(samples["trace"].embed(), samples["embeddings"])
    assert wb.evaluate(samples["embeddings"])["mAP"] == pytest.approx(samples["scores"]["mAP"])
    sweep = samples["trace"].sweep(window=[2, None], k=[0, 6])
    np.testing.assert_allclose(sweep["rank1"], samples["sweep"]["rank1"])


def test_the_rejector_matches_its_gallery(samples):
    rebuilt = wb.Gallery(samples["gallery"].entries, samples["rejector"])
    actual, expected = (gallery.identify(samples["embeddings"]) for gallery in (rebuilt, samples["gallery"]))
    np.testing.assert_array_equal(actual["accepted"], expected["accepted"])


@pytest.mark.parametrize("method", ["residual", "threshold-metric", "evidential"])
def test_a_gallery_reproduces_its_answers(samples, method):
    actual, expected = samples[f"{method}-gallery"].identify(samples["probes"], top=2), samples[f"{method}-answers"]
    for name in ("nearest", "accepted", "outcome"):
        np.testing.assert_array_equal(actual[name], expected[name])
    for name in ("distance", "match", "mismatch", "uncertainty"):
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-4)


@pytest.mark.parametrize("name", ["scores", "benchmark", "sweep", "evidential-answers"])
def test_results_make_tables(samples, name):
    assert len(wb.table(samples[name]))


def test_stores_keep_their_pixels_report_and_previews(samples):
    video_walks = samples["video-walks"]
    assert (video_walks.subjects, len(video_walks[0])) == (["ann"], video_walks.index["frames"].item())
    assert video_walks.preview(0).ndim == 3
    assert video_walks.report["code"].str.len().all()
    for walks in (samples["walks"], video_walks):
        assert walks.map_clips(np.copy).fingerprint == walks.fingerprint  # hashes the pixels again


def test_the_format_1_store_keeps_its_fingerprint(tmp_path):
    walks = wb.load(shutil.copytree(SAMPLES / "format-1/walks", tmp_path / "walks"))
    assert walks.fingerprint == "5bfc886c911dde575a2502e6"


def test_a_truncated_or_newer_store_or_run_is_a_clear_error(directory, tmp_path):
    for name in ("walks", "run"):
        shutil.copytree(directory / name, tmp_path / name)
    with closing(sqlite3.connect(tmp_path / "walks/walks.sqlite")) as connection, connection:
        connection.execute("UPDATE catalogue SET header = json_set(header, '$.format', ?)", [FORMAT_VERSION + 1])
    (tmp_path / "run/run.json").write_text(f'{{"kind": "run", "format": {FORMAT_VERSION + 1}}}')
    for path in (tmp_path / "walks/walks.sqlite", tmp_path / "run/run.json"):
        with pytest.raises(wb.WorkbenchError, match="Upgrade"):
            wb.load(path.parent)
        path.write_bytes(path.read_bytes()[:20])
        with pytest.raises(wb.WorkbenchError, match="truncated"):
            wb.load(path.parent)
