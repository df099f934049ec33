"""JSON as earlier releases saved it. A sample is never edited."""

from pathlib import Path


def sample(name):
    return Path(__file__).with_name(f"{name}.json")


def assert_same_keys(old, new):
    if isinstance(old, dict):
        for key, value in old.items():
            assert_same_keys(value, new[key])
    elif isinstance(old, list) and old and new:
        assert_same_keys(old[0], new[0])
    else:
        assert type(old) is type(new)
