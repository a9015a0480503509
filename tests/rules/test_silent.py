"""The rules for silent failures, on plain records. tests/silent runs them on real training."""

import dataclasses
import random

import pytest
from support.records import ALL_REDUCE, found, site, told, world

from ddpguard._diagnose import engine
from ddpguard._diagnose.rules.silent import divergence, stragglers
from ddpguard._model import facts, view
from ddpguard._model.training import (
    LOADS,
    LOSSES,
    WEIGHTS,
    AssertedValue,
    BadLoss,
    BatchSamples,
    Epoch,
    Load,
    NonFinite,
    Sample,
    StepTiming,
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


def amend(rank, sample=None, **fields):
    """Change its weights' fields, and each of their samples by `sample`."""
    (weights,) = rank.training.weights
    samples = tuple(map(sample, weights.samples)) if sample else weights.samples
    weights = dataclasses.replace(weights, samples=samples, **fields)
    rank.training = dataclasses.replace(rank.training, weights=(weights,))


def noisy(seed_of, count=8, dimensions=32, settings=("", "")):
    """Two ranks that differ in each sample, in the direction drawn from `seed_of(number)`."""
    ranks = trained(2, lambda n: {"totals": [n] * count})
    for rank in ranks:

        def with_sums(sample, n=rank.rank):
            draw = random.Random(seed_of(sample.number))
            sums = [sample.number + n * draw.gauss(0, 1) for _ in range(dimensions)]
            return dataclasses.replace(sample, sums=pack_parts(sums, "d"), settings=settings[n])

        amend(rank, with_sums)
    return ranks


@pytest.mark.parametrize("dimensions", [3, 5, 32])
@pytest.mark.parametrize("count", [2, 3, 8])
def test_a_difference_that_is_new_in_each_sample_is_noise(count, dimensions):
    for job in range(50):
        assert found(noisy(lambda n, job=job: f"{job} {n}", count, dimensions)) == []


def test_a_difference_that_keeps_its_direction_or_has_a_cause_is_no_noise():
    diverged = warned("replicas-diverged", 0, 1)
    assert found(noisy(lambda _: 0, count=2)) == diverged
    assert found(noisy(lambda n: min(n, 4), count=10)) == diverged
    assert found(noisy(lambda n: n, settings=("lr=1", "lr=2"))) == diverged


def test_a_rank_that_diverges_later_is_named_too():
    ranks = trained(5, lambda n: {"totals": [1, *[2 + (n == 1)] * 2, *[3 + n * (n in (1, 3))] * 2]})
    assert found(ranks) == warned("replicas-diverged", 1) + warned("replicas-diverged", 3)


def test_a_rank_whose_check_of_weights_is_off_is_left_out():
    def describe(n):
        return {"totals": [1, 2 + n % 2, 3 + n % 2], "off": (WEIGHTS,) * (n == off)}

    off = 1
    assert found(trained(3, describe)) == []
    off = 0
    assert found(trained(3, describe)) == warned("replicas-diverged", 1, 2)


def test_a_load_is_not_blamed_if_another_ranks_loads_went_unseen():
    def describe(n):
        return {"totals": [n, n], "loads": (Load("model", 0),) * (n == 0), "off": off * (n == 1)}

    off = ()
    assert "only rank 0 loaded" in told(trained(2, describe))
    off = (LOADS,)
    assert "loaded" not in told(trained(2, describe))


def disproof(totals, final=None, weights=None, **fields):
    """What becomes of a warning about rank 1, given its later totals. The others' are 0."""
    earlier = trained(3, lambda n: {"totals": [0, n == 1, n == 1]})
    (finding,) = divergence.findings(view.job_of(earlier))
    ranks = trained(3, lambda n: {"totals": [t * (n == 1) for t in totals], **fields})
    for rank in ranks:
        end = final and dataclasses.replace(
            final, settings=final.settings and f"{final.settings}{rank.rank}"
        )
        amend(rank, final=end, **(weights or {}))
    return engine.disproved(view.job_of(ranks), finding)


def test_weights_that_are_averaged_after_all_disprove_the_warning():
    assert disproof([0, 1, 1, 0]) == "the weights are equal again on all replicas at step 4"
    assert "step 9" in disproof([0, 1, 1], Sample(9, 0, 9))
    assert "step 4" in disproof([0, 1, 1, 0, 1], weights={"bypassed": 9, "shared_by_hand": True})


@pytest.mark.parametrize(
    "later",
    [
        {"totals": [0, 1, 1, 1]},
        {"totals": [0]},
        {"totals": []},
        {"totals": [0, 1, 1, 0, 1]},
        {"totals": [0, 1, 1], "weights": {"bypassed": 9, "shared_by_hand": True}},
        {"totals": [0, 1, 1], "weights": {"last": Sample(9, 0, 9)}},
        {"totals": [0, 1, 1], "final": Sample(9, 0, 9), "loads": (Load("model", 9),)},
        {"totals": [0, 1, 1], "final": Sample(9, 0, 9), "off": (LOADS,)},
        {"totals": [0, 1, 1], "final": Sample(9, 0, 9, settings="lr=")},
        {"totals": [0, 1, 1, 0], "weights": {"spoilt": NonFinite(4, 5, 5)}},
    ],
    ids=str,
)
def test_missing_samples_and_a_hidden_divergence_disprove_nothing(later):
    assert disproof(**later) == ""


def test_a_healthy_model_and_equal_weights_disprove_no_other_warning():
    ranks = trained(2, lambda n: {"totals": [0, n, n, 0]})
    for rank, other in zip(ranks, trained(2, lambda n: {"totals": [0, n, n, n]})):
        second = dataclasses.replace(other.training.weights[0], key="other")
        rank.training = dataclasses.replace(rank.training, weights=(*rank.training.weights, second))
    (verdict,) = engine.diagnose(view.job_of(ranks))
    assert engine.disproved(view.job_of(ranks), verdict.finding) == ""
    healed = view.job_of(trained(2, lambda n: {"totals": [0, n, n, 0]}))
    assert engine.disproved(healed, verdict.finding)
    assert engine.disproved(healed, dataclasses.replace(verdict.finding, code="straggler")) == ""


def test_a_minority_is_not_named_until_every_host_has_been_heard():
    ranks = trained(3, lambda n: {"totals": [1, 2 + n % 2, 3 + n % 2]})
    assert found(ranks[:2], {"heard_at": 0.0}) == []
    assert found(ranks[:2]) == warned("replicas-diverged", 0, 1)


def test_a_short_job_may_end_here_before_another_host_has_signed_in():
    ranks = trained(3, lambda n: {"totals": [1, 2 + n % 2, 3 + n % 2], "ended": True})
    assert found(ranks[:2], {"heard_at": 0.0, "is_assembling": True}) == []
    assert found(ranks[:2], {"heard_at": 0.0}) == warned("replicas-diverged", 0, 1)


def fed(words, **fields):
    batches = tuple(Sample(n, 0, n, parts=words(n), **fields) for n in range(1, 9))
    return {"feeds": (BatchSamples("m", batches),)}


def test_the_same_batches_whatever_the_constant_inputs():
    ranks = trained(3, lambda rank: fed(lambda n: f"mask{rank} {n}-{rank == 1}"))
    assert found(ranks) == warned("duplicate-data", 0, 2)


@pytest.mark.parametrize("words", ["mask", "{n} {n}-{rank}", "{odd}", "{n}-{late}"])
def test_constant_shared_coarse_or_formerly_equal_inputs_are_not_duplicates(words):
    def describe(rank):
        return fed(lambda n: words.format(n=n, rank=rank, odd=n % 2, late=rank and n > 6))

    assert found(trained(2, describe)) == []


@pytest.mark.parametrize(
    ("words", "sizes", "is_duplicate"),
    [
        ("{n} shard{rank}", "1 256", False),
        ("{n} shard{rank}", "256 256", False),
        ("{n} ?", "32 256", False),
        ("{n}", "1", False),
        ("{n} mask{rank}", "256 32", True),
        ("{n} mask", "32 256", True),
    ],
)
def test_inputs_that_vary_alike_count_only_if_they_are_the_data(words, sizes, is_duplicate):
    ranks = trained(2, lambda rank: fed(lambda n: words.format(n=n, rank=rank), sizes=sizes))
    assert found(ranks) == warned("duplicate-data", 0, 1) * is_duplicate


def test_ranks_that_get_other_losses_from_one_batch_divide_the_work():
    assert found(trained(2, lambda rank: fed(str, loss=rank / 10))) == []
    assert found(trained(2, lambda rank: fed(str, loss=rank / 1e6))) == warned(
        "duplicate-data", 0, 1
    )


def test_ranks_with_a_group_of_their_own_may_share_their_batches():
    ranks = trained(4, lambda rank: fed(lambda n: f"{n}-{rank // 2}"))
    for rank in ranks:
        rank.groups = [facts.Group("1", "0-1"), facts.Group("2", "0-3")]
    assert found(ranks) == warned("duplicate-data", 2, 3)


def test_ranks_that_begin_to_share_their_batches_later_are_named_too():
    ranks = trained(4, lambda r: fed(lambda n: f"{n}-{r // 2 if r < 2 or n > 2 else r}"))
    assert found(ranks) == warned("duplicate-data", 0, 1) + warned("duplicate-data", 2, 3)


def in_pairs(batch_of, seeds=(0, 0, 0, 0)):
    """Four ranks whose samplers have two shares."""

    def describe(n):
        epoch = Epoch(1, 1, seeds[n], 0, 90, 2, n % 2, True)
        return {"epochs": (epoch,), **fed(lambda number: f"{number}-{batch_of(n)}")}

    return trained(4, describe)


def test_ranks_may_read_the_same_share_unless_they_get_the_same_batches():
    assert found(in_pairs(lambda n: n)) == []
    assert found(in_pairs(lambda n: n, seeds=(0, 0, 1, 1))) == []
    assert found(in_pairs(lambda n: n % 2)) == warned("sampler-mismatch", 0, 1, 2, 3)
    assert "seed is" in told(in_pairs(lambda n: n, seeds=(0, 1, 2, 3)))


def test_a_sampler_that_goes_wrong_in_a_later_epoch_is_named_too():
    def describe(n):
        return {"epochs": tuple(Epoch(k, k, int(n == k), 0, 90, 3, n, True) for k in (1, 2))}

    expected = warned("sampler-mismatch", 1) + warned("sampler-mismatch", 2)
    assert found(trained(3, describe)) == expected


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
        return {"feeds": (BatchSamples("m", bad_losses=(BadLoss(updates[n], updates[n], ()),)),)}

    return trained(len(updates), describe, spoilt=spoilt)


def test_the_first_bad_loss_is_blamed_only_if_it_reached_the_weights():
    assert found(with_bad_losses([21, 20, 21], NonFinite(16, 32, 32))) == warned("non-finite", 1)
    assert found(with_bad_losses([21, 20, 21], None)) == []


def test_losses_that_turn_bad_together_name_no_rank():
    ranks = with_bad_losses([21, 21], NonFinite(16, 32, 32))
    assert found(ranks) == warned("non-finite")
    assert "step 20" in told(ranks) and "or else every rank's forward" in told(ranks)


def test_no_rank_is_blamed_for_a_nan_if_the_losses_of_one_went_unseen():
    ranks = with_bad_losses([21, 20, 21], NonFinite(16, 32, 32))
    ranks[1].training = dataclasses.replace(ranks[1].training, feeds=(), off=(LOSSES,))
    assert found(ranks) == warned("non-finite")
    assert "losses of rank 1 were not checked" in told(ranks)


def test_a_rank_whose_weights_went_unseen_is_not_taken_for_finite():
    ranks = with_bad_losses([21, 21], NonFinite(16, 32, 32))
    amend(ranks[1], spoilt=None)
    ranks[1].training = dataclasses.replace(ranks[1].training, off=(WEIGHTS,))
    assert found(ranks) == warned("non-finite")


def paced(waits, mean=0.1, runs=4, **more):
    def describe(n):
        own = {name: values[n] for name, values in more.items()}
        paces = (
            StepTiming(16 * k, 16, 16 * k, mean, waits(n, k), **own) for k in range(1, runs + 1)
        )
        return {"paces": tuple(paces)}

    return trained(3, describe)


def test_a_straggler_stays_a_warning_and_is_measured():
    ranks = paced(lambda n, _: 0.002 if n == 2 else 0.042)
    assert found(ranks, strict=True) == warned("straggler", 2)
    assert all(words in told(ranks) for words in ("40 ms", "40%", "compute"))
    assert "data loading" in told(paced(lambda n, _: 0.04 * (n != 2), loading=[0, 0, 0.04]))


def test_a_later_straggler_is_named_while_the_first_is_on_record():
    ranks = paced(lambda n, run: 0.04 * (n != (1 if run < 6 else 2)), runs=12)
    assert found(ranks) == warned("straggler", 1) + warned("straggler", 2)


def test_a_straggler_that_joins_another_is_named_and_neither_twice():
    def describe(n):
        waits = ((k, 0.04 * (n != 1 and (n != 3 or k < 6))) for k in range(1, 13))
        return {"paces": tuple(StepTiming(16 * k, 16, 16 * k, 0.1, waited) for k, waited in waits)}

    findings = stragglers.findings(view.job_of(trained(5, describe)))
    assert [finding.culprit_ranks for finding in findings] == [[1], [3]]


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


def test_a_later_crossing_by_another_rank_is_named_too():
    ranks = reducing(["abxab", "baxab", "abxba"], steps=[0] * 5)
    assert found(ranks) == warned("collective-crossed", 1) + warned("collective-crossed", 2)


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
    return (AssertedValue(key, "size", number, 0, digest, history, str(digest)),)


def test_values_that_differ_or_once_did():
    ranks = claiming(claim(5), claim(6), claim(5))
    assert found(ranks) == [("error", "values-differ", [1])]
    assert "6 on rank 1, 5 on ranks 0, 2" in told(ranks)
    assert "earlier call" in told(claiming(claim(5, 90, 1), claim(5, 90, 2)))


def test_values_of_other_calls_are_not_compared_and_a_late_rank_is_awaited():
    assert found(claiming(claim(5), claim(6, number=2), claim(7, key="size a.py:2"))) == []
    assert found(claiming(claim(5), claim(6), ())) == []


def test_values_from_before_set_up_await_a_rank_that_is_still_starting():
    early = claiming(claim(5), claim(6), claim(5))[:2]
    assert found(early) == [("error", "values-differ", [0, 1])]
    assert found([rank.sets_up(ago=0.1) for rank in early]) == []
