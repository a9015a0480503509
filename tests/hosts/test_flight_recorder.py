"""Each host saves the dumps of its own ranks."""

from support.flight_dumps import FAILS, needs_gloo_recorder, saved


@needs_gloo_recorder
def test_every_host_saves_and_names_its_dumps(hosts):
    jobs = hosts.run(FAILS, env={"TEST_VARIANT": "mismatch"})
    assert [list(saved(job)) for job in jobs] == [["gloo_rank_0", "gloo_rank_1"], ["gloo_rank_2"]]
    assert [job.output.count("Flight Recorder's dumps") for job in jobs] == [1, 1]
    assert "and 1 more such folder" in " ".join(hosts.merged_report().notes)
