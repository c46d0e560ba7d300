"""The public surface. A line of fixtures/public.txt may gain an optional argument; it may lose nothing."""

import dataclasses
import inspect
import re

import pytest
import typer

import jaxshard as js
from jaxshard._cli.app import app
from jaxshard._config import schema
from support import ROOT, numbers, write_tars, write_tfds


def signature(function):
    found = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(found.replace(parameters=parameters, return_annotation=found.empty))


def members(name, kind):
    """Those that jaxshard defines, and not Grain or Orbax."""
    for base in (base for base in kind.__mro__ if base.__module__.startswith("jaxshard")):
        fields = [field.name for field in dataclasses.fields(base)] if dataclasses.is_dataclass(base) else []
        for member in {*vars(base), *fields}:
            if not member.startswith("_"):
                method = member not in fields and inspect.isroutine(getattr(kind, member))
                yield f"{name}.{member}{signature(getattr(kind, member)) if method else ''}"


def names(prefix, module):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from names(f"{prefix}.{name}", value)
        else:
            yield f"{prefix}.{name}{'' if value in (js.Error, js.shuffle.Schedule) else signature(value)}"
            yield from members(f"{prefix}.{name}", value) if inspect.isclass(value) else ()


def results(folder):
    """What users get from the public names, and never construct."""
    source = js.open(write_tars(folder, [40]))
    loader = js.Loader(source, batch_size=4)
    values = {
        "tars": source,
        "packed": js.Packed([{"t": [1]}], "t", length=2),
        "subset": numbers(2).select([0]),
        "location": source.locate(0),
        "iterator": iter(loader),
        "stats": iter(loader).stats(),
        "consumption": js.analysis.consumption(loader),
        "explore": js.explore(source, batch_size=4),
    }
    for name in ("quality", "forecast", "compare", "recommend"):
        values[name] = getattr(js.analysis, name)(source, batch_size=4)
    for name, value in values.items():
        yield from members(f"<{name}>", type(value)) if name not in ("tars", "packed") else ()
        yield from (f"<{name}>.{attribute}" for attribute in vars(value) if not attribute.startswith("_"))


def typed():
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"jaxshard {name} {option}" for parameter in command.params for option in parameter.opts)
    for kind in ("Config", "Source", "Mixture", "Subset", "Pack", "Schedule", "Transform"):
        yield from (f"config: {kind.lower()}.{key}" for key in getattr(schema, kind).model_fields)


def surface(folder):
    return sorted({*names("js", js), *results(folder), *typed()})


def test_the_public_names_and_signatures(tmp_path):
    assert surface(tmp_path) == (ROOT / "tests/fixtures/public.txt").read_text().splitlines()


def test_the_manual_has_every_option_and_config_key():
    """test_manual.py looks for the Python names in the built reference."""
    words = set(re.findall(r"[\w-]+", "".join(page.read_text() for page in ROOT.glob("docs/*.md"))))
    assert {re.findall(r"[\w-]+", line.partition("(")[0])[-1] for line in typed()} <= words


@pytest.mark.parametrize(
    ("module", "extra", "use"),
    [
        ("simplejpeg", "image", "js.image.Resize('jpg', 8)"),
        ("soxr", "audio", "js.audio.Resample('wav', 8000)"),
        ("soundfile", "audio", "js.Decode().map({'wav': b''})"),
        ("av", "video", "js.video.EvenClip('mp4', 8)"),
        ("s3fs", "s3", "js.open('s3://bucket/a.tar', storage_options={'endpoint_url': 'http://127.0.0.1:9'})"),
        ("tensorflow_datasets", "tfds", "js.TfdsSource('squares', split='train', data_dir='.')"),
        ("matplotlib", "plot", "js.analysis.plot_order([4, 4])"),
    ],
)
def test_a_missing_extra_gives_the_command_to_type(warm_python, tmp_path, module, extra, use):
    if extra == "tfds":
        write_tfds(tmp_path)
    forget = "[sys.modules.pop(name) for name in list(sys.modules) if name.startswith('jaxshard')]"
    code = f"import sys; {forget}; sys.modules[{module!r}] = None; import jaxshard as js; {use}"
    done = warm_python.run("-c", code, cwd=tmp_path)
    assert f"pip install 'jaxshard[{extra}]'" in done.stderr.splitlines()[-1]
