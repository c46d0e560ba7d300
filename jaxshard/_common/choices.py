"""The choices that decide a source's records and blocks, and how to make the source again with others.

Defaults move between releases, while a restored run must go on in its order. So whatever has a default that decides
the order asks `choose`, states and manifests store the answers, and `remade` repeats the user's calls with those.
Each choice must show in the view's identity or its block sizes, by which a state tells whether it got its data back.
"""

import contextlib
import contextvars
import copy
import dataclasses
import functools
import itertools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar, cast

from jaxshard._common.migrations import CHOICES_BEFORE_3, argument_for

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")
_MOST_WRAPPED = 4096  # A longer list in a user's source holds records rather than sources.

# By name, each value in the order in which it was chosen. What is absent is as in `CHOICES_BEFORE_3`.
StoredChoices = Mapping[str, list[Any]]


class Choice(NamedTuple):
    name: str
    value: Any
    is_given: bool  # By the user.


class _Replay:
    """Gives out stored choices in their order."""

    def __init__(self, stored: StoredChoices) -> None:
        self._values = {name: iter(values) for name, values in stored.items()}
        self.wrapped: list[tuple[Any, Any]] = []  # Each source in a wrapper that would change, and what it would be.

    def next(self, name: str) -> Any:
        return next(self._values.get(name, iter(())), CHOICES_BEFORE_3[name])


_replay: contextvars.ContextVar[_Replay | None] = contextvars.ContextVar("jaxshard_replay", default=None)
_made: contextvars.ContextVar[list[Choice] | None] = contextvars.ContextVar("jaxshard_choices", default=None)


def choose(name: str, given: Any, default: Callable[[], Any]) -> Any:
    """Returns what the user gave unless that is None; else what is being replayed; else today's default.

    Values are JSON. Ask once for each construction, on the thread of a `remakeable` call.
    """
    made = _made.get()
    assert made is not None and name in CHOICES_BEFORE_3
    replay = _replay.get()
    pinned = replay.next(name) if replay else None
    value = given if given is not None else pinned if replay else default()
    made.append(Choice(name, value, given is not None))
    return value


@contextlib.contextmanager
def replaying(stored: StoredChoices | None) -> Iterator[None]:
    """Has `choose` take these in place of the defaults. None leaves the defaults."""
    token = _replay.set(None if stored is None else _Replay(stored))
    try:
        yield
    finally:
        _replay.reset(token)


def is_replaying() -> bool:
    return _replay.get() is not None


@contextlib.contextmanager
def recording() -> Iterator[list[Choice]]:
    """Collects the choices that are made inside it."""
    outer = _made.get()
    made: list[Choice] = []
    token = _made.set(made)
    try:
        yield made
    finally:
        _made.reset(token)
    if outer is not None:
        outer += made


def to_stored(choices: Iterable[Choice]) -> dict[str, list[Any]]:
    stored: dict[str, list[Any]] = {}
    for name, value, _ in choices:
        stored.setdefault(name, []).append(value)
    return {name: values for name, values in stored.items() if any(each != CHOICES_BEFORE_3[name] for each in values)}


@dataclasses.dataclass(frozen=True)
class Making:
    """The call that made a source."""

    choices: list[Choice]  # Its own.
    inputs: tuple[Any, ...] = ()  # The sources among its arguments.
    # Repeats it. It gets the source, and what to put in place of each input, by its id. None if it cannot be repeated.
    repeat: Callable[[Any, Mapping[int, Any]], Any] | None = None

    @classmethod
    def fixed(cls, stored: StoredChoices) -> "Making":
        """Returns that of a source whose choices were made for good, as a manifest's are."""
        return cls([Choice(name, value, True) for name, values in stored.items() for value in values])

    def all_choices(self) -> list[Choice]:
        inner = (making_of(each).all_choices() for each in self.inputs)
        return [*itertools.chain.from_iterable(inner), *self.choices]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only the choices, since the user's arguments may not pickle. The copy cannot be repeated."""
        return Making, (self.all_choices(),)


class Remakeable:
    """The base of sources."""

    _making = Making([])


def making_of(source: Any) -> Making:
    """Returns how a source was made. That of a user's wrapper has the sources inside it, and cannot be repeated."""
    if isinstance(source, Remakeable):
        return source._making  # noqa: SLF001
    return Making([], tuple(_sources_inside(source, set())))


def _sources_inside(wrapper: Any, seen: set[int]) -> Iterator[Remakeable]:
    """Yields our sources among the attributes of another source, such as a Grain data set, at any depth."""
    if id(wrapper) in seen or not (hasattr(type(wrapper), "__getitem__") and hasattr(type(wrapper), "__len__")):
        return
    seen.add(id(wrapper))
    if isinstance(wrapper, Remakeable):
        yield wrapper
        return
    for value in getattr(wrapper, "__dict__", {}).values():
        is_short = isinstance(value, dict | list | tuple) and len(value) <= _MOST_WRAPPED
        for each in (value.values() if isinstance(value, dict) else value) if is_short else [value]:
            yield from _sources_inside(each, seen)


def set_making(source: Remakeable, making: Making) -> None:
    source._making = making  # noqa: SLF001


def remakeable(method: F, *, saved: Callable[[Any], Any] = lambda value: value) -> F:
    """Marks a source's `__init__`, or a method that returns a source or a dict of them, so that it can be repeated.

    `saved` gives what to repeat it with, for each argument.
    """
    is_constructor = method.__name__ == "__init__"

    @functools.wraps(method)
    def recorded(self: Any, /, *args: Any, **options: Any) -> Any:
        args = tuple(map(_repeatable, args))
        options = {name: _repeatable(value) for name, value in options.items()}
        with recording() as made:
            result = method(self, *args, **options)
        args = tuple(map(saved, args))
        options = {name: saved(value) for name, value in options.items()}
        given = [*([] if is_constructor else [self]), *args, *options.values()]
        inputs = tuple(each for each in given if isinstance(each, Remakeable) or making_of(each).inputs)
        parent = None if is_constructor else self

        def repeat(key: Any, source: Any, new: Mapping[int, Any]) -> Any:
            target = copy.copy(source) if is_constructor else new[id(parent)]  # The copy keeps what a subclass added.
            new_options = {name: new.get(id(value), value) for name, value in options.items()}
            again = recorded(target, *(new.get(id(value), value) for value in args), **new_options)
            return target if is_constructor else again if key is None else again[key]

        sources = result if isinstance(result, dict) else {None: self if is_constructor else result}
        for key, source in sources.items():
            set_making(source, Making(made, inputs, functools.partial(repeat, key)))
        return result

    return cast(F, recorded)


def remakeable_eager(method: F) -> F:
    """Marks a method that calls its functions at once, so that a variable of theirs may change afterwards."""
    return remakeable(method, saved=_with_present_variables)


def _with_present_variables(value: Any) -> Any:
    """Returns a copy of a function whose outer variables keep the values that they have now, as in a loop."""
    if not isinstance(value, types.FunctionType):
        return value
    names = {"__name__", "__builtins__", *_names_in(value.__code__)}
    variables = {name: value.__globals__[name] for name in names & value.__globals__.keys()}
    cells = tuple(map(_copy_of_cell, value.__closure__ or ()))
    function = types.FunctionType(value.__code__, variables, value.__name__, value.__defaults__, cells)
    function.__kwdefaults__ = value.__kwdefaults__
    function.__qualname__ = value.__qualname__
    return function


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names_in(inner) if isinstance(inner, types.CodeType) else ()


def _copy_of_cell(cell: types.CellType) -> types.CellType:
    try:
        return types.CellType(cell.cell_contents)
    except ValueError:  # Its variable is not set.
        return types.CellType()


def _repeatable(value: Any) -> Any:
    """Returns a list in place of an iterator, which would give its items only once."""
    return list(value) if isinstance(value, Iterator) and not isinstance(value, Remakeable) else value


def choices_of(source: Any) -> dict[str, list[Any]]:
    """Returns the choices of a source and of all that it was made from, as they are stored."""
    return to_stored(making_of(source).all_choices())


def remade(source: T, stored: StoredChoices) -> T:
    """Returns the source as its calls make it with these choices in place of the defaults: itself, if they agree."""
    return cast(T, _remade(source, _Replay(stored)))


def remade_inside_wrappers(source: Any, stored: StoredChoices) -> list[tuple[Any, Any]]:
    """Returns each source that `remade` cannot reach inside a user's wrapper, with what it would have become."""
    replay = _Replay(stored)
    if _has_wrapper(making_of(source)):
        _remade(source, replay)
    return replay.wrapped


def _has_wrapper(making: Making) -> bool:
    return any(making.repeat is None or _has_wrapper(making_of(each)) for each in making.inputs)


def stored_settings(making: Making, stored: StoredChoices) -> str:
    """Returns the arguments that give the stored choices where the defaults now give others, or an empty text."""
    replay = _Replay(stored)
    chosen = [(choice, replay.next(choice.name)) for choice in making.all_choices()]
    moved = [(choice.name, old) for choice, old in chosen if not choice.is_given and old != choice.value]
    return ", ".join(dict.fromkeys(filter(None, itertools.starmap(argument_for, moved))))


def _remade(source: Any, replay: _Replay) -> Any:
    making = making_of(source)
    inputs = [_remade(each, replay) for each in making.inputs]
    wanted = [choice._replace(value=replay.next(choice.name)) for choice in making.choices]
    same_inputs = all(new is old for new, old in zip(inputs, making.inputs, strict=True))
    same_choices = all(old.is_given or new == old for new, old in zip(wanted, making.choices, strict=True))
    if making.repeat is None:
        replay.wrapped += [(old, new) for old, new in zip(making.inputs, inputs, strict=True) if new is not old]
        return source
    if same_inputs and same_choices:
        return source
    with replaying(to_stored(wanted)):
        return making.repeat(source, dict(zip(map(id, making.inputs), inputs, strict=True)))
