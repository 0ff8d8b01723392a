import shutil

import numpy as np
import pytest

import workbench as wb
from tests.support import ROOT, compute_relative_error
from workbench.models.serialization import get_starter_path


def test_it_is_small_and_has_seen_only_synthetic_people():
    assert get_starter_path().stat().st_size < 12e6
    assert all(name.startswith("synthetic") for name in wb.models.load("starter").trained_on)


def test_it_recognises_unseen_people_and_its_rejector_turns_strangers_away(halves):
    assert wb.evaluate(halves[1])["mean_rank1"].sel(condition="nm") >= 90
    enrolled, probes = wb.openset.leave_out(halves[1])
    answers = wb.Gallery(enrolled, wb.openset.starter()).identify(probes)
    accepted = answers["accepted"].to_series().groupby(answers["outcome"].values).mean()
    assert accepted["known"] > 0.7
    assert accepted["stranger"] < 0.4


def test_it_beats_the_energy_image_across_views_on_real_people(casia_a):
    starter, plain = (wb.evaluate(wb.embed(model, casia_a)) for model in ("starter", "gei"))
    assert starter["mean_rank1"] > plain["mean_rank1"] + 15
    assert starter["same_view"] >= 90


def test_bfloat16_changes_the_embeddings_a_little(few):
    exact, reduced = (
        wb.embed("starter", few[::9], precision=precision).values.reshape(8, -1)
        for precision in ("float32", "bfloat16")
    )
    assert 1e-4 < np.median(np.linalg.norm(exact - reduced, axis=1) / np.linalg.norm(exact, axis=1)) < 0.02


def test_a_gallery_of_release_0_1_accepts_starter_v1_and_names_it_to_other_models(tmp_path):
    samples = shutil.copytree(ROOT / "tests/samples/format-1", tmp_path / "samples")
    gallery, walks = wb.load(samples / "starter-gallery.safetensors"), wb.load(samples / "walks")
    embeddings = wb.embed("starter-v1", walks, precision="float32")
    assert compute_relative_error(embeddings, wb.load(samples / "starter-embeddings.nc")) < 1e-4
    assert gallery.identify(embeddings).sizes["sequence"] == len(walks)
    assert wb.openset.starter("starter-v1").source["fingerprint"] == embeddings.attrs["fingerprint"]
    with pytest.raises(wb.WorkbenchError, match="starter-v1"):
        gallery.identify(wb.embed(wb.models.build("vpnet-small"), walks))
