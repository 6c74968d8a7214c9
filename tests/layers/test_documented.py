"""Each public class of the layers says what each of its arguments means."""

import inspect
import re

import pytest

import hyperjax as hj

CLASSES = {
    f"{module.__name__}.{name}": value
    for module in (hj, hj.capsules, hj.models, hj.nnx, hj.initializers)
    for name in module.__all__
    if isinstance(value := getattr(module, name), type)
}


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_documents_its_own_fields_and_has_an_example(name):
    kind = CLASSES[name]
    arguments = getattr(kind, "_fields", None) or inspect.signature(kind.__init__).parameters
    text, _, example = kind.__doc__.partition(">>>")
    for argument in set(arguments) - {"self", "parent", "name"}:
        assert re.search(rf"^ +{argument}: \S|``{argument}\b", text, re.MULTILINE), argument
    assert kind.__name__ in example or issubclass(kind, tuple)


@pytest.mark.parametrize("name", CLASSES)
def test_a_field_that_a_class_refers_elsewhere_for_is_described_there(name):
    for other, listed in re.findall(r"As in `([\w.]+)`:([^.]+)\.", CLASSES[name].__doc__):
        for argument in re.findall(r"``(\w+)``", listed):
            assert re.search(rf"^ +{argument}: \S", CLASSES[other].__doc__, re.MULTILINE), argument
