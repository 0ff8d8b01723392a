import doctest
import inspect
import re

import pytest

import workbench as wb
from tests.support import ROOT, run_python


def list_imported_modules(code):
    return set(run_python("-c", f"import sys; {code}; print(*sys.modules)").stdout.split())


def test_the_package_and_its_help_import_nothing_slow():
    assert not list_imported_modules("import workbench.cli") & {"torch", "numpy", "xarray", "plotly"}


def test_training_needs_no_notebook_libraries():
    assert not list_imported_modules("import workbench.saving, workbench.training.trainer") & {
        "plotly",
        "ipywidgets",
        "umap",
        "captum",
    }


PUBLIC_CALLS = {
    f"{package.__name__}.{name}": call
    for package in (wb, wb.data, wb.models, wb.openset, wb.plot, wb.explore, wb.training)
    for name in package.__all__
    if inspect.isfunction(call := getattr(package, name)) or inspect.isclass(call)
}


@pytest.mark.parametrize("name", PUBLIC_CALLS)
def test_public_calls_and_classes_are_documented_with_examples_that_run(name, tmp_path, monkeypatch):
    call, sections = PUBLIC_CALLS[name], {"Examples"}
    if name != "workbench.WorkbenchError" and inspect.signature(call).parameters:
        sections.add("Parameters")
    if inspect.isfunction(call):
        kinds = [parameter.kind for parameter in inspect.signature(call).parameters.values()]
        assert kinds.count(inspect.Parameter.POSITIONAL_OR_KEYWORD) <= 3
        sections.add("Returns")
    assert sections <= set(inspect.cleandoc(call.__doc__).splitlines())
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for example in doctest.DocTestFinder().find(call, name, globs={"wb": wb}):
        runner.run(example)
    assert (runner.failures, runner.tries > 0) == (0, True)


def test_the_api_page_names_every_public_call():
    page = (ROOT / "docs/api.md").read_text()
    for package in (wb, wb.data, wb.models, wb.openset, wb.plot, wb.explore):
        assert not [name for name in package.__all__ if not re.search(rf"\b{name}\b", page)]


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), *sorted((ROOT / "data_cards").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert not [link for link in links if not (page.parent / link).exists()]
