"""The commands and their options. The work is imported only when one runs, so that `--help` is quick."""

import os
import sys
import warnings
from typing import Annotated, Any

import typer

from jaxshard import __version__
from jaxshard._errors import Error

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Data = Annotated[list[str], typer.Argument(help="Data paths, URLs, globs or brace ranges; or one YAML config.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Fields = Annotated[str | None, typer.Option(help="The fields to read, separated by commas.")]
Split = Annotated[str | None, typer.Option(help="Only the files of this split, such as train; or a TFDS split.")]
IndexDir = Annotated[str | None, typer.Option(help="Where indexes are kept.")]
BatchSize = Annotated[int | None, typer.Option(help="The global batch size, if not the config's.")]
Shuffle = Annotated[str | None, typer.Option(help="true, false or a schedule, such as 'Stratified(64)'.")]
Seed = Annotated[int | None, typer.Option(help="The seed, if not the config's or 0.")]
Memory = Annotated[str | None, typer.Option(help="Each host's memory for blocks, such as 8GiB.")]


def _version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _jaxshard(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """Index, inspect, plan, time and write the data for a JAX training run."""


def _run(command: str, as_json: bool, target: dict[str, Any], *arguments: Any) -> None:
    from jaxshard._cli import commands, output
    from jaxshard._cli.target import Target

    result = getattr(commands, command)(Target(**target), *arguments)
    output.emit(result, as_json)
    if result.failure:
        raise Error(result.failure)


@app.command()
def index(data: Data, split: Split = None, index_dir: IndexDir = None, as_json: Json = False) -> None:
    """Build the indexes ahead of a job, in parallel."""
    _run("index", as_json, {"data": data, "split": split, "index_dir": index_dir})


@app.command()
def inspect(
    data: Data,
    verify: Annotated[bool, typer.Option("--verify", help="Read and decode everything; list bad records.")] = False,
    fields: Fields = None,
    split: Split = None,
    index_dir: IndexDir = None,
    as_json: Json = False,
) -> None:
    """Show records, blocks, fields, sizes and anything odd."""
    target = {"data": data, "fields": fields, "split": split, "index_dir": index_dir, "lenient": True}
    _run("inspect", as_json, target, verify)


@app.command()
def plan(
    data: Data,
    hosts: Annotated[int, typer.Option(help="Hosts, times their worker processes.")] = 1,
    batch_size: BatchSize = None,
    memory: Memory = None,
    label: Annotated[str | None, typer.Option(help="Measure mixing by this field, not by storage position.")] = None,
    plot: Annotated[str | None, typer.Option(help="Draw the schedules into this new image file.")] = None,
    fields: Fields = None,
    split: Split = None,
    index_dir: IndexDir = None,
    as_json: Json = False,
) -> None:
    """Compare the schedules' mixing, cache and reads, and recommend one."""
    target = {"data": data, "fields": fields, "split": split, "index_dir": index_dir}
    _run("plan", as_json, target | {"batch_size": batch_size, "memory": memory}, hosts, label, plot)


@app.command()
def show(
    data: Data,
    step: Annotated[int, typer.Option(help="The step, counted from 0.")],
    state: Annotated[str | None, typer.Option(help="Count from this saved state: a JSON file or a checkpoint.")] = None,
    text: Annotated[bool, typer.Option("--text", help="Print the text of each document in packed rows.")] = False,
    batch_size: BatchSize = None,
    shuffle: Shuffle = None,
    seed: Seed = None,
    split: Split = None,
    index_dir: IndexDir = None,
    as_json: Json = False,
) -> None:
    """List the records, and their files, that made a batch; in packed rows, every document."""
    target = {"data": data, "split": split, "index_dir": index_dir}
    _run("show", as_json, target | {"batch_size": batch_size, "shuffle": shuffle, "seed": seed}, step, state, text)


@app.command()
def bench(
    data: Data,
    seconds: Annotated[float, typer.Option(min=0.01, help="How long to measure.")] = 10,
    batch_size: BatchSize = None,
    shuffle: Shuffle = None,
    threads: Annotated[int | None, typer.Option(help="Threads, if not the config's or the cores.")] = None,
    processes: Annotated[int | None, typer.Option(help="Worker processes.")] = None,
    memory: Memory = None,
    fields: Fields = None,
    split: Split = None,
    index_dir: IndexDir = None,
    as_json: Json = False,
) -> None:
    """Measure the pipeline's throughput on this machine, and name its bottleneck."""
    target = {"data": data, "fields": fields, "split": split, "index_dir": index_dir, "batch_size": batch_size}
    settings = {"shuffle": shuffle, "threads": threads, "processes": processes, "memory": memory}
    _run("bench", as_json, target | settings, seconds)


@app.command()
def write(
    data: Data,
    to: Annotated[str, typer.Option(help="A new or empty folder, or the URL of one.")],
    shuffle: Annotated[bool, typer.Option("--shuffle", help="Write the records in a random order.")] = False,
    seed: Annotated[int, typer.Option(help="The seed of that order.")] = 0,
    memory: Annotated[str | None, typer.Option(help="The memory for records, such as 8GiB.")] = None,
    fields: Fields = None,
    split: Split = None,
    index_dir: IndexDir = None,
    as_json: Json = False,
) -> None:
    """Write the records as Parquet with small row groups. Run it again to carry on."""
    target = {"data": data, "fields": fields, "split": split, "index_dir": index_dir, "memory": memory}
    _run("write", as_json, target, to, shuffle, seed)


def _complain(kind: str, message: object) -> None:
    from jaxshard._text import printable

    print(f"{kind}: {printable(' '.join(str(message).split()))}", file=sys.stderr)


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: _complain("warning", message)
    try:
        status = app(standalone_mode=False)
        sys.stdout.flush()
    except Error as error:
        _complain("error", error)
        status = 1
    except typer.Abort:
        status = 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    except Exception as error:
        if not hasattr(error, "format_message"):  # Typer does not export the class of its usage errors.
            raise
        if len(sys.argv) > 1:
            _complain("error", f"{error.format_message()} Try --help.")
        else:
            print(error.format_message(), file=sys.stderr)
        status = 2
    sys.exit(status)
