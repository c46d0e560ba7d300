"""Carries a state over to a mixture whose sources, names, weights or layout have changed. See docs/steering.md."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from jaxshard._common import migrations
from jaxshard._common.errors import Error, log, unknown
from jaxshard._loader.job import Job
from jaxshard._loader.pinning import with_data_of
from jaxshard._loader.saved import Reweight, SavedMixture, SavedSource, show_counts
from jaxshard._plan.mixture import Blend, EpochEnd, Shares, from_sizes, settle
from jaxshard._plan.stream import Stream
from jaxshard._views.mixture import Mixture, MixtureSpec, mixture_of, sources_of
from jaxshard.shuffle._order import Order
from jaxshard.shuffle._schedules import order_of

Curriculum = Sequence[tuple[int, Shares]]


def restart_names(restart: Any) -> list[str]:
    """Returns a checked `restart=`."""
    names = list(restart) if isinstance(restart, Iterable) and not isinstance(restart, str) else [restart]
    if not all(isinstance(name, str) for name in names):
        raise Error(f"restart must be a list of the names of a Mixture's sources, not {restart!r}.")
    return names


def check_restart(mixture: MixtureSpec | None, restart: Collection[str]) -> None:
    """Refuses names that are not those of a mixture's sources."""
    for name in restart:
        if mixture is None:
            raise Error(
                "restart names sources of a Mixture, and this loader has a single source. "
                f"Give the loader js.Mixture({{{name!r}: source}}), or start a new run without the state."
            )
        if name not in mixture.views:
            raise Error(unknown("source in restart:", name, mixture.views))


def as_mixture(job: Job, single: SavedSource, restart: Collection[str]) -> SavedMixture:
    """Returns a single source's state, as that of a mixture of one, under the name that its data now has."""
    holders = [str(part.name) for part in job.parts if single.has_data_of(part)]
    if len(holders) > 1:
        staying = [name for name in holders if name not in restart]
        if len(staying) != 1:
            raise Error(
                f"The state is from a single source, and the Mixture's sources {holders} all look like its data. "
                f"Name all but the one that carries on, such as with restart={holders[1:]}."
            )
        holders = staying
    if holders:
        return SavedMixture(single.cursor, 0, {holders[0]: single})
    names = [str(part.name) for part in job.parts]
    if not set(names) <= set(restart):
        raise Error(
            f"The state is from other data: a single source with {show_counts(single.data)}, and no source of this "
            "Mixture holds just that data. Open the same files as one source, and any new ones as another. "
            f"To start every source afresh at the state's position, restore with restart={names}."
        )
    return SavedMixture(single.cursor, 0, {names[0]: single})


def steer(
    job: Job, mixture: MixtureSpec, saved: SavedMixture, restart: Collection[str], quiet: bool
) -> tuple[Stream, SavedMixture]:
    """Returns the stream from a state on, and what later states must go on holding. Unless `quiet`, it logs changes."""
    restarted = _restarted(job, saved, restart)
    sources = {name: source for name, source in saved.sources.items() if name not in restarted}
    cursors = {name: sources[name].cursor if name in sources else 0 for name in mixture.names}
    remaining = rounded = None
    reweights: Sequence[Reweight] = ()
    if mixture.remaining:
        curriculum, remaining = _by_remaining(job, mixture, saved, cursors, restarted)
    else:
        _check_layout(job, mixture, saved, restarted)
        rounded = _rounded_curriculum(mixture, saved)
        reweights, curriculum = _with_reweights(mixture, rounded or mixture.curriculum, saved)
    shares = _in_force(mixture, curriculum, saved.position)
    if not quiet:
        _log_changes(saved, shares, job.layout, restart, restarted)

    # If nothing has changed, the sources go on taking turns as before. Otherwise a new phase starts here.
    same_epoch_end = not mixture.remaining or remaining == saved.remaining
    unchanged = not restarted and job.layout == saved.layout and shares == saved.shares and same_epoch_end
    origin = saved.origin if unchanged else saved.position
    blend = Blend(curriculum, saved.position, list(cursors.values()), origin, layout=job.layout)

    end = job.stream.end
    if remaining and end is not None:
        end = remaining.end_of_run(end // mixture.length, mixture.length)
    stream = dataclasses.replace(job.stream, orders=_orders(job, sources), end=end, blend=blend)
    retired = saved.retired + sum(saved.sources[name].cursor for name in restarted)
    carried = SavedMixture(saved.position, origin, sources, job.layout, retired, remaining, bool(rounded), reweights)
    return stream, carried


def _with_reweights(mixture: MixtureSpec, given: Curriculum, saved: SavedMixture) -> tuple[list[Reweight], Curriculum]:
    """Returns those of a state's reweights that stand, and the program's curriculum with them in it."""
    standing = [
        each
        for each in saved.reweights
        if each.replaces == _in_force(mixture, given, each.position) and each.shares.keys() <= set(mixture.names)
    ]
    phases = {each.position: tuple(each.shares.get(name, 0) for name in mixture.names) for each in standing}
    return standing, sorted((dict(given) | phases).items())


def with_weights(job: Job, saved: SavedMixture, weights: Any, position: int) -> SavedMixture:
    """Returns a mixture's state with other weights from `position` on, which is its own or a later one.

    Its `origin` stays. If the turns began anew at each change, frequent ones would never reach a rare source's turn.
    """
    assert job.mixture
    if job.mixture.remaining:
        raise Error("With weights='remaining' the sources run out together, so reweight needs a Mixture without it.")
    if not isinstance(weights, Mapping) or any(isinstance(weight, Mapping) for weight in weights.values()):
        raise Error(f"reweight takes a dict of weights by source name, not {weights!r}.")
    numbers = {name: each.item() if getattr(each, "shape", None) == () else each for name, each in weights.items()}
    new = mixture_of(Mixture(sources_of(job.source), numbers))
    assert new
    shares = _in_force(new, new.curriculum, 0)
    replaces = _in_force(job.mixture, _rounded_curriculum(job.mixture, saved) or job.mixture.curriculum, position)
    reweight = Reweight(position, shares, replaces)
    if position > saved.position:
        earlier = [each for each in saved.reweights if each.position < position]
        return dataclasses.replace(saved, reweights=(*earlier, reweight))
    sources = {name: dataclasses.replace(each, share=shares.get(name, 0)) for name, each in saved.sources.items()}
    return dataclasses.replace(saved, sources=sources, reweights=(reweight,))


def new_names(job: Job, saved: SavedMixture, restart: Collection[str]) -> dict[str, str]:
    """Returns, for each of a state's sources that has lost its name, that of a new one with its data, if any.

    A source has lost its name if the mixture lacks that, or restarts it with other data.
    """
    parts = {part.name: part for part in job.parts}
    gone = {
        name: each
        for name, each in saved.sources.items()
        if name not in parts or (name in restart and not each.has_data_of(parts[name]))
    }
    sources = sources_of(job.source)
    pairs = [
        (old, str(part.name))
        for part in job.parts
        if part.name not in saved.sources and part.name not in restart
        for old, each in gone.items()
        if each.has_data_of(part) or with_data_of(each, sources[str(part.name)]) is not None
    ]
    in_use = {new for old, new in pairs if gone[old].share}
    pairs = [(old, new) for old, new in pairs if gone[old].share or new not in in_use]
    names = dict(pairs)
    if not len(pairs) == len(names) == len(set(names.values())):
        raise Error(
            f"The Mixture's new sources {sorted({new for _, new in pairs})} have the data of the state's "
            f"{sorted(names)}, but which was which is not clear. Keep the old names for those that go on, or name "
            "those that start afresh in restart=."
        )
    for old, new in pairs:
        if any(stored.identity == stored.bare_identity for stored in parts[new].footprint.used):
            raise Error(
                f"The Mixture's new source {new!r} is as long as the state's {old!r}, and has no fingerprint to tell "
                f"whether it is the same. If it is, keep the old name. If not, restore with restart=[{new!r}]."
            )
        log.warning("The source %r has the data of the state's %r, and goes on from there.", new, old)
    return names


def has_other_weights(mixture: MixtureSpec, stream: Stream, saved: SavedMixture) -> bool:
    """Tells whether the user has given the state's own sources other weights."""
    assert stream.blend
    shares = _in_force(mixture, [(0, stream.blend.phase(saved.position).shares)], 0)
    are_given = mixture.temperature is None and not mixture.remaining
    return are_given and shares.keys() == saved.shares.keys() and shares != saved.shares


def _orders(job: Job, sources: Mapping[str, SavedSource]) -> list[Order]:
    """Returns the job's orders, except that a source that began as a single one keeps the seed that it had then."""
    orders = list(job.stream.orders)
    for number, part in enumerate(job.parts):
        source = sources.get(str(part.name))
        if source and source.seed is not None:
            orders[number] = order_of(part.schedule, part.view.block_sizes, source.seed)
    return orders


def _restarted(job: Job, saved: SavedMixture, restart: Collection[str]) -> list[str]:
    """Returns the sources that start afresh. An unchanged one never does, so a rerun of a script repeats nothing."""
    restarted = []
    for part in job.parts:
        name = str(part.name)
        if name not in saved.sources:
            continue
        if name in restart and not saved.sources[name].fits(part):
            restarted.append(name)
        else:
            saved.sources[name].check(part)
    return restarted


def _rounded_curriculum(mixture: MixtureSpec, saved: SavedMixture) -> Curriculum | None:
    """Returns the inexact shares of an older run whose weights have not changed, since it keeps its order."""
    if not saved.rounded:
        return None
    of_sizes = mixture.temperature not in (None, 1)
    old = [(start, migrations.rounded_shares(weights, of_sizes=of_sizes)) for start, weights in mixture.weights]
    phases = zip(old, mixture.curriculum, strict=True)
    loses_a_source = any(then.count(0) > now.count(0) for (_, then), (_, now) in phases) and mixture.temperature is None
    unchanged = _in_force(mixture, _with_reweights(mixture, old, saved)[1], saved.position) == saved.shares
    return old if unchanged and not loses_a_source and old != list(mixture.curriculum) else None


def _in_force(mixture: MixtureSpec, curriculum: Curriculum, position: int) -> dict[str, int]:
    """Returns, by name, the shares that are above 0 at a position."""
    shares = [shares for start, shares in curriculum if start <= position][-1]
    return {name: share for name, share in zip(mixture.names, shares, strict=True) if share}


def _check_layout(job: Job, mixture: MixtureSpec, saved: SavedMixture, restarted: Collection[str]) -> None:
    """Refuses another layout where it would spoil an epoch that holds every record once."""
    if mixture.temperature != 1:
        return
    same_sources = not restarted and len(mixture.names) > 1 and saved.shares.keys() == set(mixture.names)
    if job.layout != saved.layout and same_sources and saved.position and saved.epoch_end:
        raise Error(
            f"The state has another layout: {saved.layout!r}, where this Mixture has {job.layout!r}. Pass that one, or "
            "add weights='remaining', so that the epoch still holds every record once."
        )


def _by_remaining(
    job: Job, mixture: MixtureSpec, saved: SavedMixture, cursors: Mapping[str, int], restarted: Collection[str]
) -> tuple[Curriculum, EpochEnd | None]:
    """Returns the curriculum under `weights="remaining"`, and the epoch's end at which it turns to the sources' sizes.

    The state's own end and shares stand, unless the sources or the layout have changed. The end is None in a run that
    has been weighed by size from its beginning.
    """
    epoch_end = saved.epoch_end
    if epoch_end and epoch_end.cursors.keys() == cursors.keys() and not restarted and job.layout == saved.layout:
        if saved.remaining is None:
            return mixture.curriculum, None
        shares = tuple(saved.sources[name].share for name in mixture.names)
    else:
        sizes = {name: mixture.views[name].records for name in cursors}
        epoch_end = settle(saved.position, cursors, sizes, _coming_epoch_end(saved, restarted))
        left = [epoch_end.cursors[name] - cursor for name, cursor in cursors.items()]
        shares = from_sizes(left, 1) if any(left) else ()
    ((_, by_size),) = mixture.curriculum
    until_then = [(0, shares)] if saved.position < epoch_end.position else []
    return [*until_then, (epoch_end.position, by_size)], epoch_end


def _coming_epoch_end(saved: SavedMixture, restarted: Collection[str]) -> EpochEnd | None:
    """Returns where the sources that go on would next have finished an epoch together, had nothing changed."""
    if saved.epoch_end is None:
        return None
    coming = saved.epoch_end.next_from(saved.position, saved.sizes)
    cursors = {name: cursor for name, cursor in coming.cursors.items() if name not in restarted}
    return dataclasses.replace(coming, cursors=cursors)


def _log_changes(
    saved: SavedMixture, shares: Mapping[str, int], layout: str, restart: Collection[str], restarted: Collection[str]
) -> None:
    position = f"{saved.position:,}"
    for name in restart:
        if name in restarted:
            log.warning("At position %s the source %r starts afresh.", position, name)
        elif name in saved.sources:
            log.warning("The source %r is as the state has it, so it goes on. It can be taken out of restart.", name)
    if shares != saved.shares:
        log.warning(
            "At position %s the mixture changes from %s to %s.",
            position,
            _show_shares(saved.shares),
            _show_shares(shares),
        )
    if layout != saved.layout:
        log.warning("At position %s the layout changes from %r to %r.", position, saved.layout, layout)


def _show_shares(shares: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {share / sum(shares.values()):.4g}" for name, share in shares.items())
