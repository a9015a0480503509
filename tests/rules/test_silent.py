"""The rules for silent failures, on plain records. tests/silent runs them on real training."""

import dataclasses

import pytest
from support.records import ALL_REDUCE, found, site, told, world

from ddpguard._record import view
from ddpguard._record.training import (
    BadLoss,
    Claim,
    Epoch,
    Feed,
    Pace,
    Sample,
    Spoilt,
    Training,
    Weights,
    pack_parts,
)


def trained(count, describe, **weights):
    """`describe(rank)` gives the fields of its record; `totals` are those of its samples."""
    ranks = world(count)
    for rank in ranks:
        fields = describe(rank.rank)
        totals = enumerate(fields.pop("totals", []), 1)
        samples = tuple(Sample(n, 0, n, total, pack_parts([0, total])) for n, total in totals)
        record = Weights("m", f"0-{count - 1}", "first\nsecond", samples=samples, **weights)
        rank.training = Training((record,), paced="m", **fields)
    return ranks


def warned(code, *culprits):
    return [("warning", code, list(culprits))]


def test_weights_that_stay_apart():
    ranks = trained(3, lambda n: {"totals": [1, 2, 3 + (n == 1), 4 + (n == 1)]})
    assert found(ranks) == warned("replicas-diverged", 1)
    assert "between steps 2 and 3" in told(ranks) and "differ: second" in told(ranks)
    assert found(ranks, strict=True) == [("error", "replicas-diverged", [1])]
    assert found(ranks, ignore=("replicas-diverged",)) == []


@pytest.mark.parametrize("other", [[1, 2, 3, 5], [1, 3, 4, 4], [1, 2, 3.000001, 4.000002], [1]])
def test_one_odd_sample_a_recovery_rounding_and_a_rank_behind_are_not_divergence(other):
    assert found(trained(2, lambda n: {"totals": other if n else [1, 2, 3, 4]})) == []


def shifted(at_rest):
    """Two ranks that differ in every backward pass. `at_rest` is rank 1's, between the steps."""
    ranks = trained(2, lambda n: {"totals": [n + 1] * len(at_rest), "ended": True})
    for rank, totals in zip(ranks, ([0.0] * len(at_rest), at_rest)):
        (weights,) = rank.training.weights
        samples = tuple(dataclasses.replace(s, at_rest=t) for s, t in zip(weights.samples, totals))
        last = dataclasses.replace(samples[-1], at_rest=None)
        weights = dataclasses.replace(weights, samples=samples, last=last)
        rank.training = dataclasses.replace(rank.training, weights=(weights,))
    return ranks


@pytest.mark.parametrize("at_rest", [[0, 0, 0], [0, None, None], [None, 0, 1]])
def test_weights_that_are_put_back_after_each_pass_have_not_diverged(at_rest):
    assert found(shifted(at_rest)) == []


@pytest.mark.parametrize("at_rest", [[1, 1, 1], [0, 1, 1], [None, None, None]])
def test_weights_that_are_not_seen_to_be_put_back_have(at_rest):
    assert found(shifted(at_rest)) == warned("replicas-diverged", 0, 1)


def test_a_minority_is_not_named_until_every_host_has_been_heard():
    ranks = trained(3, lambda n: {"totals": [1, 2 + n % 2, 3 + n % 2]})
    assert found(ranks[:2], {"heard_at": 0.0}) == []
    assert found(ranks[:2]) == warned("replicas-diverged", 0, 1)


def test_a_short_job_may_end_here_before_another_host_has_signed_in():
    ranks = trained(3, lambda n: {"totals": [1, 2 + n % 2, 3 + n % 2], "ended": True})
    assert found(ranks[:2], {"heard_at": 0.0, "is_assembling": True}) == []
    assert found(ranks[:2], {"heard_at": 0.0}) == warned("replicas-diverged", 0, 1)


def fed(words):
    return {"feeds": (Feed("m", tuple(Sample(n, 0, n, parts=words(n)) for n in range(1, 9))),)}


def test_the_same_batches_whatever_the_constant_inputs():
    ranks = trained(3, lambda rank: fed(lambda n: f"mask{rank} {n}-{rank == 1}"))
    assert found(ranks) == warned("duplicate-data", 0, 2)


@pytest.mark.parametrize("words", ["mask", "{n} {n}-{rank}", "{odd}", "{n}-{late}"])
def test_constant_shared_coarse_or_formerly_equal_inputs_are_not_duplicates(words):
    def describe(rank):
        return fed(lambda n: words.format(n=n, rank=rank, odd=n % 2, late=rank and n > 6))

    assert found(trained(2, describe)) == []


def sampled(**changes):
    usual = Epoch(1, 1, 0, 0, 90, 3, 0, True)

    def describe(n):
        own = {"rank": n, **{name: values[n] for name, values in changes.items()}}
        return {"epochs": (dataclasses.replace(usual, **own),)}

    return trained(3, describe)


@pytest.mark.parametrize(
    ("changes", "culprits", "words"),
    [
        ({"replicas": [3, 2, 3]}, [1], "replica count is 2"),
        ({"epoch": [1, 0, 0]}, [0], "set_epoch"),
        ({"rank": [0, 0, 0]}, [0, 1, 2], "rank is 0"),
    ],
)
def test_samplers_that_disagree(changes, culprits, words):
    assert found(sampled(**changes)) == warned("sampler-mismatch", *culprits)
    assert words in told(sampled(**changes))


@pytest.mark.parametrize(
    "changes",
    [
        {"replicas": [1, 1, 1], "rank": [0, 0, 0], "length": [5, 6, 7]},
        {"shuffle": [False] * 3, "seed": [0, 1, 2]},
        {"seed": [0, 1, 1], "epoch": [1, 0, 0]},
    ],
)
def test_samplers_that_may_differ(changes):
    assert found(sampled(**changes)) == []


def with_bad_losses(updates, spoilt):
    def describe(n):
        return {"feeds": (Feed("m", bad_losses=(BadLoss(updates[n], updates[n], ()),)),)}

    return trained(len(updates), describe, spoilt=spoilt)


def test_the_first_bad_loss_is_blamed_only_if_it_reached_the_weights():
    assert found(with_bad_losses([21, 20, 21], Spoilt(16, 32, 32))) == warned("non-finite", 1)
    assert found(with_bad_losses([21, 20, 21], None)) == []


def test_losses_that_turn_bad_together_name_no_rank():
    ranks = with_bad_losses([21, 21], Spoilt(16, 32, 32))
    assert found(ranks) == warned("non-finite")
    assert "step 20" in told(ranks) and "or else every rank's forward" in told(ranks)


def paced(waits, mean=0.1, runs=4, **more):
    def describe(n):
        own = {name: values[n] for name, values in more.items()}
        paces = (Pace(16 * k, 16, 16 * k, mean, waits(n, k), **own) for k in range(1, runs + 1))
        return {"paces": tuple(paces)}

    return trained(3, describe)


def test_a_straggler_stays_a_warning_and_is_measured():
    ranks = paced(lambda n, _: 0.002 if n == 2 else 0.042)
    assert found(ranks, strict=True) == warned("straggler", 2)
    assert all(words in told(ranks) for words in ("40 ms", "40%", "compute"))
    assert "data loading" in told(paced(lambda n, _: 0.04 * (n != 2), loading=[0, 0, 0.04]))


@pytest.mark.parametrize(
    "ranks",
    [
        paced(lambda n, run: 0.04 * (n != run % 3), runs=16),
        paced(lambda n, _: 0.04 * (n != 2), runs=2),
        paced(lambda n, _: 0.04 * (n != 2), mean=1.0),
        paced(lambda n, _: 0.002 * (n != 2), mean=0.003, runs=16),
        paced(lambda n, _: 0.04 * (n != 2), starved=[0, 0, 0.04]),
    ],
    ids=["by turns", "briefly", "slightly", "by microseconds", "for lack of a core"],
)
def test_ranks_that_are_late_but_no_stragglers(ranks):
    assert found(ranks) == []


def reducing(orders, signature=ALL_REDUCE, steps=(0, 0, 0)):
    ranks = world(len(orders))
    for rank, order in zip(ranks, orders):
        for name, step in zip(order, steps):
            rank.call(signature, at=site(ord(name), text=f"reduce({name})"), step=step)
    return ranks


def test_three_reductions_in_another_order():
    assert found(reducing(["abc", "bca", "abc"])) == warned("collective-crossed", 1)


def test_calls_crossed_through_a_helper_are_named_with_their_own_lines():
    ranks = world(2)
    for rank, order in zip(ranks, ["ab", "ba"]):
        for name in order:
            inner, outer = site(1, text="all_reduce(x)"), site(ord(name), text=f"mean({name})")
            rank.call(ALL_REDUCE, at=dataclasses.replace(inner, frames=inner.frames + outer.frames))
    assert "`mean(a)` (train.py:97)" in told(ranks) and "`mean(b)` (train.py:98)" in told(ranks)


@pytest.mark.parametrize(
    "ranks",
    [
        reducing(["ab", "cb"]),
        reducing(["xab", "aba"]),
        reducing(["ab", "ba"], steps=(1, 2)),
        reducing(["ab", "ba"], view.Signature("broadcast", "float32", 4, root=0)),
    ],
    ids=["another line", "an extra call", "two steps", "a root"],
)
def test_calls_from_different_lines_that_are_not_crossed(ranks):
    assert found(ranks) == []


def claiming(*claims):
    return trained(len(claims), lambda n: {"claims": claims[n]})


def claim(digest, number=1, history=0, key="size a.py:1"):
    return (Claim(key, "size", number, 0, digest, history, str(digest)),)


def test_values_that_differ_or_once_did():
    ranks = claiming(claim(5), claim(6), claim(5))
    assert found(ranks) == [("error", "values-differ", [1])]
    assert "6 on rank 1, 5 on ranks 0, 2" in told(ranks)
    assert "earlier call" in told(claiming(claim(5, 90, 1), claim(5, 90, 2)))


def test_values_of_other_calls_are_not_compared_and_a_late_rank_is_awaited():
    assert found(claiming(claim(5), claim(6, number=2), claim(7, key="size a.py:2"))) == []
    assert found(claiming(claim(5), claim(6), ())) == []
