"""A researcher's own network: hooks, wrapped modules, and edits to its code."""

import hashlib
import json

import numpy as np
import pytest
import torch

import workbench as wb
from tests.support import ROOT, TINY, compute_relative_error
from workbench.core.code_digest import compute_code_digest
from workbench.models.prompts import PromptPool
from workbench.models.serialization import restore_model

SMALL = {"widths": (8, 8, 16), "stem_stride": 2, "strides": (2, 1, 2), "parts": 4, "channels": 8, "window": 4}


class Dilated(wb.models.VPNet):
    def compute_mask(self, offsets, window):
        return (offsets % 3 == 0) & super().compute_mask(offsets // 3, window)

    def select_prompts(self, features, k):
        choice = super().select_prompts(features, k)
        return choice._replace(chosen=choice.similarity.topk(k, largest=False).indices)


class FirstKeys(PromptPool):
    def choose(self, query, k):
        choice = super().choose(query, k)
        return choice._replace(chosen=torch.arange(k, device=query.device).expand_as(choice.chosen))


def define_rows(source):
    namespace = {"torch": torch}
    header = "class Rows(torch.nn.Module):\n def __init__(self):\n  super().__init__()\n"
    header += "  self.layer = torch.nn.Linear(64, 4)\n"
    exec(compile(header + source, "<cell>", "exec"), namespace)
    return namespace


def test_training_traces_explorers_and_figures_obey_the_hooks(few):
    wb.models.register("dilated", Dilated, **SMALL)
    model = wb.train(few, "dilated", steps=2, batch=(2, 2), frames=8).model
    plain = wb.models.wrap_module(wb.models.VPNet(**SMALL))
    plain.network.load_state_dict(model.network.state_dict())
    walks = wb.data.from_arrays([np.resize(few[0], (600, 64, 64)), few[1], few[20]], subject=list("aab"))
    trace, expected = wb.trace(model, walks, precision="float32"), wb.embed(model, walks, precision="float32")
    assert (
        compute_relative_error(trace.embed(), expected)
        < 1e-4
        < compute_relative_error(wb.embed(plain, walks), expected)
    )
    prompts = trace.prompts(k=1)
    assert np.array_equal(prompts["chosen"][..., 0], prompts["similarity"].argmin("prompt"))
    weights = trace.attention(1, k=0)
    assert weights["key"][weights.sel(query=10)[0, 0] > 0].values.tolist() == [4, 7, 10, 13, 16]
    for figure in (wb.plot.mask(trace.attention(1)), wb.explore.attention(trace[1:]).figures["mask"]):
        assert np.flatnonzero(np.asarray(figure.data[0].z)[6 + 10, 6:]).tolist() == [4, 7, 10, 13, 16]


def test_a_replaced_prompt_pool_is_traced(few):
    network = wb.models.VPNet(**SMALL)
    network.head.pool = FirstKeys(4, 32, 16)
    trace = wb.trace(wb.models.wrap_module(network), few[:3])
    assert (trace.prompts(k=2)["chosen"].values == [0, 1]).all()


@pytest.mark.parametrize("method", ["forward", "forward_features"])
def test_a_trace_that_would_differ_from_forward_is_refused(few, method):
    overrides = {
        "forward": lambda self, clips: wb.models.VPNet.forward(self, clips[:, ::2]),
        "forward_features": lambda self, clips: wb.models.VPNet.forward_features(self, clips).roll(self.window, -1),
    }
    model = wb.models.wrap_module(type("Changed", (wb.models.VPNet,), {method: overrides[method]})(**SMALL))
    with pytest.raises(wb.WorkbenchError, match="cannot be traced"):
        wb.trace(model, few[:2])


def test_an_edited_network_is_another_run_and_another_model(few, tmp_path):
    def train(source):
        wb.models.register("edited", define_rows(source)["Rows"])
        return wb.train(few, "edited", out=tmp_path, steps=2, batch=(2, 2))

    first = train(" def forward(self, clips): return self.layer(clips.mean((1, 3)))")
    fingerprint = first.model.fingerprint
    assert (
        train(" def forward(self, clips):\n  # a comment\n  return self.layer(clips.mean((1, 3)))").model.fingerprint
        == fingerprint
    )
    with pytest.raises(wb.WorkbenchError, match=r"different run.*code"):
        train(" def forward(self, clips): return self.layer(clips.mean((1, 2)))")
    reloaded = wb.models.load(tmp_path)
    assert first.model.fingerprint == fingerprint != reloaded.fingerprint
    assert "code has changed" in wb.table(wb.evaluate(wb.embed(reloaded, few))).to_latex()


def test_an_edited_loss_is_another_run(few, tmp_path):
    def train(weight):
        losses = {"small": lambda embedding, classes: weight * embedding.square().mean()}
        return wb.train(few, out=tmp_path, steps=1, losses=losses, **TINY)

    assert train(0.1).state == train(0.1).state == "finished"
    with pytest.raises(wb.WorkbenchError, match=r"different run.*code"):
        train(0.2)


@pytest.mark.parametrize(
    ("source", "edit", "is_changed"),
    [
        (" def forward(self, x): return x * SCALE\nSCALE = 1", "SCALE = 2", True),
        (" def forward(self, x): return x * OPTIONS['a']\nOPTIONS = {'a': 1}", "OPTIONS['a'] = 2", True),
        (" def forward(self, x): return helper(x)\nhelper = lambda x: x", "helper = lambda x: -x", True),
        (" def forward(self, x): return x * self.scale\n scale = 1", "Rows.scale = 2", True),
        (" def forward(self, x): return x * self.scale", "module.scale = 2", True),
        (" def forward(self, x): return x", "module.layer.register_forward_hook(lambda *a: 0)", True),
        (" def forward(self, x): calls.append(1)\ncalls = []", "module(0)", False),
        (" def forward(self, x): self.last = x", "module(3); module.eval()", False),
    ],
)
def test_the_code_digest_follows_what_code_reads_but_not_its_state(source, edit, is_changed):
    namespace = define_rows(source)
    module = namespace["module"] = namespace["Rows"]()
    before = compute_code_digest(module)
    exec(compile(edit, "<cell>", "exec"), namespace)
    assert (compute_code_digest(module) != before) == is_changed


def test_a_wrapped_module_keeps_its_weights_and_trains_as_a_copy(few, tmp_path):
    module = define_rows(" def forward(self, clips): return self.layer(clips.mean((1, 3)))")["Rows"]()
    model, expected = wb.models.wrap_module(module), module(torch.from_numpy(few[0])[None] / 255).detach()
    run = wb.train(few, model, steps=2, batch=(2, 2), out=tmp_path)
    assert compute_relative_error(wb.embed(model, few[:1], precision="float32")[0], expected) < 1e-5
    assert wb.models.load(tmp_path).fingerprint == run.model.fingerprint != model.fingerprint


def test_an_unresolved_annotation_does_not_stop_background_training(few):
    source = " def forward(self, clips: Undefined) -> Missing: return self.layer(clips.mean((1, 3)))\n"
    wb.models.register("annotated", define_rows(source + "def make(width: Undefined = 3): return Rows()")["make"])
    run = wb.train(few, "annotated", width=4, steps=1, batch=(2, 2), background=True, device="cpu").wait()
    assert run.state == "finished" and "code" not in str(run.model.departures)


def test_a_subclass_saved_in_format_1_keeps_its_head_and_fingerprint(tmp_path):
    model = wb.load(ROOT / "tests/samples/format-1/model.safetensors")
    sizes = {name: value for name, value in model.settings.items() if name not in ("temporal_pooling", "residual")}

    class Fixed(wb.models.VPNet):
        def __init__(self):
            super().__init__(**sizes)

    wb.models.register("fixed", Fixed)
    header = {"name": "fixed", "settings": {}, "trained_on": {}, "level": "retrained", "departures": []}
    restored = restore_model(header, model.network.state_dict())
    identity = json.dumps(["fixed", {}, model.compute_weights_digest()], sort_keys=True)
    clips = torch.rand(1, 5, 64, 64)
    for actual in (restored, wb.load(restored.save(tmp_path / "again.safetensors"))):
        assert actual.fingerprint == hashlib.sha256(identity.encode()).hexdigest()[:16]
        assert actual.network(clips).embedding.equal(model.network(clips).embedding)
