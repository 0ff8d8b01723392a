"""Each explorer: work a control with the keyboard or mouse, and check the data that the browser then holds."""

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.xdist_group("browser")

SETUP = """import workbench as wb
fit_walks, test_walks = wb.data.demo().sel(view=["054", "090"]).split()
trace, fit_on = wb.trace("starter", test_walks), wb.embed("starter", fit_walks)
table = wb.openset.benchmark(fit_on, trace.embed(), methods=["none", "threshold"], rates=[0, 0.2, 0.4])"""
ARGUMENTS = {
    "walks": "test_walks",
    "prompts": "trace",
    "attention": "trace",
    "tuning": "trace",
    "evidence": "fit_on, trace.embed(), walks=test_walks",
    "playground": "",
    "strangers": "table",
    "embeddings": "trace",
    "why": "'starter', test_walks",
    "training": "wb.train(test_walks, steps=9000, batch=(2, 2), frames=(4, 4), background=True).stop()",
}
READ_PLOT_DATA = (
    "plot => JSON.stringify(plot._fullData.map(t => [t.x, t.y, t.z]), (_, v) => ArrayBuffer.isView(v) ? [...v] : v)"
)


@pytest.fixture(scope="module")
def notebook(lab):
    explorers_notebook = lab.open_notebook(
        "explorers.ipynb",
        [SETUP, *(f"{name} = wb.explore.{name}({arguments}); {name}" for name, arguments in ARGUMENTS.items())],
    )
    explorers_notebook.run_all()
    yield explorers_notebook
    assert (explorers_notebook.external_requests, explorers_notebook.page_errors) == ([], [])
    explorers_notebook.page.close()


def get_explorer_cell(notebook, name):
    return notebook.get_cell(f"wb.explore.{name}(")


@pytest.mark.parametrize(
    ("name", "slider", "title", "attribute", "value"),
    [
        ("walks", "frame", "011/", "frame", 1),
        ("prompts", "k", "Prompts chosen", "k", 7),
        ("attention", "window", "Attention:", "window", 24),
        ("tuning", "k", "Mask:", "k", 7),
        ("playground", "evidence 1", "Dirichlet", "e1", 12),
        ("strangers", "strangers", "operating point", "rate", 0.4),
        ("why", "from frame", "Why this match", "start", 1),
    ],
)
def test_a_slider_changes_the_figure(notebook, name, slider, title, attribute, value):
    cell = get_explorer_cell(notebook, name)
    before = notebook.find_plot(cell, title).evaluate(READ_PLOT_DATA)
    notebook.move_slider(cell, slider, title)
    assert notebook.find_plot(cell, title).evaluate(READ_PLOT_DATA) != before
    assert notebook.evaluate_python(f"[{name}.{attribute}, {name}.error]") == [value, ""]


def click_center(notebook, element):
    element.scroll_into_view_if_needed()
    box = element.bounding_box()
    notebook.page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    notebook.page.wait_for_timeout(200)
    notebook.page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)


def test_clicking_a_probe_shows_its_density(notebook):
    cell = get_explorer_cell(notebook, "evidence")
    before = notebook.find_plot(cell, "Dirichlet").locator(".gtitle").text_content()
    click_center(
        notebook, notebook.find_plot(cell, "Evidence").locator(".scatterlayer .trace").last.locator(".point").last
    )
    expect(notebook.find_plot(cell, "Dirichlet").locator(".gtitle")).not_to_have_text(before, timeout=20_000)
    notebook.move_slider(cell, "false accepts", "Evidence", "ArrowLeft")
    cut = notebook.evaluate_python("evidence.answers.cut")
    assert notebook.find_plot(cell, "Evidence").evaluate("plot => plot.layout.shapes[1].path").startswith(f"M{cut}"[:8])


def test_embeddings_recolour_and_a_click_selects(notebook):
    cell = get_explorer_cell(notebook, "embeddings")
    notebook.select_option(cell, "colour by", "view")
    plot = notebook.find_plot(cell, "Embeddings by view")
    assert plot.evaluate("plot => plot.data.map(t => t.name)") == ["054", "090"]
    click_center(notebook, plot.locator(".scatterlayer .point").first)
    notebook.find_plot(cell, "1 selected")
    assert len(notebook.evaluate_python("embeddings.selection")) == 1


def test_pointing_at_attention_shows_the_frames(notebook):
    cell = get_explorer_cell(notebook, "attention")
    notebook.find_plot(cell, "Mask").locator(".nsewdrag").hover(force=True)
    expect(cell.locator(".gtitle", has_text="sees frame")).not_to_have_text("Frame 0 sees frame 0", timeout=20_000)
    assert min(notebook.evaluate_python("attention.pointer")) > 5


def test_a_figures_own_button_saves_svg(notebook):
    with notebook.page.expect_download() as download:
        get_explorer_cell(notebook, "playground").get_by_role("button", name="SVG", exact=True).first.click()
    assert "Dirichlet" in download.value.path().read_text()


def test_training_resumes_and_stops_while_the_kernel_is_free(notebook):
    cell, steps = get_explorer_cell(notebook, "training"), "plot => plot._fullData[0].x.length"
    plot = notebook.find_plot(cell, "Losses")
    try:
        cell.get_by_role("button", name="Resume").click()
        notebook.page.wait_for_function(f"plot => plot._fullData[0] && ({steps})(plot) > 2", arg=plot.element_handle())
        assert notebook.evaluate_python("training.run.state") == "running"
        cell.get_by_role("button", name="Stop").click()
        expect(cell).to_contain_text("Stopped at step", timeout=60_000)
        assert plot.evaluate(steps) == notebook.evaluate_python("training.run.history.sizes['step']")
    finally:
        notebook.evaluate_python("training.run.stop().state")


def test_a_long_caption_wraps_above_the_plot(notebook):
    plot = notebook.find_plot(get_explorer_cell(notebook, "strangers"), "against stranger rate")
    view, caption, axes = (
        part.bounding_box() for part in (plot, plot.locator(".gtitle-subtitle"), plot.locator(".nsewdrag"))
    )
    assert plot.evaluate("plot => plot.layout.title.subtitle.text.split('<br>').length") > 1
    assert caption["x"] + caption["width"] <= view["x"] + view["width"]
    assert caption["y"] + caption["height"] <= axes["y"] + 1
