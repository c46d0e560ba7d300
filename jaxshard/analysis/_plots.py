"""Draws pictures of an epoch. Each plot goes on `ax`, or on a new figure, and its axes are returned."""

import colorsys
import io
import itertools
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxshard._common.errors import require
from jaxshard._common.text import printable
from jaxshard.analysis._choice import Trial
from jaxshard.analysis._distance import shown
from jaxshard.analysis._forecast import first_host, stretches, trace
from jaxshard.analysis._labels import Classes, Labels, classes_of
from jaxshard.analysis._page import Image
from jaxshard.analysis._quality import Judge
from jaxshard.analysis._sample import evenly
from jaxshard.analysis._study import job_of, name_of, places_of, rows_of, sampled_steps

MOST_ENTRIES = 20  # More colours than this cannot be told apart.
PLAIN = {"parse_math": False, "usetex": False}  # Names from users' data stay text: "$" is no formula.
_ENTRIES_A_COLUMN = 10
_GOLDEN = (5**0.5 - 1) / 2  # Steps of this part of a circle never meet.
_MOST_POINTS = 8000
_MOST_BATCHES = 400
_MOST_LINES = 100  # Of a picture that has a line for each label.
_MOST_MEANS = 200  # Along an epoch.
_MARKERS = "osD^vP<>X"
_GREY = 0.35, 0.35, 0.35
_DPI = 120
_SCREEN_DPI = 88
_TITLE_WIDTH = 40
_SINGLY = "These records are read singly,\nso no block is held."


def _axes(ax: Any, title: str, x: str, y: str, figures: str = "") -> Any:
    if ax is None:
        ax = require("matplotlib.pyplot", "plot", "Plotting").subplots(layout="constrained")[1]
    lines = [*textwrap.wrap(title, _TITLE_WIDTH, max_lines=3), *figures.splitlines()]
    ax.set_title("\n".join(lines), fontsize="medium", **PLAIN)
    ax.set(xlabel=x, ylabel=y)
    ax.locator_params(axis="x", nbins=5, integer=True)  # Positions and steps are long numbers.
    return ax


def plot_order(source: Any, shuffle: Any = True, *, seed: int = 0, ax: Any = None) -> Any:
    """Plots position against record id. A true shuffle is an even grey.

    Args:
      source, shuffle, seed: As in `quality`.
      ax: The Matplotlib axes to draw on and return; by default those of a new figure.

    Example:
      >>> js.analysis.plot_order([100] * 64, js.shuffle.Stratified(8)).figure.savefig("order.png")
    """
    job = job_of(source, shuffle, 1, seed)
    if len(steps := sampled_steps(job)) == job.epoch_length:
        positions = steps
        ids = places_of(job, rows_of(job, steps))
    else:
        width = max(_MOST_POINTS // len(steps), 1)
        steps = np.minimum(steps, job.epoch_length - width)
        positions = (steps[:, None] + np.arange(width)).ravel()
        ids = np.concatenate([places_of(job, job.stream.rows(step, width, np.arange(1))) for step in steps.tolist()])
    drawn = np.random.default_rng(0).permutation(len(ids))[:_MOST_POINTS]
    ax = _axes(ax, name_of(job), "position", "record id")
    dot_area = np.clip(2000 / len(drawn), 2, 20)
    ax.scatter(positions[drawn], ids[drawn], s=dot_area, linewidths=0)
    return ax


def plot_batches(
    source: Any,
    shuffle: Any = True,
    *,
    batch_size: int,
    field: str | None = None,
    labels: Labels = 10,
    seed: int = 0,
    ax: Any = None,
) -> Any:
    """Plots each label's share of each batch, over an epoch, under its distance and a true shuffle's.

    Up to 20 labels each have a band, which in a good mix keeps to the dotted lines. A figure's plots share one key.
    More labels each have a line, which is darker where a batch has more of it, so an even grain is a good mix. Of over
    100, every so many are drawn. Labels are never pooled, since that would hide how uneven each is.

    Args:
      source, shuffle, batch_size, field, labels, seed: As in `quality`.
      ax: The Matplotlib axes to draw on and return; by default those of a new figure.

    Example:
      >>> js.analysis.plot_batches([100] * 64, js.shuffle.Stratified(8), batch_size=64).figure.savefig("batches.png")
    """
    job = job_of(source, shuffle, batch_size, seed)
    classes = classes_of(job, field, labels)
    mixing = Judge(job, classes).measure(job)
    ours, true, _ = shown(mixing.batch.figure, mixing.batch.true_shuffle, mixing.batch.limit)
    verdict = f"mixes {'well' if mixing.batch.passed else 'poorly'}{', by a sample' * mixing.sampled}"
    ax = _axes(ax, name_of(job), "step", "share of the batch", f"{verdict}\ndistance {ours}; true shuffle {true}")
    drawn = evenly(len(mixing.ours.steps), _MOST_BATCHES)
    batches = mixing.ours.classes.reshape(-1, job.batch_size)[drawn]
    edges = np.append(mixing.ours.steps[drawn], mixing.ours.steps[-1] + 1)
    title = field or ("label" if classes.labels else "place in storage")
    (_draw_bands if classes.count <= MOST_ENTRIES else _draw_lines)(ax, edges, batches, classes, title)
    return ax


def _draw_bands(ax: Any, edges: np.ndarray, batches: np.ndarray, classes: Classes, title: str) -> None:
    batches = np.vstack([batches, batches[-1]])  # Once more for the end of the last step.
    shares = [(batches == number).mean(1) for number in range(classes.count)]
    areas = ax.stackplot(edges, shares, colors=colours(classes.count), step="post", linewidth=0)
    for edge in np.cumsum(classes.shares)[:-1]:
        ax.axhline(edge, color="black", linestyle=":", linewidth=0.7)
    ax.margins(0)
    _add_key(ax, title, areas[::-1], [_class_name(classes, number) for number in range(classes.count)][::-1])


def _draw_lines(ax: Any, edges: np.ndarray, batches: np.ndarray, classes: Classes, title: str) -> None:
    """Draws a line for each label, which is darker where a batch has more of it.

    Black is a count that a true shuffle hardly reaches. It depends on the data alone, so plots can be compared.
    """
    present = np.flatnonzero(classes.shares)
    numbers = present[evenly(len(present), _MOST_LINES)]
    counts = np.array([(batches == number).sum(1) for number in numbers])
    expected = classes.shares[numbers, None] * batches.shape[1]
    darkness = counts / (expected + 5 * np.sqrt(expected) + 2)
    ax.pcolormesh(edges, np.arange(len(numbers) + 1), darkness, cmap="Greys", vmin=0, vmax=1, rasterized=True)
    ticks = evenly(len(numbers), 5)
    ax.set_yticks(np.add(ticks, 0.5), [_class_name(classes, numbers[tick]) for tick in ticks], **PLAIN)
    some = f", {len(numbers)} of {len(present):,}" if len(numbers) < len(present) else ""
    ax.set_ylabel(f"{shortened(title, 24)}{some}", **PLAIN)


def _class_name(classes: Classes, number: int) -> str:
    if classes.labels is None:
        return f"{100 * number / classes.count:.3g}% to {100 * (number + 1) / classes.count:.3g}%"
    return shortened(classes.labels[number], 20)


def draw_trials(trials: Sequence[Trial], followed: Sequence[Trial], roles: Mapping[Trial, str]) -> Any:
    """Returns a figure of each schedule's mixing against its reads, and of some beside a true shuffle over an epoch."""
    figure = require("matplotlib.figure", "plot", "Plotting").Figure((10.5, 4 + len(trials) / 10), layout="constrained")
    against_reads, over_time = figure.subplots(1, 2, sharey=True)
    _axes(
        against_reads, "Mixing against reads", "times that each byte is read", "distance of a batch (lower is better)"
    )
    _axes(over_time, "Mixing over an epoch", "step", "")
    entries = []
    for trial, colour, marker in zip(trials, colours(len(trials)), itertools.cycle(_MARKERS), strict=False):
        costs, mixing = trial.costs, trial.mixing
        colour = _GREY if trial.is_true_shuffle else colour
        style = {"color": colour, "marker": marker, "markersize": 9, "fillstyle": "full" if costs.fits else "none"}
        [point] = against_reads.plot(costs.read_amplification, mixing.batch.figure, linestyle="", alpha=0.85, **style)
        remarks = [roles.get(trial), trial.is_true_shuffle and "true shuffle", not costs.fits and "does not fit"]
        entries.append((point, ", ".join(filter(None, [shortened(trial.name, 60), *remarks]))))  # type: ignore[list-item]
        if trial in followed or trial.is_true_shuffle:
            pieces = np.array_split(np.arange(len(mixing.ours.steps)), min(len(mixing.ours.steps), _MOST_MEANS))
            by_batch = mixing.ours.distances(trial.job.batch_size)
            steps, means = ([values[piece].mean() for piece in pieces] for values in (mixing.ours.steps, by_batch))
            over_time.plot(steps, means, color=colour, marker=marker, markevery=-(-len(means) // 8), linewidth=1.2)
    limit = followed[0].mixing.batch.limit
    lines = [ax.axhline(limit, color="firebrick", linestyle="--", linewidth=1) for ax in (against_reads, over_time)]
    entries.append((lines[0], "limit: a mean below it mixes well"))

    most = max(trial.costs.read_amplification for trial in trials)
    against_reads.set_xscale("log", base=2)
    against_reads.set_xlim(min(0.9, *(0.9 * trial.costs.read_amplification for trial in trials)), max(most, 2) * 1.15)
    against_reads.xaxis.set_major_formatter("{x:,g}")
    if limit < 0.8:  # With far more classes than rows, all distances lie just under 1.
        against_reads.set_ylim(0, 1.08 * max(limit, *(ax.dataLim.ymax for ax in figure.axes)))
    against_reads.ticklabel_format(axis="y", useOffset=False)
    key = figure.legend(*zip(*entries, strict=True), loc="outside lower center", ncols=2, frameon=False)
    for text in key.get_texts():
        text.set(**PLAIN)
    return figure


def as_image(figure: Any) -> Image:
    """Returns a figure for HTML. It keeps its own background, so it reads in any theme."""
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=_DPI, transparent=False, facecolor=figure.get_facecolor()[:3])
    return Image(file.getvalue(), "png", round(figure.get_figwidth() * _SCREEN_DPI))


def plot_cache(
    source: Any,
    shuffle: Any = True,
    *,
    batch_size: int,
    hosts: int = 1,
    memory: int | str | None = None,
    read_ahead: int | None = None,
    record_bytes: int = 1024,
    seed: int = 0,
    ax: Any = None,
) -> Any:
    """Plots the blocks that the first host holds, step by step. A huge epoch is shown by one stretch.

    Where records are read singly, as from local tars, none is held, and the picture says so.

    Args:
      source, shuffle, batch_size, hosts, memory, read_ahead, record_bytes, seed: As in `forecast`.
      ax: The Matplotlib axes to draw on and return, which lines can share; by default those of a new figure.

    Example:
      >>> js.analysis.plot_cache([100] * 64, js.shuffle.Stratified(8), batch_size=64).figure.savefig("cache.png")
    """
    job = job_of(source, shuffle, batch_size, seed, record_bytes)
    plan, ahead = first_host(job, hosts, memory, read_ahead, None)
    first, length = stretches(job, ahead, 1)[0]
    host = trace(plan, ahead, first, length)
    ax = _axes(ax, "Cache on one host", "step", "blocks held")
    ax.plot([*host.steps, first + length], [*host.held, host.held[-1]], label=name_of(job), drawstyle="steps-post")
    ax.set_ylim(0, 1.05 * max(ax.dataLim.ymax, 1))
    ax.locator_params(axis="y", integer=True)
    if not any(part.footprint.reads_blocks for part in job.parts) and not ax.texts:
        ax.text(0.5, 0.3, _SINGLY, ha="center", transform=ax.transAxes)
    for text in ax.legend(fontsize="small").get_texts():
        text.set(**PLAIN)
    return ax


def colours(count: int) -> list[tuple[float, float, float]]:
    """Returns distinct colours: ten strong ones, ten pale ones, and then hues that lie far from their neighbours."""
    pairs = require("matplotlib", "plot", "Plotting").colormaps["tab20"].colors
    hues = [colorsys.hsv_to_rgb(n * _GOLDEN % 1, 0.7, 0.6 + n % 3 / 5) for n in range(count - len(pairs))]
    return [*pairs[::2], *pairs[1::2], *hues][:count]


def shortened(value: object, width: int = 16) -> str:
    """Returns one line of at most `width` characters. The middle goes, since names often differ only at their ends."""
    text = printable(value)
    tail = (width - 1) // 3
    return text if len(text) <= width else f"{text[: width - 1 - tail]}…{text[len(text) - tail :]}"


def _add_key(ax: Any, title: str, handles: Sequence[Any], names: Sequence[str]) -> None:
    """Puts a key to the right of the axes, and takes the same key away from the figure's others."""
    columns = -(-len(names) // _ENTRIES_A_COLUMN)
    placing = {"loc": "center left", "bbox_to_anchor": (1, 0.5), "ncols": columns, "labelspacing": 0.3}
    # Matplotlib would leave out a name that starts with "_".
    key = ax.legend(handles, ["-"] * len(names), fontsize="small", frameon=False, handlelength=1, **placing)
    for text, name in zip(key.get_texts(), names, strict=True):
        text.set(text=name, **PLAIN)
    key.set_title(shortened(title, 24), prop={"size": "small"})
    key.get_title().set(**PLAIN)
    for other in ax.figure.axes:
        if other is not ax and other.get_legend() and _words(other.get_legend()) == _words(key):
            other.get_legend().remove()


def _words(key: Any) -> list[str]:
    return [text.get_text() for text in (key.get_title(), *key.get_texts())]
