import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ageval.errors import InputError
from ageval.sources.native import Dataset
from ageval.sources.overrides import parse_overrides
from tests.support.datasets import load_task, make_dataset, refusal, task_files

DECLARED = "parameters: {seed: 1, name: x, rate: 0.5, fast: false, tags: [a], scale: {factor: 2}, a.b: 1, free: null}\n"


@pytest.mark.parametrize(
    ("assignment", "name", "value"),
    [
        ("seed=7", "seed", 7),
        ("seed=010", "seed", 10),
        ("name=abc", "name", "abc"),
        ("name=1.10", "name", "1.10"),
        ("name=a=b {{ c }}", "name", "a=b {{ c }}"),
        ("name=", "name", ""),
        ("rate=1e-3", "rate", 0.001),
        ("rate=2", "rate", 2.0),
        ("fast=true", "fast", True),
        ("fast=False", "fast", False),
        ("tags=[b, c]", "tags", ["b", "c"]),
        ("scale.factor=3", "scale.factor", 3),
        ("a.b=3", "a.b", 3),
        ("free=4", "free", 4),
        ("free=some: text", "free", "some: text"),
        ('/parameters/name="abc"', "name", "abc"),
        ("/parameters/scale/factor=3", "scale.factor", 3),
    ],
)
def test_f27_any_declared_parameter_is_set_typed_and_recorded(tmp_path, assignment, name, value):
    task = load_task(make_dataset(tmp_path, task=DECLARED), assignment)
    seen = task.parameters["scale"]["factor"] if name == "scale.factor" else task.parameters[name]
    assert (task.overrides, seen, type(seen)) == ({name: value}, value, type(value))


@pytest.mark.parametrize(
    ("assignment", "words"),
    [
        ("seed=abc", "whole number"),
        ("seed=1.5", "whole number"),
        ("/parameters/seed=true", "whole number"),
        ("rate=nan", "a number"),
        ("fast=1", "true or false"),
        ("tags=b", "a list"),
        ("/parameters/name=1", "text"),
        ("/parameters/name=abc", "must be JSON"),
        ("sed=1", "did you mean 'seed'? Or use one of: a.b, fast, free, name, rate, scale.factor, seed, tags"),
        ("limits.wall_time_seconds=1", "only be changed in task.yaml"),
        ("/limits/wall_time_seconds=1", "only be changed in task.yaml"),
        ('/agent_profiles/*/model="m"', "not a role"),
        ('/agent_profiles/solver/modle="m"', "did you mean 'model'"),
        ("seed", "NAME=VALUE"),
    ],
)
def test_f27_a_wrong_type_or_an_unknown_key_is_refused(tmp_path, assignment, words):
    problem = refusal(load_task, make_dataset(tmp_path, task=DECLARED), assignment)
    assert problem.code == "invalid_override"
    assert words in str(problem)


def test_an_override_reaches_the_tasks_that_declare_it(tmp_path):
    dataset = Dataset(make_dataset(tmp_path, task_files("two"), task="parameters: {memory_mb: 1}\n"))
    one, two = dataset.load_tasks(dataset.task_ids, parse_overrides(["memory_mb=2", "memory_mb=64"]))
    assert (one.resources.memory_mb, two.parameters, two.overrides) == (64, {}, {})
    assert one.digest == load_task(tmp_path).digest


SCALARS = [st.booleans(), st.integers(-(2**63), 2**63), st.floats(allow_nan=False, allow_infinity=False), st.text()]
PAIRS = st.one_of([st.tuples(kind, kind) for kind in (*SCALARS, st.lists(st.one_of(SCALARS), max_size=3))])
KEYS = st.lists(st.text("abc_-~/", min_size=1, max_size=3).filter(lambda key: key[0] != "/"), min_size=1, max_size=3)


def nested(keys, value):
    return {keys[0]: nested(keys[1:], value), "other": 1} if keys else value


@given(KEYS, PAIRS)
def test_both_spellings_set_exactly_one_value(keys, pair):
    default, value = pair
    declared = nested(keys, default)
    untouched = copy.deepcopy(declared)
    pointer = "".join(f"/{key.replace('~', '~0').replace('/', '~1')}" for key in keys)
    plain = f"{'.'.join(keys)}={value if isinstance(value, str) else json.dumps(value)}"
    for assignment in (plain, f"/parameters{pointer}={json.dumps(value)}"):
        assert parse_overrides([assignment]).apply(declared) == (nested(keys, value), {".".join(keys): value})
    assert declared == untouched


@given(PAIRS, st.text("0123456789.e-+[]{}:,\"'&*! truenaif"))
def test_any_text_is_refused_or_keeps_the_declared_type(pair, text):
    try:
        parameters, _ = parse_overrides([f"k={text}"]).apply({"k": pair[0]})
    except InputError:
        return
    assert type(parameters["k"]) is type(pair[0])
    json.dumps(parameters, allow_nan=False)
