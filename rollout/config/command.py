"""The ``rollout`` command: it lists, copies and runs configs, and exports, serves and reports."""

import argparse
import json
import os
import shlex
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from rollout.errors import BadInput, InputError, printable
from rollout.files import RECIPES, bundled_configs

_RUN_USAGE = "rollout run [TORCHRUN OPTIONS] RECIPE --config CONFIG [key=value ...]"


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    sys.path.insert(0, os.getcwd())  # a config may name a module in this folder
    place = next((index for index, word in enumerate(words) if word in RECIPES), None)
    if words[:1] == ["run"] and place is not None:
        _run(words[place], launcher_options=words[1:place], arguments=words[place + 1 :])
        return
    parser = _parser()
    args, others = parser.parse_known_args(words)
    if args.command == "run":
        parser.error(f"name one of the recipes {', '.join(RECIPES)}, as in: {_RUN_USAGE}")
    if args.command == "export" and not any(word.startswith("-") for word in others):
        args.overrides += others  # those after --best
    elif others:
        parser.error(f"unrecognized arguments: {printable(' '.join(others))}")
    try:
        if args.command == "ls":
            _list_configs()
        elif args.command == "cp":
            _copy_config(args.config, args.destination)
        else:  # these are slow to import
            getattr(import_module("rollout.config.saved_runs"), args.command)(args)
    except (BadInput, OSError) as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        sys.exit(1)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rollout", description="Generate, train and evaluate.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("ls", help="list the bundled configs")
    copy = commands.add_parser("cp", help="copy a bundled config, to edit it")
    copy.add_argument("config", help="its name, such as smollm2/grpo")
    copy.add_argument("destination", type=_path, nargs="?", default=Path(), help="a file or folder")
    commands.add_parser(
        "run",
        help="run a recipe",
        usage=_RUN_USAGE,
        description=f"The recipes are {', '.join(RECIPES)}. 'rollout run RECIPE --help' lists a "
        "recipe's keys. An option before the recipe, such as --nproc_per_node 2, goes to torchrun.",
    )
    export = commands.add_parser("export", help="save a checkpoint's policy for from_pretrained")
    export.add_argument("checkpoint", type=_path, help="or a run's folder, for its newest one")
    export.add_argument("output", type=_path, help="a new folder")
    export.add_argument("overrides", nargs="*", metavar="key=value", help="of the run's config")
    export.add_argument("--best", action="store_true", help="the checkpoint that keep_best kept")
    report = commands.add_parser("report", help="show a run's curves and samples in one HTML file")
    report.add_argument("run", type=_path, help="its output_dir")
    report.add_argument("output", type=_path, nargs="?", help="by default, RUN/report.html")
    serve = commands.add_parser(
        "serve",
        help="serve a policy through OpenAI's and Anthropic's chat APIs",
        description="Its key is random, unless you set the variable ROLLOUT_API_KEY.",
    )
    serve.add_argument("model", help="a folder such as RUN/policy, or a name on the hub")
    serve.add_argument("--host", default="127.0.0.1")
    serve.add_argument("--port", type=int, default=8000, help="0 takes a free one")
    serve.add_argument("--max-new-tokens", type=int, default=4096, help="of one call")
    serve.add_argument("--device", default="auto")
    serve.add_argument("--dtype", choices=("fp32", "bf16", "fp16"), default="fp32")
    serve.add_argument("--chat-template", help="a Jinja file, in place of the tokenizer's")
    serve.add_argument(
        "--chat-template-kwargs",
        type=json.loads,
        metavar="JSON",
        help="by default, for RUN/policy, those of the run",
    )
    return parser


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _run(recipe: str, launcher_options: list[str], arguments: list[str]) -> None:
    module_name = f"rollout.recipes.{recipe}"
    if launcher_options in (["-h"], ["--help"]):
        launcher_options, arguments = [], ["--help"]
    if launcher_options:
        # On one machine, --standalone finds a free port.
        options = ("--nnodes", "--rdzv", "--master", "--standalone")
        has_address = any(word.startswith(options) for word in launcher_options)
        launcher = [sys.executable, "-m", "torch.distributed.run", *launcher_options]
        command = [*launcher, *([] if has_address else ["--standalone"]), "-m", module_name]
        os.execv(sys.executable, [*command, *arguments])
    module = import_module(module_name)
    import_module("rollout.config.cli").run(getattr(module, recipe), module.Config, arguments)


def _list_configs() -> None:
    print(f"{'recipe':15}{'config':24}what it does")
    for recipe in RECIPES:
        for name, path in bundled_configs(recipe).items():
            first_line = path.read_text(encoding="utf-8").partition("\n")[0]
            summary = first_line.removeprefix("# ").partition(". ")[0].rstrip(".")
            print(f"{recipe:15}{name:24}{summary}")


def _copy_config(name: str, destination: Path) -> None:
    name = name.removesuffix(".yaml")
    recipes = {each: recipe for recipe in RECIPES for each in bundled_configs(recipe)}
    if name not in recipes:
        raise InputError(f"{name} is not a bundled config. Those are {', '.join(recipes)}.")
    source = bundled_configs(recipes[name])[name]
    if destination.is_dir():
        destination /= source.name
    if destination.exists():
        raise InputError(f"{destination} exists already. Give another name for the copy.")
    text = source.read_text(encoding="utf-8")
    destination.parent.mkdir(parents=True, exist_ok=True)
    option = f"--config {shlex.quote(str(destination))}"
    destination.write_text(text.replace(f"--config {name}", option), encoding="utf-8")
    print(printable(f"Wrote {destination}. To run it: rollout run {recipes[name]} {option}"))
