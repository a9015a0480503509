"""What `assert_same` records of secrets, and of values that do not want to be read."""

import collections
import dataclasses
import signal
from types import SimpleNamespace

import pytest
import torch
from support.records import told, verdicts, world

from ddpguard._capture.training.assert_same import AssertedValues
from ddpguard._capture.training.device_reads import DeviceReads
from ddpguard._model.training import Training
from ddpguard._record import codec


def claimed(name, *values):
    """Gives ranks that each passed one of `values`."""
    ranks = world(len(values))
    for rank, value in zip(ranks, values):
        claims = AssertedValues(DeviceReads(), lambda _: None)
        claims.add(name, value, 0)
        rank.training = codec.loads(Training, codec.dumps(Training(claims=claims.all)))
    return ranks


SECRETS = {
    "keyword": ("hf_token", lambda secret: secret),
    "key": ("config", lambda secret: {"lr": 0.1, "wandb_api_key": secret}),
    "attribute": ("config", lambda secret: SimpleNamespace(db=SimpleNamespace(password=secret))),
    "long path": ("config", lambda secret: {"a" * 70: {"password": secret}}),
    "container": ("config", lambda secret: {"credentials": {"first": [secret]}}),
    "bytes": ("environ", lambda secret: {b"HF_TOKEN": secret.encode()}),
    "command line": ("argv", lambda secret: ["train.py", "--token", secret]),
    "pairs": ("config", lambda secret: [("api_key", secret)]),
    "url": ("data", lambda secret: f"https://me:{secret}{'x' * 70}@hub.example/data"),
    "url as a key": ("sizes", lambda secret: {f"https://hub.example/data?sig={secret}": 1}),
}


@pytest.mark.parametrize("kind", SECRETS)
def test_a_secret_is_compared_but_never_recorded(kind):
    name, holding = SECRETS[kind]
    assert verdicts(claimed(name, holding("CanaryA"), holding("CanaryA"))) == []
    ranks = claimed(name, holding("CanaryA"), holding("CanaryB"), holding("CanaryA"))
    (verdict,) = verdicts(ranks)
    assert (verdict.finding.code, verdict.finding.culprit_ranks) == ("values-differ", [1])
    assert "***" in told(ranks) and "Canary" not in repr([rank.training for rank in ranks])


def test_no_digest_on_record_can_confirm_a_guess():
    """These two have the same tag, so their records must be alike in every other bit too."""
    one, other = claimed("config", {"password": "guess397"}, {"password": "guess535"})
    assert one.training == other.training


@pytest.mark.parametrize(
    ("name", "values", "shown"),
    [
        ("token", (11, 12), "11 on rank 0"),
        ("token", (torch.ones(2), torch.zeros(2)), "with mean 1"),
        ("config", ({"pad_token": "pad"}, {"pad_token": "eos"}), "'pad' on rank 0"),
        ("config", ({"max_tokens": 512}, {"max_tokens": 256}), "512 on rank 0"),
        ("config", ({"api_key": None}, {"api_key": "x"}), "None on rank 0, *** on rank 1"),
    ],
)
def test_ordinary_values_are_shown(name, values, shown):
    assert shown in told(claimed(name, *values))


def awkward(error):
    def fail(*_):
        raise error

    class Unspeakable:
        __repr__ = fail

    class Opaque:
        __dict__ = property(fail)
        __class__ = property(fail)

    class Unwalkable(torch.nn.Module):
        named_parameters = __repr__ = fail

    class Unhelpful(type):
        __getattribute__ = fail

    class Hollow(collections.UserDict):
        __init__ = object.__init__

    key = {Unspeakable(): 1}
    typed = Unhelpful("Typed", (), {})()
    return [Unspeakable(), Opaque(), Unwalkable(), Hollow(), key, {Unspeakable(), 1}, typed]


@pytest.mark.parametrize("error", [KeyError, OSError, RecursionError, StopIteration, SystemExit])
def test_a_value_that_raises_is_compared_by_type_and_the_rest_as_usual(error):
    assert verdicts(claimed("x", awkward(error), awkward(error))) == []
    ranks = claimed("x", [awkward(error), 1], [awkward(error), 2])
    assert "x[1] is 1 on rank 0, 2 on rank 1" in told(ranks)
    assert "Unspeakable on rank 0, 1 on rank 1" in told(claimed("x", awkward(error)[0], 1))


def test_keys_that_are_spelled_alike_are_all_compared_in_any_order():
    one, other = (awkward(KeyError)[0] for _ in range(2))
    assert verdicts(claimed("x", {one: 1, other: 2}, {other: 2, one: 1})) == []
    assert "1, 2 on rank 0" in told(claimed("x", {one: 1, other: 2}, {one: 3, other: 2}))


def test_what_a_signal_handler_raises_meanwhile_reaches_the_script():
    class Slow:
        def __repr__(self):
            signal.raise_signal(signal.SIGUSR1)

    def give_up(*_):
        raise TimeoutError

    before = signal.signal(signal.SIGUSR1, give_up)
    try:
        with pytest.raises(TimeoutError):
            claimed("x", Slow())
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_reading_a_value_runs_none_of_its_accessors():
    reads = []

    @dataclasses.dataclass
    class Config:
        seed: int

    Config.seed = property(reads.append, lambda self, seed: setattr(self, "_seed", seed))

    @dataclasses.dataclass
    class Slotted:
        __slots__ = ("depth",)
        depth: int

    class Lazy:
        __class__ = property(reads.append)

    class Draining(set):
        __iter__ = reads.append

    ranks = claimed("x", *([Config(n), Slotted(n), Lazy(), Draining([n])] for n in (1, 2)))
    assert all(text in told(ranks) for text in ("x[0].seed is 1", "x[1].depth is 1", "x[3] is {1}"))
    assert reads == []
