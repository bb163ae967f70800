"""The manual's examples run, and its tables agree with the code."""

import inspect
import re
import shlex
from pathlib import Path

import pytest

import gbdt_fast as gf
import gbdt_fast.dask
from gbdt_fast import plots
from gbdt_fast.cli.demo import customers
from gbdt_fast.objectives.losses import LOSSES
from gbdt_fast.objectives.metrics import METRICS
from gbdt_fast.settings import (
    SETTING_SPECS,
    SINGLE_BOOSTER_DEFAULTS,
    SettingGroup,
    Settings,
    get_setting_names,
)

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture
def _example_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    customers(5000, seed=1).write_csv("churn.csv")
    customers(500, seed=2).write_csv("new.csv")


@pytest.mark.usefixtures("_example_files")
@pytest.mark.filterwarnings("ignore::gbdt_fast.DataWarning")
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if extract_code_blocks(page, "python")],
    ids=lambda page: page.name,
)
def test_python_examples_run(page):
    namespace = {}
    exec("\n".join(extract_code_blocks(page, "python")), namespace)
    assert namespace["model"].evaluate("new.csv")["auc"] > 0.75


@pytest.mark.usefixtures("_example_files")
def test_command_examples_run(run_cli):
    for line in extract_code_blocks(ROOT / "docs/command-line.md", "sh")[0].splitlines():
        run_cli(*shlex.split(line)[1:])
    assert len(Path("scores.csv").read_text().splitlines()) == 501


def format_settings_tables():
    lines = []
    for group in SettingGroup:
        lines += [
            f"## {group}",
            "",
            "| Setting | Default | Values | Description |",
            "|---|---|---|---|",
        ]
        for name in get_setting_names(group):
            default = SINGLE_BOOSTER_DEFAULTS.get(name, getattr(Settings, name))
            shown = (
                ""
                if default is None
                else f"`{default!r}`" + " \\*" * (name in SINGLE_BOOSTER_DEFAULTS)
            )
            spec = SETTING_SPECS[name]
            lines.append(f"| `{name}` | {shown} | {spec.value_type.description} | {spec.help} |")
        lines.append("")
    return "\n".join(lines)


def test_settings_page_matches_the_declarations():
    assert (ROOT / "docs/settings.md").read_text().endswith(format_settings_tables()), (
        format_settings_tables()
    )
    assert all(f"`{name}`" in (ROOT / "docs/settings.md").read_text() for name in LOSSES | METRICS)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_code_exist(page):
    text = page.read_text(encoding="utf-8")
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    for name, path in re.findall(r"`([\w.]+)` in `([\w/]+\.py)`", text):
        assert re.search(
            rf"(def|class) {name.split('.')[-1]}\b", (ROOT / "gbdt_fast" / path).read_text()
        ), name


def list_public_functions():
    """Yield each exported function, and each public method of an exported class."""
    exports = [getattr(module, name) for module in (gf, gbdt_fast.dask) for name in module.__all__]
    exports += [
        function
        for name, function in inspect.getmembers(plots, inspect.isfunction)
        if function.__module__ == plots.__name__ and not name.startswith("_")
    ]
    for value in exports:
        if inspect.isfunction(value):
            yield value
        elif inspect.isclass(value) and value is not gf.Dataset:
            for name, method in inspect.getmembers(value, inspect.isfunction):
                if not name.startswith("_") and method.__module__.startswith("gbdt_fast"):
                    yield method


@pytest.mark.parametrize(
    "function", dict.fromkeys(list_public_functions()), ids=lambda function: function.__qualname__
)
def test_public_function_documents_its_arguments_and_return_value(function):
    docstring = inspect.getdoc(function)
    for parameter in inspect.signature(function).parameters.keys() - {"self"}:
        assert re.search(rf"^    \**{parameter}:", docstring, re.MULTILINE), parameter
    if function.__annotations__["return"] is not None:
        assert "\nReturns:\n" in docstring
