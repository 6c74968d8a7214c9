"""Algebras, against their textbook definitions and their laws."""

import functools
import itertools
import pickle

import numpy as np
import pytest

from hyperjax import algebra
from hyperjax.algebra import Algebra, Factorisation
from hyperjax.testing import assert_close, assert_laws
from tests.layers.products import CUSTOM_RULE, RULES, clifford_rule, doubled_rule

GAUSS = Factorisation([[1, 0], [0, 1], [1, 1]], [[1, 0], [0, 1], [1, 1]], [[1, -1, 0], [-1, -1, 1]])


@pytest.mark.parametrize("name", RULES)
def test_rule_is_the_textbooks(name):
    np.testing.assert_array_equal(algebra.named(name).rule, RULES[name])


def test_every_constant_is_found_by_its_name():
    constants = [name for name in algebra.__all__ if name.isupper()]
    assert len(constants) == 9
    for name in constants:
        assert algebra.named(name.lower()) is getattr(algebra, name)
    assert algebra.named("split-complex") is algebra.SPLIT_COMPLEX
    assert algebra.named("clifford(2, 1)") == algebra.clifford(2, 1)


@pytest.mark.parametrize(
    ("name", "commutative", "associative", "alternative", "norms_multiply"),
    [
        ("real", True, True, True, True),
        ("complex", True, True, True, True),
        ("split_complex", True, True, True, False),
        ("dual", True, True, True, False),
        ("quaternion", False, True, True, True),
        ("split_quaternion", False, True, True, False),
        ("tessarine", True, True, True, False),
        ("octonion", False, False, True, True),
        ("sedenion", False, False, False, False),
        ("clifford(3,0,1)", False, True, True, False),
    ],
)
def test_laws(name, commutative, associative, alternative, norms_multiply):
    assert_laws(name, unital=True, commutative=commutative, associative=associative)
    assert_laws(name, alternative=alternative, norms_multiply=norms_multiply)


@pytest.mark.parametrize("signature", [(0, 0, 0), (0, 0, 2), (1, 3, 0), (2, 2, 1), (4, 1, 0)])
def test_clifford_algebras(signature):
    np.testing.assert_array_equal(algebra.clifford(*signature).rule, clifford_rule(*signature))


@pytest.mark.parametrize("squares", [(-1, -1, 1), (1, 0, -1), (2, -0.5)])
def test_any_doubling(squares):
    doubled = algebra.REAL
    for square in squares:
        doubled = algebra.cayley_dickson(doubled, square)
    np.testing.assert_array_equal(doubled.rule, doubled_rule(*squares))


@pytest.mark.parametrize(
    ("name", "multiplications"),
    [
        ("complex", 3),
        ("split_complex", 2),
        ("dual", 3),
        ("quaternion", 8),
        ("split_quaternion", 8),
        ("tessarine", 8),
        ("octonion", 30),
        ("sedenion", 122),
        ("clifford(3,0,0)", 32),
    ],
)
def test_factorisation_multiplies_matrices_with_fewer_products(name, multiplications):
    weights, inputs, outputs = algebra.named(name).factorisation
    w, x = np.random.default_rng(0).normal(size=(2, len(outputs), 3, 3))
    products = np.tensordot(weights, w, 1) @ np.tensordot(inputs, x, 1)
    assert len(products) == multiplications
    expected = np.einsum("coi,cab,ibd->oad", RULES[name], w, x)
    assert_close(np.tensordot(outputs, products, 1), expected, 1e-12)


def test_a_table_gives_its_algebra_and_a_factorisation():
    hamilton = algebra.from_table("quaternion", ["1 i j k", "i -1 k -j", "j -k -1 i", "k j -i -1"])
    assert hamilton == algebra.QUATERNION
    np.testing.assert_array_equal(algebra.from_table("d", ["1 e", "e 0"]).rule, RULES["dual"])
    own = algebra.from_table("c", ["1 i", "i -1"], factorisation=GAUSS)
    np.testing.assert_array_equal(own.factorisation.outputs, GAUSS.outputs)


def test_algebras_are_values():
    rule = CUSTOM_RULE.copy()
    custom = Algebra("custom", rule)
    rule[0] = 0
    assert len({custom, Algebra("custom", CUSTOM_RULE), pickle.loads(pickle.dumps(custom))}) == 1
    assert custom != Algebra("custom", rule)
    with pytest.raises(ValueError, match="read-only"):
        custom.rule[0] = 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Algebra("a", np.ones((2, 2))), r"\(n, n, n\).*\(2, 2\)"),
        (lambda: Algebra("a", np.zeros((2, 2, 2))), "not all zero"),
        (lambda: Algebra("a", [[[1], [1, 2]]]), "regular array"),
        (lambda: Algebra("a", [[[1j]]]), "real numbers"),
        (lambda: Algebra("a", [[[np.nan]]]), "NaN"),
        (lambda: Algebra("a", RULES["dual"], GAUSS), r"gives -1 where rule\[1\]\[0\]\[1\] is 0"),
        (lambda: Algebra("a", RULES["quaternion"], GAUSS), r"\(r, 4\).*got \(3, 2\)"),
        (lambda: Algebra("a", RULES["quaternion"], conjugation=[1] * 4), r"x\* w\*"),
        (lambda: Algebra("a", RULES["complex"], conjugation=[1, 2]), r"2 signs.*2\.0"),
        (lambda: algebra.from_table("a", "1 i"), "list of strings"),
        (lambda: algebra.from_table("a", ["1 i", "i"]), r"\[2, 1\] entries"),
        (lambda: algebra.from_table("a", ["1 1", "1 1"]), "distinct"),
        (lambda: algebra.from_table("a", ["1 i", "-i 1"]), "first column"),
        (lambda: algebra.from_table("a", ["1 i", "i j"]), "i · i = 'j'"),
        (lambda: algebra.cayley_dickson(Algebra("a", CUSTOM_RULE)), "conjugation; got Algebra"),
        (lambda: algebra.clifford(1, -1), "q must.*-1"),
        (lambda: algebra.clifford(20), "got 20"),
        (lambda: algebra.vectormap(0), "n must.*0"),
        (lambda: algebra.named("quarternion"), "'quarternion'; choose from.*quaternion"),
    ],
)
def test_a_bad_algebra_is_refused_when_it_is_made(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def built_in_algebras():
    yield from (getattr(algebra, name) for name in algebra.__all__ if name.isupper())
    signatures = itertools.product(range(5), repeat=3)
    yield from (algebra.clifford(*each) for each in signatures if sum(each) <= 4)
    for squares in itertools.product([-1, 0, 1, 1e-6], repeat=3):
        yield functools.reduce(algebra.cayley_dickson, squares, algebra.REAL)


def test_no_built_in_factorisation_has_a_large_term_where_the_rule_has_none():
    """Each pair of components that meets in a product meets as strongly in the rule."""
    for each in filter(lambda each: each.factorisation, built_in_algebras()):
        weights, inputs, outputs = map(np.abs, each.factorisation)
        terms = np.einsum("rc,or,ri->coi", weights, outputs, inputs)
        for axis in range(3):
            assert (terms.max(axis) <= 3 * np.abs(each.rule).max(axis)).all(), each
