import pytest
from support.records import NOW, Rank, found, site, told, world

from ddpguard._model import facts

FAILURE = facts.Raised("ValueError", "environment variable RANK expected", at=NOW - 5)


@pytest.mark.parametrize(
    ("environ", "hint"),
    [
        ({}, "torchrun"),
        ({"SLURM_PROCID": "0"}, "SLURM_NTASKS"),
        ({"OMPI_COMM_WORLD_RANK": "0"}, "mpirun"),
    ],
)
def test_missing_variables_count_only_if_the_process_ends_of_them(environ, hint):
    rank = Rank(0, 1, **environ).sets_up(values={}, failure=FAILURE)
    assert found([rank]) == []
    assert found([rank.raises()]) == [("error", "launch-env-invalid", [0])]
    assert hint in told([rank])


def test_a_late_node_is_a_warning_and_never_a_stop():
    ranks = [rank.sets_up(ago=600) for rank in world(4)[:2]]
    assert found(ranks, strict=True) == [("warning", "rank-missing", [2, 3])]
    assert found(ranks, warn_after=900) == []


@pytest.mark.parametrize("phase", [facts.SETUP, facts.READY])
def test_the_wait_for_a_late_rank_is_not_held_against_the_network(phase):
    early, late = world(2)
    early.sets_up(ago=600)
    assert found([early, late.sets_up(ago=0.1, phase=phase)], timeout=500) == []
    assert found([early, late.sets_up(ago=400, phase=phase)]) == [
        ("warning", "transport-stalled", [])
    ]


@pytest.mark.parametrize("problem", ["refused", "unresolvable", "silent"])
def test_a_store_that_does_not_answer(problem):
    ranks = [Rank(1, 2).sets_up(ago=100)]
    assert [verdict[:2] for verdict in found(ranks, {"store_problem": problem})] == [
        ("warning", "store-unreachable")
    ]
    assert found(ranks, {"store_problem": problem, "starting": {0: site(1)}}) == [
        ("warning", "rank-missing", [0])
    ]


def slurm(tasks, nodes, host):
    environ = {"SLURM_NTASKS": str(tasks), "SLURM_STEP_NUM_NODES": str(nodes)}
    return [Rank(n, 4, SLURM_PROCID=str(n), **environ).sets_up(ago=30, host=host) for n in range(2)]


def test_a_loopback_master_is_wrong_for_several_hosts_only():
    assert found(slurm(4, 2, "127.0.0.1")) == [("error", "launch-env-invalid", [0, 1])]
    assert found(slurm(4, 1, "127.0.0.1")) == found(slurm(4, 2, "node0")) == []


def test_slurm_counts_that_disagree_explain_a_wait():
    assert found(slurm(2, 1, "node0")) == []
    assert found(slurm(2, 1, "node0"), warn_after=10) == [("warning", "launch-env-invalid", [0, 1])]


def test_two_agents_on_one_host_may_use_loopback():
    assert found([Rank(0, 2, LOCAL_WORLD_SIZE="1").sets_up(host="127.0.0.1")]) == []


def test_a_helper_process_with_a_ranks_variables_is_no_duplicate():
    helper = Rank(0, 2)
    helper.status.phase = facts.STARTING
    ranks = [rank.sets_up() for rank in world(2)]
    assert found([helper, *ranks]) == []
    assert found([helper.sets_up(), *ranks]) == [("error", "rank-duplicate", [0])]


def test_in_a_tie_of_world_sizes_rank_0s_stands():
    assert found([Rank(0, 2).sets_up(), Rank(1, 3).sets_up()]) == [
        ("error", "world-size-mismatch", [1])
    ]


def test_versions():
    ranks = world(3)
    assert found(ranks) == []
    ranks[2].identity.versions["torch"] = "2.3.1"
    assert found(ranks) == [("warning", "version-mismatch", [2])]


@pytest.mark.parametrize(("timeout", "warns"), [(600.0, True), (30.0, False), (7200.0, False)])
def test_only_a_group_that_fell_back_to_the_default_timeout_is_warned_of(timeout, warns):
    rank = Rank(0, 1).sets_up(phase=facts.READY, timeout=7200.0, timeout_given=True)
    rank.groups = [facts.Group("1", "0", site(6), timeout)]
    assert bool(found([rank])) == warns


def test_a_name_that_does_not_resolve_is_warned_of_sooner_than_a_late_master():
    ranks = [Rank(1, 2).sets_up(ago=15)]
    assert found(ranks, {"store_problem": "unresolvable"}) == [("warning", "store-unreachable", [])]
    assert found(ranks, {"store_problem": "refused"}) == []
