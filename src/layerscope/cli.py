"""The `layerscope` command: the packaged workflow, run from any folder."""

import argparse
import os
import sys
from itertools import takewhile
from pathlib import Path

from layerscope import __version__
from layerscope.errors import InputError
from layerscope.pipeline.config.loading import load_study, read_yaml
from layerscope.storage.files import atomic, digest, read_text

DEFAULT_NAME = "layerscope.yaml"
QUIET = "all", "progress", "rules", "host", "reason"


def workflow_root() -> Path:
    """The folder with the Snakefile: inside the wheel, or the checkout of an editable install."""
    package = Path(__file__).parent
    return package / "bundled" if (package / "bundled").exists() else package.parents[1]


def init(path: Path) -> None:
    try:
        with path.open("xb") as file:
            file.write((workflow_root() / "config/template.yaml").read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Nothing was written.") from None
    print(f"Wrote {path}. Edit it, then run: layerscope run {path}")


def _checked_copy(path: Path, complete: bool) -> str:
    """Snakemake reads UTF-8 only, and would meet a mistake in the file before we could name it.
    A copy also keeps the jobs of a cluster from seeing later edits."""
    read_yaml(path)
    if complete:
        load_study(workflow_root() / "config/config.yaml", [path], {})
    text = read_text(path)
    copy = Path(".snakemake/configs") / f"{path.stem}-{digest(text)}.yaml"
    with atomic(copy) as scratch:
        scratch.write_bytes(text.encode())
    return str(copy)


def _quiet_option(arguments: list[str]) -> tuple[list[str], list[str]]:
    """`--quiet` with its values, and the other arguments. A target after it is no value of it."""
    for start, argument in enumerate(arguments):
        if argument in ("--quiet", "-q"):
            end = start + 1 + len(list(takewhile(QUIET.__contains__, arguments[start + 1 :])))
            return arguments[start:end], arguments[:start] + arguments[end:]
    return [], arguments


def run(arguments: list[str]) -> None:
    quiet, arguments = _quiet_option(arguments)
    if "--verbose" in arguments:
        arguments.remove("--verbose")
        os.execv(sys.executable, snakemake_command(arguments, quiet))
    from layerscope.terminal.watching import watch  # rich is slow to import

    sys.exit(watch(snakemake_command(arguments, [*quiet, "--logger", "layerscope"]), bool(quiet)))


def snakemake_command(arguments: list[str], options: list[str]) -> list[str]:
    root, configs = workflow_root(), []
    if arguments and arguments[0].lower().endswith((".yaml", ".yml", ".json")):
        configs, arguments = [arguments[0]], arguments[1:]
    elif Path(DEFAULT_NAME).exists() and "--configfile" not in arguments:
        configs = [DEFAULT_NAME]
    configs = [_checked_copy(Path(name), "--config" not in arguments) for name in configs]
    # A profile by bare name, such as `slurm`, is the packaged one.
    for i, argument in enumerate(arguments[:-1]):
        packaged = root / "profiles" / Path(arguments[i + 1]).name
        if argument == "--profile" and not Path(arguments[i + 1]).exists() and packaged.exists():
            arguments[i + 1] = str(packaged)
    command = [sys.executable, "-m", "snakemake", *(["--configfile", *configs] if configs else [])]
    if not any(
        argument.startswith(("--cores", "-c", "--jobs", "-j", "--profile"))
        for argument in arguments
    ):
        command += ["--cores", "all"]
    # An option with one value comes last, so that no list of values swallows the user's targets.
    return [
        *command,
        *options,
        "--workflow-profile",
        str(root / "profiles/default"),
        "--snakefile",
        str(root / "Snakefile"),
        *arguments,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="layerscope",
        description="The geometry of a transformer's representations, across depth and training.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("init", help="write a commented config to edit").add_argument(
        "path", nargs="?", type=Path, default=Path(DEFAULT_NAME)
    )
    commands.add_parser(
        "run",
        help="run a study",
        usage="layerscope run [my.yaml] [--verbose] [snakemake options and targets]",
        description=f"Without a config, runs {DEFAULT_NAME} if it is here, and else the default "
        "study. With --verbose, Snakemake's full log is shown in place of the progress.",
        allow_abbrev=False,
    )
    known, rest = parser.parse_known_args()
    try:
        if known.command == "init":
            init(parser.parse_args().path)
        else:
            run(rest)
    except InputError as error:
        sys.exit(f"Error: {error}")
