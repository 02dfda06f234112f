from pathlib import Path

import numpy as np
import pytest

import covey
from covey.runs import yaml_text
from covey.runs.config import parse_config

CLEAN = "algorithm: ppo\nenv: CartPole-v1\nsteps: 1e6\nlearning_rate: 1e-4\nhidden: [32, 16]\n"


def read(content):
    Path("settings.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return parse_config(yaml_text.read_settings(Path("settings.yaml")))


def test_scientific_notation_gives_a_number_and_an_integer():
    algorithm = (config := read(CLEAN)).algorithm
    assert (algorithm.learning_rate, algorithm.hidden) == (0.0001, (32, 16))
    assert repr(config.steps) == "1000000"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace("1e6", "1_000_000").replace("learning_rate", "learning-rate").rstrip(),
    ],
    ids=["byte-order mark", "UTF-16", "CRLF and blank lines", "other spellings"],
)
def test_a_file_as_people_save_it_reads_the_same(content):
    assert read(content) == read(CLEAN)


BOMB = "env_arg:\n  a0: &a0 [1]\n" + "".join(
    f"  a{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * 9)}]\n" for i in range(12)
)
MERGES = "m0: &m0 {a: 1}\n" + "".join(
    f"m{i + 1}: &m{i + 1} {{<<: [*m{i}, *m{i}, *m{i}]}}\n" for i in range(25)
)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("gama: 0.9", "no option gama. Did you mean gamma"),
        ("gamma: 1.5", r"gamma \(--gamma\) cannot be 1.5: .*less than or equal to 1"),
        ("gamma: .nan", "finite"),
        ("epochs: 2.5", "epochs.*integer"),
        ("epochs: true", "whole number"),
        ("envs: 1e12", "envs.*less than"),
        ("critic_hidden: [9000, 9000]", "over 50,000,000 weights"),
        ("steps: 5", "duplicate key"),
        ("learning-rate: 0.1", "same key twice"),
        ("seed: [", "not valid YAML"),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("seed: " + "[" * 2000 + "]" * 2000, "nested too deeply"),
        ("#" * 1_000_000, "over the limit"),
        ("seed: !!bool perhaps", "not valid YAML"),
        ("env_arg: {[[1]]: 1}", "not valid YAML"),
        (BOMB, "over 200,000 values"),
        (MERGES, "over 200,000 values"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_named(more, message):
    with pytest.raises(covey.UsageError, match=message):
        read(CLEAN + more)


def test_an_argument_that_config_yaml_cannot_hold_is_refused():
    with pytest.raises(covey.UsageError, match="ndarray cannot be stored"):
        covey.train("ppo", "CartPole-v1", env_arg={"map": np.zeros(3)})
    with pytest.raises(covey.UsageError, match="over 100,000 values"):
        covey.train("ppo", "CartPole-v1", env_arg={"map": [[0] * 400] * 400})
