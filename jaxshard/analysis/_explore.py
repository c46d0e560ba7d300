"""`js.explore`: one report that answers, in plain words, what users ask about a shuffle."""

import dataclasses
import functools
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxshard._common import arguments
from jaxshard._common.arguments import show_size
from jaxshard._loader.job import Job
from jaxshard.analysis._choice import Trial, Trials
from jaxshard.analysis._distance import Check, shown
from jaxshard.analysis._labels import STRETCHES, Classes, classes_of, seldom_repeat
from jaxshard.analysis._page import Code, Drawn, Element, Elements, Lead, Report, save_page
from jaxshard.analysis._plots import as_image, draw_trials
from jaxshard.analysis._preview import first_batch, headline
from jaxshard.analysis._quality import Judge, checked_cluster
from jaxshard.analysis._stored import StoredOrder, stored_order, with_and
from jaxshard.analysis._study import BlockSizes, job_of
from jaxshard.shuffle import Stratified
from jaxshard.shuffle._schedules import from_repr

_DEVICES_A_HOST = 8
_CLEARLY_MORE_ROWS = 2  # Times the random rows that a batch is worth.
_CLEARLY_FEWER_READS = 1.5
_ASPECTS = "over a batch", "over one device's rows", "between neighbouring rows"
_WHAT_THEY_AFFECT = (
    "uneven batches cost accuracy",
    "a device's rows matter only to statistics or losses that stay on a device, as in some batch norms",
    "neighbours matter only if rows are paired, as in mixup",
)


@dataclasses.dataclass(frozen=True)
class Findings:
    """Holds all that a report says. Its words, its pictures and its JSON are made from these same trials."""

    trials: Trials
    tried: Sequence[Trial]  # By their distance over a batch.
    subject: Trial  # The default, or the schedule that the user gave.
    is_default: bool
    better: Trial | None
    stored: StoredOrder
    label: str | None  # None if stretches of storage stand in.
    memory_given: int | str | None
    notes: Sequence[str]

    @property
    def chosen(self) -> Trial:
        return self.better or self.subject

    @property
    def _who(self) -> str:
        return "the default" if self.is_default else "your schedule"

    @property
    def _is_estimate(self) -> bool:
        return any(trial.mixing.sampled or trial.costs.sampled for trial in self.tried)

    @property
    def _is_worst_case(self) -> bool:
        """Tells whether the figures suppose sorted data, though it looks shuffled."""
        return self.label is None and bool(self.stored.shuffled)

    def page(self) -> Elements:
        job, hosts = self.subject.job, self.trials.judge.hosts
        cluster = f"Batches of {job.batch_size:,} on {hosts:,} host{'s' * (hosts > 1)}."
        verdict = {True: "Yes.", False: "No.", None: "That cannot be told."}[self.stored.shuffled]
        return [
            Lead(f"{headline(job.source)}.", cluster),
            Lead(f"Is the data shuffled as it is stored? {verdict}", self.stored.explanation),
            self._mixing(),
            Lead("What does it cost each host?", self._costs()),
            Lead(f"Would anything else be clearly better? {'Yes' if self.better else 'No'}.", self.advice),
            Code(list(self._lines_to_paste())),
            *self._limits(),
            *self._table(),
            Drawn(lambda: [as_image(self.figure())]),
            *first_batch(self.chosen.job, self.label, f"The first batch under {self.chosen.name}"),
            *self.notes,
        ]

    def figure(self) -> Any:
        return draw_trials(self.tried, list(dict.fromkeys([self.subject, self.chosen])), self._roles())

    def _roles(self) -> dict[Trial, str]:
        return {self.subject: "default" if self.is_default else "yours"} | (
            {self.better: "better"} if self.better else {}
        )

    def _mixing(self) -> Lead:
        trial = self.subject
        mixing, size = trial.mixing, trial.job.batch_size
        sentences = [f"shuffle=True picks {trial.name}" if self.is_default else f"It is {trial.name}"]
        sentences[0] += ", a true shuffle." if trial.is_true_shuffle else "."
        ours, true, limit = shown(mixing.batch.figure, mixing.batch.true_shuffle, mixing.batch.limit)
        beside = "" if trial.is_true_shuffle else f", beside {true} for a true shuffle"
        sentences.append(f"A batch's distance from a perfect mix is {ours}{beside}, and the limit is {limit}.")
        if not mixing.batch.passed:
            sentences.append(f"Its {size:,} rows are only as even as {mixing.worth:,} drawn at random.")
        if affected := [what for what, passed in zip(_WHAT_THEY_AFFECT, trial.passes, strict=True) if not passed]:
            sentences.append(f"{'; '.join(affected).capitalize()}.")
        supposing = ", were the data sorted" * (self._is_worst_case and not all(trial.passes))
        question = f"How does {self._who} mix{supposing}?"
        return Lead(f"{question} {_verdict(trial.passes)}", " ".join([*sentences, self._judged_by()]))

    def _limits(self) -> Iterator[Element]:
        mixing, size, judge = self.subject.mixing, self.subject.job.batch_size, self.trials.judge

        def row(what: str, check: Check) -> list[str]:
            return [what, *shown(check.figure, check.true_shuffle, check.limit), "well" if check.passed else "poorly"]

        yield [
            [
                "estimates; lower is better" if mixing.sampled else "lower is better",
                self._who,
                "true shuffle",
                "limit",
                "mixes",
            ],
            row(f"distance of a batch of {size:,}", mixing.batch),
            row(f"distance of the {size // judge.devices:,} rows on each of {judge.devices:,} devices", mixing.device),
            row("share of neighbours with the same class", mixing.neighbours),
        ]
        yield (
            "A distance is the share of the rows that would have to change class to match the whole data. Its limit is "
            "that of 60% as many random rows. Neighbours must differ 90% as often as random rows do. In a short "
            "epoch, the limits also allow for chance."
        )

    def _judged_by(self) -> str:
        classes = self.trials.judge.classes
        if self.label is None:
            worst = " The data looks shuffled already, so it probably mixes better." * self._is_worst_case
            return (
                f"This is as if the data were sorted into {STRETCHES} classes.{worst} Give a label to measure your own."
            )
        if classes.estimated:
            return f"This is by {self.label!r}, estimated from a sample in which it has {classes.count:,} classes."
        return f"This is by the {classes.count:,} classes of {self.label!r}."

    def _costs(self) -> str:
        costs, hosts, parts = self.subject.costs, self.trials.judge.hosts, self.subject.job.parts
        if not costs.bytes_read or not costs.requests:
            return "Nothing that jaxshard can count: the records are in memory, or your own source reads them."
        if not any(part.footprint.reads_blocks for part in parts):
            memory = "It holds no blocks, since records are read singly."
        elif costs.fits:
            memory = (
                f"It holds up to {show_size(costs.peak_cache_bytes)}, of the {show_size(self.trials.memory)} allowed."
            )
        else:
            outcome = "blocks may be read again" if self.is_default else "the loader would refuse it"
            memory = (
                f"Its open blocks take {show_size(costs.peak_cache_bytes)}, which does not fit in "
                f"{show_size(self.trials.memory)}, so {outcome}."
            )
        is_estimate = costs.sampled or not costs.fits  # How often blocks are read again is only modelled.
        return (
            f"{memory} In an epoch it reads {show_size(costs.bytes_read / hosts)} in "
            f"{math.ceil(costs.requests / hosts):,} requests, so each byte is read "
            f"{costs.read_amplification:,.2f} times in all.{' These are estimates.' * is_estimate}"
        )

    @functools.cached_property
    def advice(self) -> str:
        subject, better = self.subject, self.better
        if better:
            ours, theirs = better.costs, subject.costs
            verdict = _verdict(better.passes).lower()
            though = "" if better.passes[0] else "is the best that fits, though it "
            sentences = [
                f"Use {better.name}: it {though}mixes {verdict}",
                "A batch's distance is {1} instead of {0}.".format(
                    *shown(*(t.mixing.batch.figure for t in (subject, better)))
                ),
                f"A host holds {show_size(min(ours.peak_cache_bytes, self.trials.memory))}, and each byte is read "
                f"{ours.read_amplification:,.2f} times instead of {theirs.read_amplification:,.2f}.",
            ]
        elif all(subject.passes):
            sentences = [f"Keep {self._who}."]
        else:
            sentences = [
                f"Nothing that fits in {show_size(self.trials.memory)} mixes clearly better at about that cost."
            ]
        chosen = self.chosen
        if not chosen.mixing.batch.passed:
            sentences.append(self.trials.what_would_help(chosen))
        elif not chosen.costs.fits:
            sentences.append(f"With memory={show_size(chosen.costs.peak_cache_bytes)} or more, it would read less.")
        if self._is_worst_case and not subject.mixing.batch.passed:
            sentences.insert(0, "The data looks shuffled, so this matters only if it has an order that was not seen.")
        return " ".join(sentences)

    def _lines_to_paste(self) -> Iterator[str]:
        job = self.chosen.job
        is_default = (self.is_default and not self.better) or self.better is self.trials.of(True)
        shuffle = "True" if is_default else _as_code(job.shuffle)
        memory = "" if self.memory_given is None else f", memory={self.memory_given!r}"
        yield f"js.Loader(source, batch_size={job.batch_size}, shuffle={shuffle}{memory})"
        if self.better and is_default:
            yield "# Or in a config, shuffle: true"
        elif self.better and dataclasses.is_dataclass(job.shuffle):
            keys = [f", {name}: {str(value).lower()}" for name, value in vars(job.shuffle).items()]
            yield f"# Or in a config, shuffle: {{type: {type(job.shuffle).__name__}{''.join(keys)}}}"

    def _table(self) -> Iterator[Element]:
        estimates = " The figures are estimates." * self._is_estimate
        yield Lead(
            "The schedules that were tried,",
            f"with the most even batches first. To be more even than a true shuffle is no gain.{estimates}",
        )
        roles = self._roles()
        rows = [["schedule", "", "batch", "device", "neighbours", "host's memory", "reads"]]
        for trial in self.tried:
            checks, costs = (trial.mixing.batch, trial.mixing.device, trial.mixing.neighbours), trial.costs
            figures = (shown(each.figure, each.limit)[0] + (" well" if each.passed else " poor") for each in checks)
            memory = show_size(costs.peak_cache_bytes) + ("" if costs.fits else ", too much")
            rows.append([trial.name, roles.get(trial, ""), *figures, memory, f"{costs.read_amplification:,.2f}x"])
        yield rows


def _verdict(passes: Sequence[bool]) -> str:
    if all(passes) or not any(passes):
        return "Well." if passes[0] else "Poorly."
    first, second = (
        [aspect for aspect, each in zip(_ASPECTS, passes, strict=True) if each is like]
        for like in (passes[0], not passes[0])
    )
    words = ("Well", "poorly") if passes[0] else ("Poorly", "well")
    return f"{words[0]} {with_and(first)}, but {words[1]} {with_and(second)}."


def _as_code(shuffle: Any) -> str:
    if isinstance(shuffle, dict):
        return f"{{{', '.join(f'{name!r}: {_as_code(each)}' for name, each in shuffle.items())}}}"
    return f"js.shuffle.{shuffle!r}" if from_repr(repr(shuffle)) else repr(shuffle)


def _better(trials: Trials, tried: Sequence[Trial], subject: Trial, is_default: bool) -> Trial | None:
    """Returns what to use in place of the subject, if anything. Only the default may run in too little memory."""
    is_refused = not is_default and not subject.costs.fits
    better = [trial for trial in tried if trial is not subject and (is_refused or _is_clearly_better(trial, subject))]
    best, default = trials.best(better), trials.of(True)
    rival = best or (None if is_refused else subject)
    return default if default in better and (rival is None or default.passes[0] > rival.passes[0]) else best


def _is_clearly_better(trial: Trial, subject: Trial) -> bool:
    """Tells whether a schedule meets a limit that the subject misses, or else gains much in mixing or in reading."""
    if trial.passes[0] != subject.passes[0]:
        return trial.passes[0]
    if not trial.passes[0]:
        return trial.mixing.worth >= _CLEARLY_MORE_ROWS * subject.mixing.worth
    reads, their_reads = trial.costs.read_amplification, subject.costs.read_amplification
    reads_less = _CLEARLY_FEWER_READS * reads <= their_reads
    if not subject.costs.fits:
        return reads_less
    if any(theirs > ours for ours, theirs in zip(trial.passes, subject.passes, strict=True)):
        return False
    if trial.passes != subject.passes:
        return trial.trials.is_small or reads <= _CLEARLY_FEWER_READS * their_reads
    return reads_less and not trial.trials.is_small


def _classes(job: Job, label: str | None) -> tuple[Classes, str | None, list[str]]:
    """Returns the classes, the label unless it cannot serve, and a note if it cannot."""
    if label is not None:
        classes = classes_of(job, label, in_ranges=True)
        if classes.count > 1 and not seldom_repeat(classes.count, sum(each.records for each in classes.samples)):
            return classes, label, []
        problem = "is the same in all" if classes.count == 1 else "differs between nearly all"
        return classes_of(job, None), None, [f"{label!r} {problem} the records that were read, so it tells nothing."]
    return classes_of(job, None), None, []


class Exploration(Report):
    """The report of `js.explore`. It draws itself in a notebook, and prints in a terminal."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self.schedule = findings.chosen.job.shuffle
        self.stored_shuffled = findings.stored.shuffled
        self.mixes_well = findings.chosen.mixing.batch.passed

    @functools.cached_property
    def _elements(self) -> Elements:
        return self._findings.page()

    def _page(self) -> Elements:
        return self._elements

    def save(self, path: str | os.PathLike[str]) -> None:
        """Saves the report as one HTML file that needs no network. It replaces no file but an earlier report."""
        save_page(self._page(), path)


def findings_of(report: Exploration) -> Findings:
    return report._findings  # noqa: SLF001


def explore(
    source: Any,
    *,
    batch_size: int,
    hosts: int = 1,
    label: str | None = None,
    memory: int | str | None = None,
    devices: int | None = None,
    shuffle: Any = True,
    seed: int = 0,
    others: bool = False,
) -> Exploration:
    """Reports whether the data is stored shuffled, how the default mixes it, at what cost, and what would be better.

    The report draws itself in a notebook, prints in a terminal, and `save(path)` writes it as one HTML file. It has the
    `schedule` to use, whether that `mixes_well` over a batch, and `stored_shuffled`, which is None if nothing tells.

    It reads about 256 MiB of labels at most, from blocks all over the data, and says where a figure is an estimate.
    With more sorted classes than sampled blocks, it may call a good mix poor.

    Args:
      source: A source or a mixture.
      batch_size, memory, seed: As in `Loader`.
      hosts: Count worker processes as hosts.
      label: The field by which mixing is judged, such as the class. Numbers that seldom repeat count in ten ranges.
        Without one, ten equal stretches of storage stand in, and the stored order is judged by numbers, times, short
        texts and the sizes of other values.
      devices: Over all hosts; by default eight for each, or as many as divide its rows.
      shuffle: A schedule to report on in place of the default.
      others: Whether to try the schedules of other loaders too.

    Example:
      >>> report = js.explore(js.ArraySource({"y": np.arange(1000) // 100}), batch_size=40, label="y")
      >>> report.stored_shuffled, report.schedule, report.mixes_well
      (False, Global(), True)
    """
    job = job_of(source, shuffle, batch_size, seed)
    hosts, _ = checked_cluster(job.batch_size, hosts, devices)
    devices = devices or hosts * math.gcd(job.batch_size // hosts, _DEVICES_A_HOST)
    if memory is not None:
        arguments.size("memory", memory)  # Before anything is read.
    classes, label, notes = _classes(job, label)
    trials = Trials(job, Judge(job, classes, hosts, devices), memory)
    subject = trials.of(shuffle)
    candidates = list(dict.fromkeys([subject, trials.of(True), *trials.candidates()]))
    lanes = subject.job.shuffle.lanes if isinstance(subject.job.shuffle, Stratified) else None
    tried = list(dict.fromkeys([*candidates, *(trials.others(lanes) if others else ())]))
    views = [part.view for part in job.parts if not isinstance(part.view, BlockSizes)]
    is_default = isinstance(shuffle, bool | np.bool_) and bool(shuffle)
    findings = Findings(
        trials=trials,
        tried=sorted(tried, key=lambda trial: trial.mixing.batch.figure),
        subject=subject,
        is_default=is_default,
        better=_better(trials, tried, subject, is_default),
        stored=stored_order(job, label, classes),
        label=label,
        memory_given=memory,
        notes=[*notes, *(note for view in views for note in view.origin.notes)],
    )
    return Exploration(findings)
