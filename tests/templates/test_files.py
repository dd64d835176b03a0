import re
import subprocess
import sys
from pathlib import Path

import pytest

from edgecap import EdgecapError
from edgecap.engine import load_any_engine
from edgecap.methods import Rules
from edgecap.methods.templates import Templates
from edgecap.methods.templates.classes import CLASSES
from edgecap.methods.templates.file import read_templates
from edgecap.methods.templates.make import make_templates
from support.detections import features_of, row

ONE = '[[template]]\ntext = "{subject}"\n'
DOCS = Path(__file__).parents[2] / "docs" / "templates.md"


def made(tmp_path, content):
    path = tmp_path / "own.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return make_templates(path)


def caption(engine, *things):
    return engine.method.describe(features_of(*things), None, Rules())[0].sentence


def test_an_engine_keeps_its_templates(tmp_path):
    made(tmp_path, '[names]\nperson = "nurse"\n' + ONE).save(tmp_path / "own.edgecap")
    assert caption(load_any_engine(tmp_path / "own.edgecap"), *row("person", 2)) == "two nurses"


def test_a_file_as_people_type_it_reads_like_a_clean_one(tmp_path):
    text = '\ufeff[[template]]\r\ntext = """\r\n{ Subject }\r\n\tseen"""\r\nsubject = "Cell_Phone, TV "\r\n'
    assert caption(made(tmp_path, text), *row("cell phone", 2)) == "two cell phones seen"


def test_making_an_engine_needs_neither_torch_nor_onnx(tmp_path):
    code = "import sys; sys.modules.update(torch=None, onnx=None, huggingface_hub=None)\n"
    code += "from edgecap.methods.templates.make import make_templates; print(make_templates('ward').method.name)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path) == b"templates\n"


def test_the_embedded_engine_holds_the_general_set():
    assert load_any_engine("templates").method.settings == read_templates("general")


def test_the_manual_lists_every_class_and_its_example_works(tmp_path):
    manual = DOCS.read_text("utf-8")
    assert all(label in " ".join(manual.split()) for label in CLASSES)
    engine = made(tmp_path, re.search(r"```toml\n(.*?)```", manual, re.DOTALL)[1])
    scene = ("truck", (30, 30, 90, 90)), ("person", (15, 45, 25, 90))
    assert caption(engine, *scene) == "a worker is close to a lorry on the left"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "it lacks `template`"),
        ("[[template]\n", "line 1"),
        ('[template]\ntext = "x"', "write [[template]], in double brackets"),
        (ONE + ONE + "subjct = 1", "template 2: there is no key `subjct`"),
        (ONE + "threshold = 0.5", "template 1: there is no key `threshold`; settings go above the first table"),
        ("threshold = 90\n" + ONE, "threshold: Expected `float` <= 1"),
        (ONE + 'subject = "persn"', "template 1: there is no class or group 'persn'; did you mean 'person'?"),
        (ONE + 'subject = "forklift"', "docs/templates.md lists them"),
        (ONE + 'relation = "eating"', "choose from riding"),
        (ONE + "relation = []", "relations is empty"),
        (ONE + 'subject = "cat"\nwithout = "animal"', "can never fit"),
        ('ignore = "cat"\n' + ONE + 'subject = "cat"', "can never fit"),
        ('coloured = "person"\n' + ONE, "coloured: a person is never given a colour"),
        ('[groups]\ncat = "dog"\n' + ONE, "groups: 'cat' is a class already"),
        ('[names]\ncat = " "\n' + ONE, "names: a text is empty"),
        ('otherwise = "-"\n' + ONE, "otherwise: '-' holds no word"),
        ('[[template]]\ntext = "!!!"', "template 1: '!!!' holds no word"),
        ('[[template]]\ntext = "{color}"', "no slot 'color'; choose from subject"),
        ('[[template]]\ntext = "{subject.__class__}"', "no slot 'subject.__class__'"),
        ('[[template]]\ntext = "{count:>999999999}"', "no slot"),
        ('[[template]]\ntext = "{subject"', "a { has no partner"),
        ('[[template]]\ntext = "x[ {others}"', "never closed"),
        ('[[template]]\ntext = "[alert] {subject}"', "holds no slot"),
        ('[[template]]\ntext = "{place}"', "needs a [places] table"),
        ('[[template]]\ntext = "\\u001b[2J"', "control character"),
        (f'[[template]]\ntext = "{"x" * 301}"', "length <= 300"),
        (ONE * 201, "length <= 200"),
        ("#" * 70_000, "over the limit of 64 KiB"),
        ("a = " + "[" * 5000, "nested"),
        (ONE.encode("utf-16"), "not UTF-8"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_gets_one_line_that_names_the_cause(tmp_path, content, cause):
    with pytest.raises(EdgecapError, match=r"^cannot use the templates '.*own\.toml': [^\n]+$") as error:
        made(tmp_path, content)
    assert cause in str(error.value)


def test_a_missing_file_names_the_shipped_sets():
    with pytest.raises(EdgecapError, match="factory, general, home, ward"):
        make_templates("office")


def test_an_encoder_that_is_no_detector_is_refused():
    with pytest.raises(EdgecapError, match="need a detector"):
        Templates(read_templates("general"), {}, 16)
