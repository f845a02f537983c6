"""Records for the helpers that look at folders."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any

from assay_catalog.context import Context
from assay_catalog.record import Call, Case, Divergence, Function, returns

from .cases import SEEDS, draws, record

# For each name: None for a folder, the text of a file, or the target of a symbolic link.
Tree = Mapping[str, str | Path | None]


@contextmanager
def _inside(scratch: Path, tree: Tree) -> Iterator[str]:
    """Makes a new copy of the tree the working directory, so that cases can name relative paths."""
    with tempfile.TemporaryDirectory(dir=scratch) as root, chdir(root):
        for name, content in tree.items():
            path = Path(name)
            path.parent.mkdir(parents=True, exist_ok=True)
            if content is None:
                path.mkdir(exist_ok=True)
            elif isinstance(content, Path):
                path.symlink_to(content)
            else:
                path.write_text(content)
        yield os.getcwd()


def _in_tree(tree: Tree, *args: Any, **kwargs: Any) -> Callable[[Context], Call]:
    return lambda context: Call(context.folder("trees"), tree, *args, **kwargs)


def _look(utility: Function, scratch: Path, tree: Tree, *args: Any, **kwargs: Any) -> object:
    with _inside(scratch, tree):
        return utility(*args, **kwargs)


def _search(utility: Function, scratch: Path, tree: Tree, *args: Any, **kwargs: Any) -> object:
    """The result, with the tree's root written as `~`."""
    with _inside(scratch, tree) as root:
        found = utility(*args, **kwargs)
        return type(found)(x.replace(root, "~") if type(x) is str else x for x in found)


def _is_local_cases() -> Iterator[Case]:
    tree: Tree = {
        "model": None,
        "\udcff": None,
        "file": "",
        "link": Path("model"),
        "dead": Path("x"),
    }
    for name, path, right in (
        ("a folder", "model", True),
        ("a Path", Path("model"), True),
        ("a link to a folder", "link", True),
        ("not UTF-8", "\udcff", True),
        ("bytes", b"\xff", True),
        ("a file", "file", False),
        ("a dead link", "dead", False),
        ("a model on a hub", "org/model", False),
        ("empty", "", False),
        ("a NUL", "model\0", False),
    ):
        yield Case(name, _in_tree(tree, model_name_or_path=path), drive=_look, exact=returns(right))
    yield Case("None", _in_tree(tree, None), drive=_look, raises=TypeError)

    def random_paths(context: Context) -> Call:
        parts = ("model", "link", "file", "dead", ".", "")
        paths = [f"./{parts[a]}/{parts[b]}" for a, b in draws(context, 32, 6, 6)]
        return _in_tree(tree, paths)(context)

    yield Case(
        "random",
        random_paths,
        drive=lambda is_local, *rest: _look(lambda paths: list(map(is_local, paths)), *rest),
    )


def _folders(*names: str) -> Tree:
    return dict.fromkeys(f"run/{name}" for name in names)


def _finds(
    name: str,
    tree: Tree,
    right: str | None,
    arguments: Sequence[object] = ("run",),
    *,
    fault: str | None = None,
    **additions: Any,
) -> Case:
    return Case(
        name,
        _in_tree(tree, *arguments, **additions),
        drive=_search,
        exact=returns((right and f"~/{right}", True)),
        divergence=Divergence(fault) if fault else None,
        additions=tuple(additions),
    )


def _random_run(context: Context) -> Call:
    prefixes = ("checkpoint", "checkpoint", "step", "old_checkpoint")
    tree = {
        f"run/{prefixes[prefix]}-{step:0{width}}": None if kind else ""
        for prefix, step, width, kind in draws(context, 12, 4, 1200, 6, 4)
    }
    return _in_tree(tree, "run")(context)


def _search_cases() -> Iterator[Case]:
    steps = _folders("checkpoint-9", "checkpoint-100", "checkpoint-20", "step-500", "checkpoint-")
    latest = "run/checkpoint-100"
    yield _finds("the largest step", steps, latest)
    yield _finds("a Path", steps, latest, [Path("x/../run/")])
    yield _finds("another prefix", steps, "run/step-500", ["run", "step"])
    yield _finds("a prefix with a folder", steps, "run/step-500", [".", "run/step"])
    yield _finds("a file", {**steps, "run/checkpoint-200": ""}, latest)
    links = {**steps, "run/checkpoint-200": Path("step-500"), "run/checkpoint-300": Path("x")}
    yield _finds("links", links, "run/checkpoint-200")
    zeros = _folders("checkpoint-0", "checkpoint-007", "checkpoint-7", "checkpoint-0006")
    yield _finds("leading zeros", zeros, "run/checkpoint-7")
    huge = f"checkpoint-{10**30}"
    yield _finds("beyond 64 bits", {**steps, **_folders(huge)}, f"run/{huge}")
    yield _finds("not UTF-8", {"\udcff/\udcfe-1": None}, "\udcff/\udcfe-1", ["\udcff", "\udcfe"])
    yield _finds("an empty folder", {"run": None}, None)
    yield _finds("no folder", {}, None)
    yield _finds("a file for a folder", {"run": ""}, None)
    yield _finds("a NUL", steps, None, ["run\0"])
    yield Case(
        "a finished run",
        _in_tree({**steps, "run/config.json": "{}"}, output_dir="run", checkpoint_prefix="step"),
        drive=_search,
        exact=returns(("~/run", False)),
    )
    yield Case("None", _in_tree({}, None), drive=_search, raises=TypeError)
    yield Case("bytes", _in_tree(steps, b"run"), drive=_search, raises=TypeError)
    for seed in SEEDS:
        yield Case(f"random {seed}", _random_run, drive=_search)


def _fault_cases() -> Iterator[Case]:
    yield _finds(
        "a suffix",
        _folders("checkpoint-100", "checkpoint-200-tmp"),
        "run/checkpoint-100",
        fault="the original ignores what follows the step",
    )
    yield _finds(
        "a step in the parent's name",
        {"checkpoint-500/checkpoint-best": None, "checkpoint-500/checkpoint-1": None},
        "checkpoint-500/checkpoint-1",
        ["checkpoint-500"],
        fault="the original takes a step from anywhere in the path",
    )
    yield _finds(
        "a newline in the parent's name",
        {"a\nb/checkpoint-1": None},
        "a\nb/checkpoint-1",
        ["a\nb"],
        fault="the original's pattern stops at a newline",
    )
    for prefix in ("a+b", "a(b", "[ab]", "a*"):
        yield _finds(
            f"the prefix {prefix}",
            _folders(f"{prefix}-1", "a-2"),
            f"run/{prefix}-1",
            ["run", prefix],
            fault="the original reads the prefix as a pattern",
        )


def _complete_cases() -> Iterator[Case]:
    def states(newest: str | None) -> Tree:
        return {
            "run/checkpoint-1/trainer_state.json": "{}",
            "run/checkpoint-2/model.safetensors": "",
            **({} if newest is None else {"run/checkpoint-2/trainer_state.json": newest}),
        }

    fault = "the original picks a half-written checkpoint"
    yield _finds("half written", states(None), "run/checkpoint-1", fault=fault)
    yield _finds("a state cut short", states('{"epoch": 1'), "run/checkpoint-1", fault=fault)
    saved = {"run/checkpoint-1/training_args.bin": ""}
    yield _finds("only a saved model", saved, "run/checkpoint-1")
    first = saved | {"run/checkpoint-1/optimizer.pt": ""}
    yield _finds("the only one is half written", first, None, fault=fault)
    for name, newest, step in (
        ("no state", None, 1),
        ("an empty state", "", 1),
        ("a state cut after an inner object", '{"log_history": [{"loss": 1}', 1),
        ("a state cut inside a string", '{"name": "a\\"}', 1),
        ("a state with NaN", '{"log_history": [{"loss": NaN}], "name": "{\\\\"}\n', 2),
    ):
        yield _finds(f"complete, {name}", states(newest), f"run/checkpoint-{step}", complete=True)
    yield _finds("complete, none is", _folders("checkpoint-1"), None, complete=True)


def _ending_cases() -> Iterator[Case]:
    def run(step: int, weights: str | None) -> Tree:
        return {
            "run/checkpoint-2/model.safetensors": "weights",
            "run/checkpoint-2/trainer_state.json": f'{{"global_step": {step}, "max_steps": 10}}',
            "run/config.json": "{}",
            **({} if weights is None else {"run/model.safetensors": weights}),
        }

    for name, tree in (("at its last step", run(10, "weights")), ("early", run(2, "later"))):
        finished = returns(("~/run", False))
        yield Case(
            f"a Trainer that ended {name}", _in_tree(tree, "run"), drive=_search, exact=finished
        )
    fault = "the original takes any config.json for the end of the run"
    for name, tree in (
        ("a checkpoint copied for the hub", run(2, "weights")),
        ("a final model with no weights", run(10, None)),
        ("a final model cut short", run(10, "wei")),
    ):
        yield _finds(name, tree, "run/checkpoint-2", fault=fault)


RECORDS = [
    record("is_local", "Whether a model's name is a folder", *_is_local_cases()),
    record(
        "get_checkpoint_path",
        "The checkpoint to resume from",
        *_search_cases(),
        *_fault_cases(),
        *_complete_cases(),
        *_ending_cases(),
    ),
]
