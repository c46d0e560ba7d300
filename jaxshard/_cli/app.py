"""Declares the commands and their options. A command's code is imported when it is called, so `--help` is quick."""

import os
import sys
import warnings
from collections.abc import Callable, Sequence
from inspect import Signature, signature
from typing import Annotated, Any

import typer

from jaxshard import __version__
from jaxshard._common.errors import Error

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Invoke = Callable[..., None]  # Takes a command's own arguments, and by name those for its `Target`.
BatchSize = Annotated[int | None, typer.Option(help="The global batch size, if not the config's.")]
Shuffle = Annotated[str | None, typer.Option(help="true, false or a schedule, such as 'Stratified(64)'.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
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


def _invoke(
    command: str,
    arguments: Sequence[Any],
    settings: dict[str, Any],
    *,
    data: Annotated[list[str], typer.Argument(help="Data paths, URLs, globs or brace ranges; or one YAML config.")],
    format: Annotated[str | None, typer.Option(help="The format, where the suffix does not tell.")] = None,
    fields: Annotated[str | None, typer.Option(help="The fields to read, separated by commas.")] = None,
    split: Annotated[str | None, typer.Option(help="Only this split's files, such as train; or a TFDS split.")] = None,
    index_dir: Annotated[str | None, typer.Option(help="Where indexes are cached.")] = None,
    options: Annotated[
        list[str] | None, typer.Option("--set", help="Another option of the source, such as length=1024. Repeatable.")
    ] = None,
    scheduler: Annotated[str | None, typer.Option(help="The address of a Dask scheduler to do the work.")] = None,
    as_json: Json = False,
) -> None:
    """Opens the data, calls a command and prints its result. The keyword arguments are every command's options."""
    from jaxshard._cli import commands, output, target

    named = {"format": format, "fields": fields, "split": split, "index_dir": index_dir}
    with target.cluster(scheduler) as executor:
        opened = target.Target(data, target.source_options(named, options or []), executor, **settings)
        result = getattr(commands, command)(opened, *arguments)
    output.emit(result, as_json)
    if result.failure:
        raise Error(result.failure)


def _command(function: Callable[..., None]) -> None:
    """Adds a command with the function's options and those of `_invoke`. The function gets an `Invoke` first."""
    own = list(signature(function).parameters.values())[1:]
    shared = [each for each in signature(_invoke).parameters.values() if each.kind is each.KEYWORD_ONLY]

    def command(**typed: Any) -> None:
        common = {each.name: typed.pop(each.name) for each in shared}
        function(lambda *arguments, **settings: _invoke(function.__name__, arguments, settings, **common), **typed)

    command.__signature__ = Signature([*own, *shared])  # type: ignore[attr-defined]
    app.command(function.__name__, help=function.__doc__)(command)


@_command
def index(
    invoke: Invoke,
    manifest: Annotated[str | None, typer.Option(help="Also write this new manifest, which opens at once.")] = None,
) -> None:
    """Build the indexes ahead of a job, in parallel.

    With a config, it also builds those of where, join, windows, pack and buckets. Without --manifest or --split it
    takes all splits, unless they are TFDS or a folder of images or sounds.
    """
    invoke(manifest, manifest=manifest)


@_command
def inspect(
    invoke: Invoke,
    verify: Annotated[bool, typer.Option("--verify", help="Read and decode everything; list bad records.")] = False,
) -> None:
    """Show records, blocks, fields, sizes and anything odd.

    It takes all splits, unless they are TFDS or a folder of images or sounds. Counts of nulls and lengths of lists are
    exact unless they are marked "sampled". A value that fill_null replaces is no null.

    --verify fails if there are bad records. It decodes a tar's fields by their extensions. In other formats it decodes
    bytes in a field whose name ends in image, images, img or an image's extension, Hugging Face's image structs, and
    sounds. With a config, it runs the transforms, and then decodes what they leave encoded.
    """
    invoke(verify, lenient=True)


@_command
def plan(
    invoke: Invoke,
    hosts: Annotated[int, typer.Option(help="Hosts, times their worker processes.")] = 1,
    batch_size: BatchSize = None,
    memory: Memory = None,
    label: Annotated[str | None, typer.Option(help="Measure mixing by this field, not by storage position.")] = None,
    devices: Annotated[int | None, typer.Option(help="Devices over all hosts, if not eight for each.")] = None,
    shuffle: Shuffle = None,
    others: Annotated[bool, typer.Option("--others", help="Try the schedules of other loaders too.")] = False,
    html: Annotated[str | None, typer.Option(help="Save the report, with its pictures, as this HTML file.")] = None,
    plot: Annotated[str | None, typer.Option(help="Draw the report's plots into this new image file.")] = None,
) -> None:
    """Tell whether the data is shuffled, how the default mixes it, at what cost, and what would be better."""
    options = {"hosts": hosts, "label": label, "devices": devices, "others": others}
    invoke(options, plot, html, batch_size=batch_size, memory=memory, shuffle=shuffle)


@_command
def show(
    invoke: Invoke,
    step: Annotated[int, typer.Option(help="The step, counted from 0.")],
    state: Annotated[str | None, typer.Option(help="Count from this saved state: a JSON file or a checkpoint.")] = None,
    text: Annotated[bool, typer.Option("--text", help="Print the text of each document in packed rows.")] = False,
    plot: Annotated[str | None, typer.Option(help="Draw the batch's images into this new image file.")] = None,
    batch_size: BatchSize = None,
    shuffle: Shuffle = None,
    seed: Seed = None,
) -> None:
    """List the records, and their files, that made a batch; in packed rows, every document.

    --plot needs the extra "plot". It draws each row's images, label maps and frames as the model gets them, over its
    label. Padding and rows that are masked out are faint. Of a large batch it draws 2,048 images, from evenly spaced
    rows.
    """
    invoke(step, state, text, plot, batch_size=batch_size, shuffle=shuffle, seed=seed)


@_command
def bench(
    invoke: Invoke,
    seconds: Annotated[float, typer.Option(min=0.01, help="How long to measure.")] = 10,
    batch_size: BatchSize = None,
    shuffle: Shuffle = None,
    threads: Annotated[int | None, typer.Option(help="Threads, if not the config's or the cores.")] = None,
    processes: Annotated[int | None, typer.Option(help="Worker processes.")] = None,
    memory: Memory = None,
) -> None:
    """Measure the pipeline's throughput on this machine, and name its bottleneck and its JPEG decoder."""
    invoke(seconds, batch_size=batch_size, shuffle=shuffle, threads=threads, processes=processes, memory=memory)


@_command
def write(
    invoke: Invoke,
    to: Annotated[str, typer.Option(help="A new or empty folder, or the URL of one.")],
    shuffle: Annotated[bool, typer.Option("--shuffle", help="Write the records in a random order.")] = False,
    seed: Annotated[int, typer.Option(help="The seed of that order.")] = 0,
    memory: Annotated[str | None, typer.Option(help="The memory for records, such as 8GiB.")] = None,
) -> None:
    """Write the records as Parquet with small row groups. Run it again to carry on."""
    invoke(to, shuffle, seed, memory=memory)


@app.command()
def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove all that no running program uses.")] = False,
    as_json: Json = False,
) -> None:
    """Show what the cache folder holds, or clear it.

    It counts and removes only files that jaxshard has noted as its own, so not the indexes that only older releases
    have used. Copies of remote files have their own bound, cache_bytes, and are cleared even if they are in use.
    """
    from jaxshard._cli import commands, output

    output.emit(commands.cache(clear), as_json)


def _complain(kind: str, message: object) -> None:
    from jaxshard._common.text import printable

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
