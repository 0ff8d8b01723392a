import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.metrics import mutual_info_score

import workbench as wb
from tests.support import compute_relative_error
from workbench.analysis import feature_cache, subsets
from workbench.analysis import trace as trace_module


@pytest.mark.parametrize(("window", "k"), [(1, 0), (8, 4), (None, 32)])
def test_a_trace_equals_a_full_pass(trace, few, window, k):
    full = wb.embed(trace.model.with_settings(window=window, k=k), few, precision="float32")
    quick = trace.embed(window=window, k=k)
    assert compute_relative_error(quick, full) < 1e-4
    assert quick.attrs == full.attrs


def test_a_trace_on_disk_gives_the_same(trace, few, monkeypatch):
    for module in (feature_cache, trace_module):
        monkeypatch.setattr(module, "IN_MEMORY_BYTES", 0)
    on_disk = wb.trace("starter", few, precision="float32")
    assert "on disk" in repr(on_disk)
    assert compute_relative_error(on_disk[5:9].embed(), trace.embed()[5:9]) < 1e-5


def test_attention_sums_to_one_inside_the_mask(trace):
    weights = trace.attention(0, window=4, k=3)
    assert weights.sum("key").values == pytest.approx(1, abs=1e-5)
    assert weights["key"][weights.sel(query=10)[0, 0] > 0].values.tolist() == [-3, -2, -1, 8, 9, 10, 11, 12]


def test_prompt_information_agrees_with_sklearn(trace):
    prompts, information = trace.prompts(k=2), trace.prompt_information(k=2)
    expected = mutual_info_score(prompts["view"].values.repeat(2), prompts["chosen"].values[:, 3].ravel()) / np.log(2)
    assert information.sel(source="this model", part=3) == pytest.approx(expected, abs=1e-5)
    assert information["source"].values.tolist() == ["this model", "untrained network", "shuffled labels"]


def test_a_sweep_is_paired_with_the_trained_setting(trace):
    grid = trace.sweep(window=[2, 16, None], k=[0, 6])
    assert grid["difference_interval"].sel(window=16, k=6).values.tolist() == [0, 0]
    assert (
        grid["mean_rank1"].sel(window=2, k=0).values.tolist()
        == wb.evaluate(trace.embed(window=2, k=0))["mean_rank1"].values.tolist()
    )
    assert (grid["headline"].dims, grid.attrs["level"]) == (("window", "k"), "as trained")


def test_a_short_walk_lies_inside_every_window(trace):
    masked, open_ = trace.by_length(frames=[4, 30])["headline"].sel(frames=4).values
    assert masked == open_


def test_by_length_scores_clips_that_are_really_cut(trace, few):
    result = trace.by_length(frames=[6, 30])
    expected = wb.evaluate(wb.embed(trace.model, few.map_clips(lambda clip: clip[:6]), precision="float32"))
    assert result["headline"].sel(mask="window 16", frames=6) == pytest.approx(expected["mean_rank1"].mean().item())
    assert result["walk_count"].values.tolist() == [len(few)] * 2
    with pytest.raises(wb.WorkbenchError, match="frames=512"):
        trace.by_length(frames=[512])


def test_the_untrained_control_uses_the_whole_pool(trace):
    assert trace._untrained.prompts()["used"].any("sequence").mean() > 0.95
    assert trace.prompt_information(k=32).min() >= 0


def test_refitting_changes_only_the_head(trace, few):
    refitted = trace.refit(window=2, k=1, steps=5)
    before, after = (model.network.state_dict() for model in (trace.model, refitted.model))
    assert {name.split(".")[0] for name in before if not before[name].equal(after[name])} == {"head"}
    assert compute_relative_error(refitted.embed(), wb.embed(refitted.model, few, precision="float32")) < 1e-4
    scores = wb.evaluate(refitted.embed())
    assert (scores.attrs["level"], scores.attrs["training_subjects"]) == ("head refitted", 6)


def test_sliders_get_a_subset_that_can_still_be_scored(demo, monkeypatch):
    monkeypatch.setattr(subsets, "MAX_INTERACTIVE_VALUES", 1000)
    quick = subsets.select_interactive_subset(wb.trace("starter", demo.sel(subject=demo.subjects[:6], condition="nm")))
    assert wb.evaluate(quick.embed())["probes"].values.tolist() == [[[5] * 3] * 3]


@pytest.mark.parametrize("target", ["distance", "evidence"])
def test_integrated_gradients_sum_to_the_change(few, trace, rejector, target):
    probe, entry = few[10][:20], few[7]
    embedded = wb.embed("starter", wb.data.from_arrays([probe, entry], subject="a"), precision="float32")
    gallery = wb.Gallery(trace.sel(take="01", condition="nm").embed(), rejector)
    attribution = wb.explain("starter", probe, entry if target == "distance" else gallery)
    expected = (
        wb.search(embedded[0], embedded[1])["distance"]
        if target == "distance"
        else gallery.identify(embedded[0])["match"]
    )
    assert attribution.value == pytest.approx(expected.item(), rel=1e-3)
    assert attribution.sum().item() == pytest.approx(attribution.change, rel=0.05)


def test_occluding_a_block_gives_its_effect(few):
    probe, blanked = few[0][:6], few[0][:6]
    blanked[0, 16:24, :32] = 0
    whole, without = (np.linalg.norm((clip.mean(0) - few[1].mean(0))[:, 10:54] / 255) for clip in (probe, blanked))
    assert wb.explain("gei", probe, few[1], method="occlusion")[0, 20, 20].item() == pytest.approx(
        whole - without, abs=1e-3
    )


def test_pca_agrees_with_sklearn(trace):
    embeddings = trace.embed()
    expected = PCA(2, svd_solver="full").fit_transform(embeddings.values.reshape(len(embeddings), -1))
    assert np.abs(wb.project(embeddings).values) == pytest.approx(np.abs(expected), abs=1e-2)


def test_umap_of_ten_embeddings_is_a_plot(trace):
    threads = torch.get_num_threads()
    figure = wb.plot.embeddings(wb.project(trace.embed()[:10], method="umap"))
    assert torch.get_num_threads() == threads
    assert np.isfinite(figure.data[0].x).sum() == 10
    assert figure.layout.xaxis.title.text == "UMAP 1"
