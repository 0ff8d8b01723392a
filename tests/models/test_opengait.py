import json
import os
import zlib

import numpy as np
import pytest
import torch

import workbench as wb
from tests.support import compute_relative_error

NETWORKS = [f"{net}-{data}" for net in ("gaitset", "gaitpart", "gaitgl") for data in ("casiab", "oumvlp")] + [
    "gaitbase-casiab"
]


@pytest.mark.parametrize("network", NETWORKS)
def test_checkpoints_reproduce_the_reference_outputs(shared, tmp_path, network):
    tensors = {}
    for name, (shape, centre, spread) in json.loads((shared / "reference/checkpoint-tensors.json").read_text())[
        network
    ].items():
        values = centre + spread * np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)
        tensors[name] = torch.tensor(values).to(torch.int64 if "num_batches" in name else torch.float32)
    torch.save({"model": tensors}, tmp_path / "net.pt")
    reference = np.load(shared / "reference/checkpoint-outputs.npz")
    walks = wb.data.from_arrays([reference["clip"]], subject="a")
    assert (
        compute_relative_error(
            wb.embed(wb.models.load(tmp_path / "net.pt"), walks, precision="float32")[0].T, reference[network]
        )
        < 1e-4
    )


def test_a_checkpoint_that_would_run_code_is_refused(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": Trap()}, tmp_path / "net.pt")
    with pytest.raises(wb.WorkbenchError, match="refused"):
        wb.models.load(tmp_path / "net.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["gaitset", "gaitpart", "gaitgl", "gaitbase"])
def test_comparison_networks_train_and_embed_clips_of_any_length(few, name):
    run = wb.train(few, name, steps=2, batch=(2, 2), frames=(3, 3))
    clips = wb.data.from_arrays([few[0][:1], few[0][:2], few[0][:7], few[1][:7]], subject="a")
    together = wb.embed(run.model, clips, precision="float32")
    assert run.model.fingerprint != wb.models.build(name).fingerprint
    assert compute_relative_error(together[2], wb.embed(run.model, clips[2:3], precision="float32")[0]) < 1e-4
    assert np.isfinite(together).all()


def test_the_energy_image_is_the_mean_frame(few):
    first, second = wb.embed("gei", few[:2]).values
    assert np.linalg.norm(first - second) == pytest.approx(
        np.linalg.norm((few[0].mean(0) - few[1].mean(0))[:, 10:54]) / 255, rel=0.02
    )
