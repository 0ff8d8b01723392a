from itertools import product

import numpy as np
import pytest

import workbench as wb
from tests.data.sources import write_source
from workbench.data.datasets import LAYOUTS, PROTOCOLS, register_layout
from workbench.data.layouts import Layout, PublishedResults, QuotedTable
from workbench.data.protocols import Protocol, select_by_role


def select_outfits(probe_outfit, gallery_outfit):
    return lambda rows: (rows["condition"].values == probe_outfit, rows["condition"].values == gallery_outfit)


@pytest.fixture
def register(monkeypatch):
    def register_temporarily(layout):
        monkeypatch.setitem(LAYOUTS, layout.name, layout)
        monkeypatch.setitem(PROTOCOLS, layout.protocol_name, layout.protocol)
        register_layout(layout)

    return register_temporarily


def test_a_new_data_set_takes_one_declaration_and_a_card(tmp_path, register):
    (tmp_path / "corridor.md").write_text("# Corridor")
    protocol = Protocol(
        "corridor",
        lambda rows: (np.ones(len(rows), bool), np.ones(len(rows), bool)),
        "a suit and another outfit",
        pairs={"up": select_outfits("coat", "suit"), "dn": select_outfits("skirt", "coat")},
    )
    quoted = QuotedTable("Doe 2020", ("UP", "DN", "Mean"), {"DoeNet": (80.0, 70.0, 75.0)})
    register(
        Layout(
            "corridor",
            "p1/suit/001.png",
            (r"p(?P<subject>\d)/(?P<condition>suit|coat|skirt)/[^/]*",),
            protocol=protocol,
            card=str(tmp_path / "corridor"),
            split=lambda labels: "train" if labels["subject"] == "1" else "test",
            standard=True,
            published=PublishedResults(subject_count=3, sequence_count=9, closed_set=quoted),
        )
    )
    directories = [f"p{subject}/{outfit}" for subject, outfit in product("1234", ("suit", "coat", "skirt"))]
    walks = wb.data.load(write_source(tmp_path / "data", directories), workers=1)
    assert (walks.index.attrs["dataset"], walks.card) == ("corridor", "# Corridor")
    test = wb.embed("gei", walks.split()[1])
    searches, table = wb.evaluate_probes(test), wb.table(wb.evaluate(test), published=True)
    assert searches["pair"].values.tolist() == ["up"] * 3 + ["dn"] * 3
    assert [name[2:] for name in searches["entry"].values] == ["suit"] * 3 + ["coat"] * 3
    expected = 100 * searches["is_correct"].values.reshape(2, 3).mean(1)
    assert table.loc["gei", ["UP", "DN"]].tolist() == pytest.approx(expected)
    assert table.loc["DoeNet", "Source"] == "quoted from Doe 2020, on CORRIDOR"


def test_a_declaration_gives_imported_features_their_partition_keys(tmp_path, register):
    paths = (r"(?P<subject>id\d)/(?P<view>cam\d)/(?P<take>run\d)/[^/]*",)
    protocol = Protocol("hall", select_by_role, "a partition")
    register(Layout("hall", "id1/cam1/run1", paths, protocol, standard=True, partition_key=("subject", "view", "take")))
    labels = {"labels": ["id1", "id1", "id2"], "types": ["cam1", "cam2", "cam1"], "views": ["run1"] * 3}
    np.savez(tmp_path / "f.npz", embeddings=[[0.0], [0.1], [5.0]], **labels)
    partition = {"TRAIN_SET": [], "TEST_SET": ["id1", "id2"], "PROBE_SET": ["id1-cam2-run1"]}
    scores = wb.evaluate(wb.load(tmp_path / "f.npz", partition=partition))
    assert (scores.attrs["protocol"], scores["probe_count"], scores["mean_rank1"]) == ("hall", 1, 100)
