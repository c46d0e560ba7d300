"""Pictures of an epoch. Each function draws on `ax`, or on a new figure, and returns the axes."""

from typing import Any

import numpy as np

from jaxshard._errors import require
from jaxshard.analysis._forecast import first_host, stretches, trace
from jaxshard.analysis._quality import Labels, labels_of
from jaxshard.analysis._sampling import job_of, name_of, places_of, rows_of, sampled_steps

_MOST_POINTS = 8000
_MOST_BATCHES = 400
_MOST_BANDS = 20


def _axes(ax: Any, title: str, x: str, y: str) -> Any:
    if ax is None:
        ax = require("matplotlib.pyplot", "plot", "Plotting").subplots(layout="constrained")[1]
    ax.set_title(title, fontsize="medium", parse_math=False)
    ax.set(xlabel=x, ylabel=y)
    return ax


def plot_order(source: Any, shuffle: Any = True, *, seed: int = 0, ax: Any = None) -> Any:
    """Position against record id. A true shuffle is an even grey.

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
    shown = np.random.default_rng(0).permutation(len(ids))[:_MOST_POINTS]
    ax = _axes(ax, name_of(job), "position", "record id")
    ax.locator_params(axis="x", nbins=5)  # Positions are long numbers.
    ax.scatter(positions[shown], ids[shown], s=2, linewidths=0)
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
    """Each label's share of each batch, over an epoch. Level bands are a good mix. Many labels share 20 bands.

    Args:
      source, shuffle, batch_size, field, labels, seed: As in `quality`.
      ax: The Matplotlib axes to draw on and return; by default those of a new figure.

    Example:
      >>> js.analysis.plot_batches([100] * 64, js.shuffle.Stratified(8), batch_size=64).figure.savefig("batches.png")
    """
    job = job_of(source, shuffle, batch_size, seed)
    steps = sampled_steps(job)
    steps = steps[:: -(-len(steps) // _MOST_BATCHES)]
    rows = rows_of(job, steps)
    classes = labels_of(job, places_of(job, rows), field, labels)
    bands = min(classes.max() + 1, _MOST_BANDS)
    classes = (classes * bands // (classes.max() + 1)).reshape(len(steps), -1)
    ax = _axes(ax, name_of(job), "step", "share of the batch, by label")
    ax.stackplot(steps, [(classes == band).mean(1) for band in range(bands)], step="mid", linewidth=0)
    ax.margins(0)
    return ax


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
    """The blocks that the first host holds, step by step; of a huge epoch, in one stretch.

    Args:
      source, shuffle, batch_size, hosts, memory, read_ahead, record_bytes, seed: As in `forecast`.
      ax: The Matplotlib axes to draw on and return, which lines can share; by default those of a new figure.

    Example:
      >>> js.analysis.plot_cache([100] * 64, js.shuffle.Stratified(8), batch_size=64).figure.savefig("cache.png")
    """
    job = job_of(source, shuffle, batch_size, seed, record_bytes)
    plan, ahead = first_host(job, hosts, memory, read_ahead, None)
    run = trace(plan, ahead, *stretches(job, ahead, 1)[0])
    ax = _axes(ax, "Cache on one host", "step", "blocks held")
    ax.plot(run.steps, run.held, label=name_of(job), drawstyle="steps-post")
    ax.set_ylim(0, 1.05 * max(ax.dataLim.ymax, 1))
    for text in ax.legend(fontsize="small").get_texts():
        text.set_parse_math(False)
    return ax
