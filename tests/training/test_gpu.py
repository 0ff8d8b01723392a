from dataclasses import replace

import pytest
import torch

import workbench as wb
from tests.support import compute_relative_error, wait_until
from workbench.training import RECIPES, Recipe, batches
from workbench.training.batches import GeneratedBatches
from workbench.training.train_step import TrainStep

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("name", ["vpnet-t", "vpnet-m", "vpnet-l"])
def test_train_resume_embed_and_trace(few, tmp_path, name):
    run = wb.train(few, name, out=tmp_path, steps=200, batch=(4, 2), device="cuda", background=True)
    wait_until(lambda: run.step > 0 or run.state != "running", 300)
    model = run.stop().resume().model
    assert (run.state, run.step) == ("finished", 200)
    some = few[:4]
    exact = wb.embed(model, some, device="cuda", precision="float32")
    assert compute_relative_error(exact, wb.embed(model, some, device="cpu", precision="float32")) < 1e-3
    assert compute_relative_error(wb.embed(model, some, device="cuda"), exact) < 0.05
    moved = wb.embed(model.with_settings(window=8, k=4), some, device="cuda", precision="float32")
    assert (
        compute_relative_error(wb.trace(model, some, device="cuda", precision="float32").embed(window=8, k=4), moved)
        < 1e-4
    )


def test_a_step_on_generated_subjects_never_synchronizes_with_the_host():
    device, recipe = torch.device("cuda", 0), replace(RECIPES["starter"], steps=3, batch=(16, 2), compile=False)
    source = GeneratedBatches(wb.data.Population(), recipe, 0)
    step = TrainStep(
        wb.models.build("vpnet-small").network, source, recipe, seed=0, device=device, precision="bfloat16"
    )
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = [step.run(batch, index)["loss"] for index, batch in enumerate(source.iter_batches(0, device))]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(losses).isfinite().all()


def test_worker_processes_give_the_same_batches(few, monkeypatch):
    source = batches.StoredBatches(few, few.index["subject"].values, Recipe(steps=6, batch=(4, 2)), 0)
    expected = list(source.iter_batches(2, torch.device("cuda", 0)))
    monkeypatch.setattr(batches, "MIN_STEPS_FOR_WORKERS", 1)
    for actual, batch in zip(source.iter_batches(2, torch.device("cuda", 0)), expected, strict=True):
        assert actual.inputs.equal(batch.inputs) and actual.seed == batch.seed


def test_the_users_precision_flags_and_random_state_are_kept(few, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee")
    state = torch.cuda.get_rng_state()
    assert wb.train(few, steps=2, device="cuda", precision="float16").state == "finished"
    assert torch.backends.cudnn.conv.fp32_precision == "ieee" and torch.cuda.get_rng_state().equal(state)
