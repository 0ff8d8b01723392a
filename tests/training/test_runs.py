import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

import workbench as wb
from tests.support import ROOT, TINY, compute_relative_error, run_python, wait_until
from workbench.training.train_step import TrainStep

KILLED = """
import os, pathlib, signal, sys
import workbench as wb
from workbench.training.train_step import TrainStep
store, out, when = sys.argv[1:]
step, write = TrainStep.run, pathlib.Path.write_bytes
def killing_step(self, batch, number):
    if when == "step" and number == 6:
        os.kill(os.getpid(), signal.SIGKILL)
    return step(self, batch, number)
def killing_write(path, content):
    if when == "save" and "checkpoint" in path.name and pathlib.Path(out, "checkpoint.safetensors").exists():
        write(path, content[: len(content) // 2])
        os.kill(os.getpid(), signal.SIGKILL)
    return write(path, content)
TrainStep.run, pathlib.Path.write_bytes = killing_step, killing_write
wb.train(wb.data.load(store), out=out, steps=12, checkpoint_every=4, validation=0, device="cpu", **%r)
"""


def test_training_learns(demo):
    walks = demo.sel(view=["018", "090"], condition="nm", subject=demo.subjects[:6])
    run = wb.train(walks, steps=70, frames=(8, 8), batch=(6, 3), reshape=0.0, erase=0.0, rotate=0.0)
    before, after = (
        wb.evaluate(wb.embed(model, walks))["mean_rank1"].item() for model in (wb.models.build("vpnet-nano"), run.model)
    )
    assert after >= 80 > before


def test_the_history_and_the_record(finished_run):
    shown = {"triplet", "key", "cross_entropy", "active_triplets", "prompts_in_use", "restarts", "validation_rank1"}
    assert shown <= set(finished_run.history)
    reopened = wb.load(finished_run.path)
    assert (reopened.state, reopened.validation.subjects) == ("finished", ["005", "006"])
    assert reopened.record["versions"]["torch"].startswith("2.")


def test_validation_is_held_out_by_default_except_in_paper_recipes(demo):
    small = demo.sel(view=["072", "090"])
    assert len(wb.train(small, steps=1, **TINY).validation.subjects) == 4
    paper = wb.train(small, recipe="casia-b", steps=1, **TINY)
    assert paper.validation is None
    assert {"steps=1, not 40000", "batch=[4, 2], not [8, 16]", "model='vpnet-nano', not 'vpnet-t'"} <= set(
        paper.departures
    )
    assert "steps=1" in wb.evaluate(wb.embed(paper.model, small[:16])).attrs["departures"]


@pytest.mark.parametrize("when", ["step", "save"])
def test_a_killed_run_resumes_to_the_same_weights(demo, tmp_path, when):
    assert run_python("-c", KILLED % TINY, demo.path, tmp_path, when, check=False).returncode == -signal.SIGKILL
    assert wb.load(tmp_path).state == "stopped"
    uninterrupted = wb.train(demo, steps=12, validation=0, device="cpu", **TINY)
    assert wb.load(tmp_path).resume().model.fingerprint == uninterrupted.model.fingerprint


@pytest.mark.parametrize(
    ("signal_number", "exception"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_saves_a_checkpoint_and_then_raises(few, monkeypatch, tmp_path, signal_number, exception):
    run_step = TrainStep.run
    monkeypatch.setattr(
        TrainStep,
        "run",
        lambda self, batch, n: (n == 3 and os.kill(os.getpid(), signal_number)) or run_step(self, batch, n),
    )
    with pytest.raises(exception) as raised:
        wb.train(few, steps=8, device="cpu", out=tmp_path, **TINY)
    assert getattr(raised.value, "code", 143) == 143
    run = wb.load(tmp_path)
    assert (run.state, run.step) == ("stopped", 4)
    for model in (run.model, tmp_path, tmp_path / "model.safetensors"):
        assert "stopped at step 4 of 8" in wb.table(wb.evaluate(wb.embed(model, few))).to_latex()
    assert "stopped at step 4 of 8" in wb.plot.training(run.history).layout.title.subtitle.text.replace("<br>", " ")
    monkeypatch.undo()
    assert run.resume().model.fingerprint == wb.train(few, steps=8, device="cpu", **TINY).model.fingerprint
    assert "stopped" not in str(run.model.departures)


def test_a_second_call_on_a_run_in_progress_is_refused(few, tmp_path):
    def train_again(embedding, classes):
        with pytest.raises(wb.WorkbenchError, match="being trained already"):
            wb.train(few, steps=1, out=tmp_path, losses={"again": train_again}, **TINY)
        return 0 * embedding.sum()

    assert wb.train(few, steps=1, out=tmp_path, losses={"again": train_again}, **TINY).state == "finished"


def test_a_run_that_failed_before_its_first_checkpoint_has_no_model(few, tmp_path):
    with pytest.raises(wb.WorkbenchError, match="NaN at step 1"):
        wb.train(few, out=tmp_path, steps=3, losses={"bad": lambda embedding, _: embedding.sum() * torch.nan}, **TINY)
    for source in (wb.load(tmp_path), tmp_path, tmp_path / "model.safetensors"):
        with pytest.raises(wb.WorkbenchError, match="weights are untrained"):
            wb.embed(source, few[:2])


def test_a_stopped_format_1_run_resumes_to_the_released_result(tmp_path, monkeypatch):
    samples = shutil.copytree(ROOT / "tests/samples/format-1", tmp_path / "samples")
    monkeypatch.chdir(samples)  # the sample names its store by a relative path
    walks, expected = wb.data.load("walks"), wb.load("resumed-embeddings.nc")
    assert "training stopped at step 4 of 8" in wb.load("stopped-run").model.departures
    shutil.copytree("stopped-run", "repeated")
    Path("repeated/training.nc").unlink()
    with pytest.raises(wb.WorkbenchError, match=r"training\.nc.*is missing"):
        wb.load("repeated").resume()
    settings = {"widths": (4, 4, 8), "channels": 4, "parts": 2, "heads": 2, "pool_size": 8, "frames": 3}
    repeated = wb.train(walks, out="repeated", steps=8, precision="float32", device="cpu", **settings)
    for run in (wb.load("stopped-run").resume(), repeated):
        assert (run.state, run.model.settings["temporal_pooling"]) == ("finished", "max")
        assert compute_relative_error(wb.embed(run.model, walks, precision="float32"), expected) < 1e-3
    assert wb.train(walks, out="repeated", steps=8, **settings).state == "finished"


def test_generated_subjects_train_and_resume_exactly(tmp_path):
    def train(**options):
        return wb.train(wb.data.Population(), recipe="starter", steps=4, device="cpu", **TINY | options)

    def request_stop(embedding, classes):
        (tmp_path / "stop").touch()
        return 0 * embedding.sum()

    losses = {"stop": request_stop}
    run = train(out=tmp_path, losses=losses)
    assert (run.state, run.step) == ("stopped", 1)
    while run.resume().state != "finished":
        pass
    assert run.model.fingerprint == train().model.fingerprint
    assert not run.model.trained_on and {"neighbour", "triplet", "key"} <= set(run.history)


def test_the_training_subject_flag_follows_the_content(finished_run, few):
    renamed = wb.data.from_arrays(list(few), subject=[f"person {name}" for name in few.index["subject"].values])
    hidden = few.map_clips(lambda clip: clip[::2])
    for walks in (renamed, hidden):
        is_flagged = wb.embed(finished_run.model, walks)["seen"].values
        assert is_flagged.tolist() == (few.index["subject"].values <= "004").tolist()
    with pytest.raises(wb.WorkbenchError, match="both training and validation"):
        wb.train(few, validation=renamed)


def test_strided_convolutions_of_few_channels_train(few):
    run = wb.train(few, "gaitbase", widths=(4, 4, 8, 8), channels=4, steps=2, batch=(3, 3), frames=3)
    assert run.history["loss"].notnull().all()


def test_a_different_recipe_in_the_same_directory_is_refused(finished_run, few):
    with pytest.raises(wb.WorkbenchError, match="steps=17, not 16"):
        wb.train(few, out=finished_run.path, steps=17, validation=2, **TINY)


def test_a_misspelt_setting_is_refused(few):
    with pytest.raises(wb.WorkbenchError, match="Did you mean 'learning_rate'"):
        wb.train(few, learning_rat=0.1)


def test_a_nan_loss_stops_and_keeps_the_last_good_checkpoint(few, tmp_path):
    factors = iter([0, 0, 0, 0, 0, torch.nan])
    with pytest.raises(wb.WorkbenchError, match=r"NaN at step 6.*step 4"):
        wb.train(
            few, out=tmp_path, steps=9, checkpoint_every=2, losses={"bad": lambda e, c: e.sum() * next(factors)}, **TINY
        )
    assert wb.load(tmp_path).state == "failed"
    assert "training failed: The loss turned NaN" in wb.table(wb.evaluate(wb.embed(tmp_path, few))).to_latex()


def test_collapse_is_detected(few):
    with pytest.warns(UserWarning, match="collapsed"):
        run = wb.train(few, steps=25, learning_rate=0.02, weight_decay=45.0, class_weight=0.0, **TINY)
    assert run.history["triplet"][-1] == pytest.approx(0.2, abs=0.01)
    assert run.history["active_triplets"][-1] == 100


def test_running_out_of_memory_names_the_setting(few):
    with pytest.raises(wb.WorkbenchError, match="activation_checkpointing=True"):
        wb.train(few, steps=1, losses={"greedy": lambda e, c: e.new_empty(1 << 50).sum()}, **TINY)


def test_activation_checkpointing_changes_nothing(few):
    plain, saving = (
        wb.train(few, steps=3, precision="float32", activation_checkpointing=on, **TINY).model for on in (False, True)
    )
    assert compute_relative_error(*(wb.embed(model, few[:4], precision="float32") for model in (plain, saving))) < 1e-4


def test_a_network_of_ones_own_trains_in_the_background_and_reloads(few, tmp_path):
    class Rows(torch.nn.Module):
        def __init__(self, width=8):
            super().__init__()
            self.layer = torch.nn.Linear(64, width)

        def forward(self, clips):
            return self.layer(clips.mean((1, 3)))

    wb.models.register("rows", Rows)
    losses = {"small": lambda embedding, classes: 0.01 * embedding.square().mean()}
    run = wb.train(few, "rows", width=5, steps=100_000, losses=losses, out=tmp_path, background=True, device="cpu")
    watcher = wb.load(tmp_path)
    wait_until(lambda: watcher.time_remaining is not None)
    assert watcher.stop().state == run.state == "stopped"
    assert 0 < run.step < 100_000
    assert wb.embed(wb.models.load(tmp_path), few).shape == (len(few), 1, 5)


def test_fine_tuning_changes_a_copy_and_records_its_subjects(few):
    starter = wb.models.load("starter")
    tuned = wb.train(few, starter, steps=2, batch=(2, 2)).model
    assert starter.fingerprint == wb.models.load("starter").fingerprint != tuned.fingerprint
    assert set(tuned.trained_on) - set(starter.trained_on) == {few.index.attrs["dataset"]}


def test_an_ablation_covers_the_papers_switches_and_resumes(few, tmp_path):
    def ablate():
        return wb.ablate(*few.split(), seeds=[0], out=tmp_path, steps=2, **TINY | {"batch": (3, 2)})

    table = ablate()
    written = {file: file.stat().st_mtime_ns for file in tmp_path.rglob("checkpoint.safetensors")}
    assert len({wb.models.load(file.parent).fingerprint for file in written}) == table.sizes["variant"] == 7
    assert ablate().identical(table)
    assert all(file.stat().st_mtime_ns == time for file, time in written.items())
    assert wb.table(table).index.tolist()[:2] == ["baseline", "no shift"]
    assert wb.table(table).to_latex().count("steps=2, not 600") >= 1
    assert len(wb.plot.ablation(table).data[0].x) == 7
