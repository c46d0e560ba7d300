"""Digests a function with all that it refers to, by value, so that a cached pass serves no other function.

The user's own code is followed wherever it leads. An installed library's functions count by name and code, its classes
by name, and an object by what pickling would save of it. Nothing is pickled or unpickled. The names of stored indexes
and written folders hold these digests.
"""

import copyreg
import dataclasses
import dis
import functools
import importlib
import importlib.util
import inspect
import itertools
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import xxhash

from jaxshard._common.digest import digest
from jaxshard._common.fingerprint import is_from_tokenizers, loaded_by

_SCALARS = {str, bytes, int, float, bool, complex, type(None)}
_LOCKS = type(threading.Lock()), type(threading.RLock())  # They decide no result.
_CACHE = type(functools.cache(len))
_HEAP_TYPE = 1 << 9  # The flag of a class that was made at run time.
_MOST_PARTS = 4096  # Of one value. More are replaced by their digest.
_MOST_ARRAY_BYTES = 4 << 30
_SLAB = 1 << 20  # Values of an array at a time.


@dataclasses.dataclass(frozen=True)
class Digested:
    """What `digest_function` found."""

    digest: str | None  # None if the function refers to something that cannot be digested.
    obstacle: str  # The first such thing, for a message.
    tokenizers: list[Any]  # The objects of Hugging Face's `tokenizers` that it refers to, outside `transformers`.


def digest_function(function: Callable[..., Any], *, with_loaded: bool = False) -> Digested:
    """Digests a function as it is now. `with_loaded` adds what it has loaded through `functools.cache`."""
    if type(function) is operator.itemgetter and " at 0x" not in repr(function):  # Stored names hold this form.
        return Digested(digest(repr(function), "itemgetter"), "", [])
    walk = _Walk(_home_of(function), with_loaded)
    parts = walk.parts(function)
    if _is_installed(type(function).__module__) and inspect.isfunction(call := type(function).__call__):
        parts = [*parts, *walk.parts(call)]
    return Digested(None if walk.obstacle else digest("", *parts), walk.obstacle, walk.tokenizers)


def _package(module: Any) -> str:
    return module.partition(".")[0] if isinstance(module, str) else ""


def _home_of(function: Any) -> str:
    """Returns the package of a plain function. It counts as the user's own, even if it is installed."""
    while isinstance(function, functools.partial):
        function = function.func
    package = _package(function.__globals__.get("__name__")) if isinstance(function, FunctionType) else ""
    return "" if package in sys.stdlib_module_names or package == "jaxshard" else package


def _is_installed(module: Any) -> bool:
    """Tells whether the module of this name is part of Python or of an installed library."""
    package = _package(module)
    if package in ("", "__main__", "__mp_main__"):
        return False
    if package in sys.stdlib_module_names or package == "jaxshard":
        return True
    spec = getattr(sys.modules[package], "__spec__", None) if package in sys.modules else _spec(package)
    places = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
    return any({"site-packages", "dist-packages"} & set(place.split(os.sep)) for place in places)


def _spec(package: str) -> Any:
    return importlib.util.find_spec(package) if package.isidentifier() else None


def _is_importable(value: Any) -> bool:
    """Tells whether a function or a class is the one that its name leads to."""
    found = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = inspect.getattr_static(found, name, None)
    return getattr(found, "__func__", found) is value


class _Undigestible(Exception):
    """Its message describes the value."""


class _Walk:
    """Turns values into lists of parts for `digest`. Equal values give equal parts in every process."""

    def __init__(self, home: str, with_loaded: bool) -> None:
        self._home = home
        self._with_loaded = with_loaded
        self._open: dict[int, int] = {}  # The depth of each value that is being walked, by its id.
        self._done: dict[int, tuple[Any, list[Any]]] = {}  # Holding the value keeps its id from being used again.
        self.obstacle = ""
        self.tokenizers: list[Any] = []

    def parts(self, value: Any) -> list[Any]:
        if type(value) in _SCALARS and type(value) is not int:
            return [repr(value)]
        if id(value) in self._done:
            return self._done[id(value)][1]
        if id(value) in self._open:
            return ["cycle", len(self._open) - self._open[id(value)]]
        self._open[id(value)] = len(self._open)
        try:
            parts = self._parts(value)
        except Exception as error:  # Pickling refuses with errors of any type.
            described = str(error) if isinstance(error, _Undigestible) else f"a {type(value).__name__}"
            self.obstacle = self.obstacle or described
            parts = []
        finally:
            del self._open[id(value)]
        parts = [digest(*parts)] if len(parts) > _MOST_PARTS else parts
        if type(value) is not int:
            self._done[id(value)] = value, parts
        return parts

    def _each(self, values: Iterable[Any]) -> list[Any]:
        return [part for value in values for part in self.parts(value)]

    def _whole(self, kind: str, values: Iterable[Any]) -> list[Any]:
        """Returns parts that no neighbour's can run into."""
        values = list(values)
        return [kind, digest(repr(values)) if set(map(type, values)) <= _SCALARS else digest("", *self._each(values))]

    def _is_library(self, module: Any) -> bool:
        return _package(module) != self._home and _is_installed(module)

    def _parts(self, value: Any) -> list[Any]:
        kind = type(value)
        if kind is int:
            return [repr(value)]
        if kind in (list, tuple):
            return self._whole(kind.__name__, value)
        if kind in (dict, MappingProxyType):  # Its order can decide a result.
            return self._whole("dict", itertools.chain.from_iterable(value.items()))
        if kind in (set, frozenset):
            return self._set(value)
        if kind in (np.ndarray, np.memmap) or isinstance(value, np.generic):
            return [kind.__name__, *self._array(np.asarray(value))]
        if kind is CodeType:
            return self._code(value)
        if kind is FunctionType:
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, ModuleType):
            return self._module(value)
        return self._object(value)

    def _set(self, values: Any) -> list[Any]:
        if set(map(type, values)) <= _SCALARS:
            return [sorted(map(repr, values))]
        return ["set", sorted(digest(*self.parts(value)) for value in values)]

    def _array(self, array: np.ndarray) -> list[Any]:
        if array.dtype.hasobject:
            return [array.shape, *self._whole(str(array.dtype), array.ravel().tolist())]
        if array.nbytes > _MOST_ARRAY_BYTES:
            raise _Undigestible(f"an array of over {_MOST_ARRAY_BYTES >> 30} GiB")
        state = xxhash.xxh3_128()
        flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
        for start in range(0, array.size, _SLAB):
            state.update(flat[start : start + _SLAB].tobytes())
        return [array.shape, str(array.dtype), state.digest()]

    def _code(self, code: CodeType) -> list[Any]:
        parts = ["code", repr(code.co_code), repr(" ".join(code.co_names))]
        for constant in code.co_consts:
            is_flat = type(constant) is tuple and set(map(type, constant)) <= _SCALARS
            parts += ["tuple", *map(repr, constant)] if is_flat else self.parts(constant)
        return [*parts, *filter(None, [code.co_exceptiontable])]

    def _function(self, function: FunctionType) -> list[Any]:
        is_library = self._is_library(function.__globals__.get("__name__"))
        if is_library and _is_importable(function) and not hasattr(function, "__wrapped__"):
            is_pythons = _package(function.__module__) in sys.stdlib_module_names
            return [function.__module__, function.__qualname__, *([] if is_pythons else self.parts(function.__code__))]
        values = [function.__code__, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            try:
                values.append(cell.cell_contents)
            except ValueError:
                raise _Undigestible(f"{name!r} before that has a value") from None
        if not is_library:
            values += self._globals(function)
            values += filter(None, [vars(function)])
        return ["function", *self._each(values)]

    def _globals(self, function: FunctionType) -> Iterator[Any]:
        """Yields the globals that a function reads, and the user's modules that it imports."""
        codes = [function.__code__]  # It grows by the code of inner functions and comprehensions.
        for code in codes:
            codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
            steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
            for place, step in enumerate(steps):
                name = step.argval
                if step.opname == "IMPORT_NAME":
                    level, names = (each.argval for each in steps[place - 2 : place])
                    yield from self._imported(name, function.__globals__, names, level)
                elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and name in function.__globals__:
                    yield _attribute(function.__globals__[name], steps[place + 1 :])
                elif step.opname == "LOAD_GLOBAL" and name not in function.__builtins__:  # type: ignore[attr-defined]
                    raise _Undigestible(f"{name!r} before that has a value")

    def _imported(self, name: str, scope: Mapping[str, Any], names: Any, level: int) -> list[Any]:
        name = importlib.util.resolve_name("." * level + name, scope.get("__package__"))
        if self._is_library(name):
            return []
        module = __import__(name, fromlist=names or ["__name__"])
        return [getattr(module, each) for each in names] if names else [module]

    def _module(self, module: ModuleType) -> list[Any]:
        if self._is_library(module.__name__):
            return ["module", module.__name__]
        return self._whole("module", _members(module))

    def _class(self, kind: type) -> list[Any]:
        if not kind.__flags__ & _HEAP_TYPE or (self._is_library(kind.__module__) and _is_importable(kind)):
            return ["class", kind.__module__, kind.__qualname__]
        return self._whole("class", [kind.__name__, *kind.__bases__, *_members(kind)])

    def _object(self, value: Any) -> list[Any]:
        kind = type(value)
        if kind in _LOCKS:
            return ["lock"]
        if kind is functools.partial:
            return ["partial", *self._each([value.func, *value.args, *value.keywords, *value.keywords.values()])]
        if kind is MethodType:
            return self._whole("method", [value.__func__, value.__self__])
        if kind in (staticmethod, classmethod):
            return self._whole(kind.__name__, [value.__func__])
        if kind is property:
            return self._whole("property", [value.fget])
        if kind is _CACHE:
            return self._whole("cache", [value.__wrapped__, *(loaded_by(value) if self._with_loaded else ())])
        if hasattr(kind, "backend_tokenizer"):
            return self._transformers(value)
        if is_from_tokenizers(value) and hasattr(value, "encode"):
            self.tokenizers.append(value)
        return self._reduced(value)

    def _transformers(self, tokenizer: Any) -> list[Any]:
        """Passes over the rest of its attributes, which hold local paths and the warnings that it has given."""
        names = "chat_template special_tokens_map padding_side truncation_side model_max_length split_special_tokens"
        settings = [getattr(tokenizer, name, None) for name in names.split()]
        backend = self._reduced(tokenizer.backend_tokenizer)
        return [*backend, *self._whole("settings", [type(tokenizer), *settings])]

    def _reduced(self, value: Any) -> list[Any]:
        """Returns the parts of what pickling would save."""
        reducer = copyreg.dispatch_table.get(type(value))
        reduced: Any = reducer(value) if reducer else type(value).__reduce_ex__(value, 4)  # type: ignore[call-arg]
        if isinstance(reduced, str):  # It goes by its name.
            module = getattr(value, "__module__", None) or type(value).__module__
            if self._is_library(module) or inspect.isbuiltin(value):
                return ["global", module, reduced]
            return self._whole("wrapper", [type(value), value.__wrapped__])
        make, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        if isinstance(value, set | frozenset):  # A subclass lists its items in an order that varies.
            arguments = frozenset(value)
        return self._whole("object", [type(value), make, arguments, state, list(items or ()), list(pairs or ())])


def _attribute(value: Any, steps: list[dis.Instruction]) -> Any:
    """Returns what the next steps take from a module or from absl's flags, as in `config.limit`, or else the value."""
    for step in steps:
        is_holder = isinstance(value, ModuleType) or type(value).__module__ == "absl.flags._flagvalues"
        if not is_holder or step.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
            break
        if not hasattr(value, step.argval):
            raise _Undigestible(f"{step.argval!r} before that has a value")
        value = getattr(value, step.argval)
    return value


def _members(holder: type | ModuleType) -> Iterator[Any]:
    """Yields the names and values in a class or a module, less those that Python keeps there for itself."""
    for name, value in sorted(vars(holder).items()):
        is_pythons = name == "_abc_impl" or (name.startswith("__") and name.endswith("__"))
        is_method = isinstance(value, FunctionType | staticmethod | classmethod) and not name.startswith("__annotate")
        if not is_pythons or is_method:
            yield from (name, value)
