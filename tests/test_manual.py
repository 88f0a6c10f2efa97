"""The manual against the code: its examples run, and all that it names exists."""

import dataclasses
import functools
import importlib.util
import inspect
import re
import shlex
from fnmatch import fnmatch
from itertools import chain
from pathlib import Path

import pytest
import torch
import typer

import halfwide as hw
from halfwide.bench import search
from halfwide.bench.gemm.workloads import SUITES
from halfwide.cli import bench
from halfwide.cli.app import app
from halfwide.dispatch.options import BACKENDS_OF_OP, ROUTES_OF_OP
from tests.support.manual import PAGES, ROOT, blocks, run_examples, tokens

# Pages whose examples need a library that only its own suite installs.
DEPENDENCY_OF = {f"docs/{name}.md": name for name in ("megatron", "torchrec", "trl", "verl", "vllm", "without-fbgemm")}
# Pages whose examples only define what a test of their own then calls.
TEST_OF = {"docs/frameworks.md": "tests/integrations/test_frameworks.py"}
ACT_ON_IMPORT = {"halfwide.integrations.verl.enable"}
FOLDERS = "src", "tests", "tools", "scripts", "examples", "docs", ".ci", ".github"
LANGUAGES = {"python", "sh", "text", "json", "mermaid"}
COMMANDS = typer.main.get_command(app).commands
SUITES_OF = {"bench": [*SUITES, *bench._SECTIONS], "tune": search.SUITES}

each_page = pytest.mark.parametrize("page", PAGES)


def read(path):
    return (ROOT / path).read_text(encoding="utf-8")


@functools.cache
def code_in(page):
    """Each span of code, and each line for a shell."""
    lines = [line for block in blocks(page, "sh") for line in block.content.replace("\\\n", "").splitlines()]
    return [*(span.content for span in tokens(page, "code_inline")), *lines]


def arguments_of(program, page):
    calls = (re.match(rf"(?:[A-Z_]+=\S+ |python -m )*{program} (.*)", code) for code in code_in(page))
    return [shlex.split(call[1], comments=True) for call in calls if call]


def options_of(command):
    return [flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")]


def links_in(page):
    addresses = (token.attrs.get("href") or token.attrs["src"] for token in tokens(page, "link_open", "image"))
    return [address for address in addresses if "://" not in address]


@functools.cache
def anchors_in(page):
    parts = tokens(page, "heading_open", "inline")
    titles = (parts[index + 1].content for index, token in enumerate(parts) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@functools.cache
def source_paths():
    return [path.as_posix() for folder in FOLDERS for path in (ROOT / folder, *(ROOT / folder).rglob("*"))]


@pytest.mark.usefixtures("stock_torch")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if page not in DEPENDENCY_OF | TEST_OF and blocks(page, "python")]
)
def test_the_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with hw.trace() as calls:
        run_examples(page)
    assert calls or capsys.readouterr().out


@pytest.mark.parametrize(("page", "dependency"), DEPENDENCY_OF.items())
def test_an_integrations_examples_run_in_its_suite(page, dependency):
    suite = (ROOT / "tests" / "integrations" / dependency.replace("-", "_")).glob("test_*.py")
    assert any(f'run_examples("{page}")' in read(path) for path in suite)
    assert f"test-{dependency}" in read(".ci/run").split()


@pytest.mark.parametrize(("page", "test"), TEST_OF.items())
def test_recipes_run_in_a_test_of_their_own(page, test):
    assert f'PAGE = "{page}"' in read(test)


@each_page
def test_no_example_escapes_by_another_label(page):
    assert {block.info for block in tokens(page, "fence", "code_block")} <= LANGUAGES


@each_page
def test_commands_and_their_arguments_exist(page):
    for name, *arguments in arguments_of("halfwide", page):
        if name != "--help":
            command = COMMANDS[name]
            if arguments and arguments[-1] in options_of(command):
                arguments.pop()  # prose may name an option without its value
            given, extra, _ = command.make_parser(typer.Context(command)).parse_args(arguments)
            assert not extra
            assert set(given.get("suites") or ()) <= set(SUITES_OF.get(name, ()))


def test_every_command_option_and_suite_is_described():
    words = {word for code in code_in("docs/command-line.md") for word in code.split()}
    options = {flag for command in COMMANDS.values() for flag in options_of(command)}
    assert {*COMMANDS, *options, *SUITES_OF["bench"]} <= words


def test_every_op_route_and_backend_is_described():
    names = {*ROUTES_OF_OP, *chain(*ROUTES_OF_OP.values(), *BACKENDS_OF_OP.values())}
    fields = {field.name for field in dataclasses.fields(hw.Call)}
    assert names | fields <= set(code_in("docs/routes.md"))


@each_page
def test_make_targets_exist(page):
    named = {word for words in arguments_of("make", page) for word in words if "=" not in word}
    assert named <= set(re.findall(r"^([\w-]+):", read("Makefile"), re.MULTILINE))


@each_page
def test_links_resolve(page):
    for link in links_in(page):
        path, _, anchor = link.partition("#")
        target = (ROOT / page).parent / (path or Path(page).name)
        assert target.exists(), link
        assert not anchor or anchor in anchors_in(target), link


def test_the_readme_leads_to_every_page():
    assert set(PAGES) - {"README.md"} <= {link.partition("#")[0] for link in links_in("README.md")}


@each_page
def test_cited_paths_exist(page):
    """A page may give only the end of a path, such as `head/configs.py`."""
    for word in (word.partition("::")[0] for code in code_in(page) for word in code.split()):
        if re.fullmatch(rf"[\w./*]+(\.py|/)|({'|'.join(FOLDERS)})/[\w./*-]+", word):
            assert any(fnmatch(path, f"*/{word.rstrip('/')}") for path in source_paths()), word


def find(name):
    """What a dotted name under `hw` or `halfwide` stands for."""
    found = hw
    for part in name.split(".")[1:]:
        found = getattr(found, part, None) or importlib.import_module(f"{found.__name__}.{part}")
    return found


def test_the_names_are_the_packages_and_none_is_left_out():
    text = "\n".join(map(read, PAGES))
    code = "\n".join(code for page in PAGES for code in code_in(page))
    for name in set(re.findall(r"(?<![\w/.-])(?:hw|halfwide)(?:\.\w+)+", code)):
        assert (importlib.util.find_spec(name) if name in ACT_ON_IMPORT else find(name)) is not None
    for name in (*hw.__all__, *hw.nn.__all__, *hw.optim.__all__):
        assert re.search(rf"[`.]{name}\b", text), name
    source = "\n".join(map(read, (ROOT / "src").rglob("*.py")))
    assert set(re.findall(r"HALFWIDE_[A-Z]+", text)) == set(re.findall(r"HALFWIDE_[A-Z]+", source))


def signatures():
    text = "".join(block.content for page in PAGES for block in blocks(page, "text"))
    return [pytest.param(*both, id=both[0]) for both in re.findall(r"^(hw[\w.]+)\((.*?)\)$", text, re.M | re.DOTALL)]


@pytest.mark.parametrize(("name", "written"), signatures())
def test_signatures_are_the_functions_own(name, written):
    """Where one ends in "...", it is the start of the real one."""
    start = re.sub(r"(, \*)?, \.\.\.$", "", written)
    documented = eval(f"(lambda {start}: 0)", {"torch": torch, **vars(hw.optim)})
    shown, real = (
        [(own.name, own.kind, own.default) for own in inspect.signature(function).parameters.values()]
        for function in (documented, find(name))
    )
    assert shown == (real if start == written else real[: len(shown)])
