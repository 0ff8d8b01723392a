import torch

import workbench as wb
from tests.data.sources import write_source
from tests.support import compute_relative_error, run_two_processes
from tests.training import one_step


def test_two_processes_give_the_single_processes_gradients_and_one_pool(demo, tmp_path):
    one_step.main(demo.path, tmp_path)
    run_two_processes("-m", "tests.training.one_step", demo.path, tmp_path)
    alone, first, second = (torch.load(tmp_path / f"{name}.pt") for name in ("0-of-1", "0-of-2", "1-of-2"))
    assert compute_relative_error(first["gradients"], alone["gradients"]) < 1e-4
    assert first["restarts"] > 0
    assert all(torch.equal(first[name], second[name]) for name in first)


def test_torchrun_trains_and_embeds_through_the_command_line(tmp_path):
    data, run, out = write_source(tmp_path / "data"), tmp_path / "run", tmp_path / "emb.nc"
    run_two_processes(
        "-m", "workbench", "train", data, "--out", run, "--steps=3", "--split=all", "--set", "batch=2,2", "--device=cpu"
    )
    run_two_processes("-m", "workbench", "embed", run, data, "--out", out, "--precision=float32", "--device=cpu")
    assert wb.load(run).state == "finished"
    assert compute_relative_error(wb.load(out), wb.embed(run, wb.data.load(data), precision="float32")) < 1e-4
