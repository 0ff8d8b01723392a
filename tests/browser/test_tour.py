import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.xdist_group("browser")


def test_the_tour_is_live_offline_and_survives_a_reload(lab):
    notebook = lab.open_notebook("01_tour.ipynb")
    notebook.run_all()
    cell = notebook.get_cell("wb.explore.tuning(trace)")
    before = notebook.find_plot(cell, "Mask: window 16").evaluate("plot => plot.data[0].z.bdata")
    notebook.move_slider(cell, "window", "Rank-1", "ArrowLeft")
    assert notebook.find_plot(cell, "Mask: window 12").evaluate("plot => plot.data[0].z.bdata") != before

    simplex = notebook.find_plot(notebook.get_cell("wb.explore.evidence(wb.Gallery"), "Evidence")
    counts = {
        name.split(":")[0]: name.split()[1:4:2] for name in simplex.evaluate("plot => plot.data.map(t => t.name)")
    }
    assert int(counts["known"][0]) > int(counts["known"][1]) / 2
    assert int(counts["stranger"][0]) < int(counts["stranger"][1]) / 2
    buttons = notebook.page.locator(".modebar-btn").evaluate_all("all => all.map(button => button.dataset.title)")
    assert buttons and not [title for title in buttons if "share" in title.lower() or "cloud" in title.lower()]

    notebook.page.evaluate("jupyterapp.commands.execute('docmanager:save')")
    notebook.page.reload()
    notebook.wait_for_kernel()
    notebook.find_plot(cell, "Mask: window 12")
    expect(cell.locator(".widget-readout").first).to_have_text("12")
    notebook.move_slider(cell, "k", "Rank-1")
    notebook.find_plot(cell, "Mask: window 12, k = 7")
    assert (notebook.external_requests, notebook.page_errors) == ([], [])
    notebook.page.close()
