import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.support import compute_relative_error
from workbench.models import backbone, head
from workbench.models.attention import window_mask, windowed_attention
from workbench.models.prompts import PromptPool


@given(st.integers(1, 130), st.integers(0, 5), st.none() | st.integers(1, 70))
def test_attention_equals_a_dense_masked_softmax(frames, k, window):
    queries, keys, values = torch.randn(3, 2, 2, k + frames, 8, generator=torch.Generator().manual_seed(frames))
    sees = torch.tensor(
        [
            [j < k or window is None or abs(i - j) <= window // 2 for j in range(k + frames)]
            for i in range(k, k + frames)
        ]
    )
    dense = (queries[:, :, k:] @ keys.mT / 8**0.5).masked_fill(~sees, -torch.inf).softmax(-1) @ values
    ours = windowed_attention(
        queries[:, :, k:], keys[:, :, k:], values[:, :, k:], keys[:, :, :k], values[:, :, :k], window
    )
    assert torch.allclose(ours, dense, atol=1e-5)
    assert torch.equal(window_mask(frames, k, window)[k:], sees)


def test_the_shift_is_forward_cyclic_and_within_each_sequence():
    maps = torch.randn(2, 8, 5, 3, 3, dtype=torch.double, requires_grad=True)
    shifted = backbone.temporal_shift(maps)
    assert torch.equal(shifted[:, :2], maps[:, :2, [4, 0, 1, 2, 3]])
    assert torch.equal(shifted[:, 2:], maps[:, 2:])
    assert torch.autograd.gradcheck(backbone.temporal_shift, maps, fast_mode=True)


def test_prompts_are_the_nearest_keys_and_unused_ones_restart():
    pool = PromptPool(parts=1, size=4, channels=4)
    pool.keys.data = torch.eye(4)[None]
    choice = pool.choose(torch.tensor([[[0.0, 3.0, 4.0, -1.0]]]), k=2)
    assert choice.chosen.tolist() == [[[2, 1]]]
    assert choice.key_loss().item() == pytest.approx(-7 / 26**0.5)
    for _ in range(120):
        pool.restart_unused(choice.query, choice.chosen, torch.Generator().manual_seed(0))
    assert pool.restarts == 2
    assert pool.choose(choice.query, 2).chosen.sort().values.tolist() == [[[0, 3]]]


@pytest.mark.parametrize(("name", "millions"), [("vpnet-t", 2.5), ("vpnet-m", 20.2), ("vpnet-l", 36.5)])
def test_backbones_have_the_published_sizes(name, millions):
    weights = wb.models.build(name).network.backbone.parameters()
    assert sum(weight.numel() for weight in weights) / 1e6 == pytest.approx(millions, rel=0.03)


def test_an_embedding_is_the_same_alone_or_in_any_batch(demo, monkeypatch):
    clips = [np.resize(demo[number], (length, 64, 64)) for number, length in enumerate([1, 2, 31, 900, 31, 2, 1])]
    walks, model = wb.data.from_arrays(clips, subject=list("abcdefg")), wb.models.load("starter")
    together = wb.embed(model, walks, precision="float32")
    for module in (backbone, head):
        monkeypatch.setattr(module, "CHUNK_FRAMES", 10_000)
    for clip, embedding in zip(walks, together, strict=True):
        with torch.no_grad():
            alone = model.network(torch.from_numpy(clip)[None] / 255).embedding[0]
        assert compute_relative_error(embedding, alone) < 1e-4


@pytest.mark.parametrize("settings", [{"window": 0}, {"window": 2.5}, {"k": -1}, {"k": 33}, {"windw": 8}])
def test_settings_out_of_range_or_misspelt_are_refused(settings):
    for change in (
        lambda: wb.models.build("vpnet-nano", **settings),
        lambda: wb.models.load("starter").with_settings(**settings),
    ):
        with pytest.raises(wb.WorkbenchError, match=r"Use an integer|Did you mean"):
            change()


def test_with_settings_leaves_the_model_as_it_was():
    model = wb.models.load("starter")
    before, moved = model.fingerprint, model.with_settings(window=8, k=4)
    assert (model.fingerprint, model.network.window) == (before, 16)
    assert (moved.network.window, moved.level) == (8, "as trained")
    assert (model.level, moved.with_settings(window=16, k=6).level) == ("pretrained", "pretrained")
    assert moved.fingerprint != before


def test_setting_the_networks_window_directly_changes_the_model():
    model = wb.models.load("starter")
    expected = model.with_settings(window=4).get_metadata()
    model.network.window = 4
    assert model.get_metadata() == expected


@pytest.mark.parametrize("pooling", ["mean", "max"])
@pytest.mark.parametrize("residual", [False, True])
def test_the_head_equals_torchs_multi_head_attention(pooling, residual):
    network = wb.models.build("vpnet-nano", temporal_pooling=pooling, residual=residual).network.requires_grad_(False)
    layer, reference = network.head, torch.nn.MultiheadAttention(64, 4, batch_first=True).requires_grad_(False)
    reference.in_proj_weight, reference.in_proj_bias, reference.out_proj = layer.qkv.weight, layer.qkv.bias, layer.merge
    features = torch.randn(1, 600, 8, 64, generator=torch.Generator().manual_seed(0))
    actual = network.forward_head(features, 8, 3)
    prompts = layer.pool.values[torch.arange(8)[:, None], actual.prompts.chosen[0]]
    tokens = layer.norm(torch.cat([prompts, features[0].transpose(0, 1)], dim=1))
    outputs = reference(tokens, tokens, tokens, attn_mask=~window_mask(600, 3, 8))[0][:, 3:]
    outputs = outputs + residual * features[0].transpose(0, 1)
    expected = layer.project((outputs.mean(1) if pooling == "mean" else outputs.amax(1))[None])
    assert compute_relative_error(actual.embedding, expected) < 1e-4
