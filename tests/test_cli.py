import pandas as pd
from typer.testing import CliRunner

import workbench as wb
from tests.data.sources import write_source
from tests.support import make_gaussian_embeddings, run_python
from workbench.classroom import copy_notebooks
from workbench.cli import app


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def test_prepare_train_embed_evaluate(tmp_path):
    store, run, embeddings, table = (tmp_path / name for name in ("store", "run", "emb.nc", "scores.csv"))
    assert "4 (32 frames)" in command("prepare", write_source(tmp_path / "data"), "--out", store)
    assert "finished" in command("train", store, "--out", run, "--steps", 2, "--split", "all", "--set", "window=none")
    command("embed", run, store, "--out", embeddings)
    assert "trained on 2" in command("evaluate", embeddings, "--out", table)
    assert wb.load(embeddings).attrs["window"] is None
    assert pd.read_csv(table)["NM"].item() == wb.evaluate(wb.load(embeddings))["mean_rank1"].item()


def test_a_mistake_is_one_line_and_no_traceback(tmp_path):
    done = run_python("-m", "workbench", "prepare", tmp_path / "nowhere", check=False)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "does not exist" in done.stderr


def test_notebooks_are_never_copied_over_edits(tmp_path):
    first, second, *_ = copy_notebooks(tmp_path)
    first.write_text("mine")
    second.unlink()
    assert len(copy_notebooks(tmp_path)) == 8
    assert (first.read_text(), second.exists()) == ("mine", True)


def test_errors_name_flags_and_scores_are_not_saved_as_a_picture(tmp_path):
    file = wb.save(make_gaussian_embeddings(3), tmp_path / "emb.nc")
    for out, advice in ((file, "pass --overwrite"), (tmp_path / "scores.pdf", "wb.plot.save")):
        assert advice in run_python("-m", "workbench", "evaluate", file, "--out", out, check=False).stderr
