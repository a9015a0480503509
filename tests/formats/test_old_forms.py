"""Text in stored records that code still has to read keeps its meaning."""

import json

import pytest

from ddpguard._model import facts
from ddpguard._model.finding import Finding
from ddpguard._model.training import BadLoss
from ddpguard._record import codec


def load(kind, **fields):
    return codec.loads(kind, json.dumps(fields).encode())


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"inputs": ["input 0 held NaN"]}, True),
        ({"inputs": ["mask held infinity"]}, True),
        ({"inputs": ["bias held -inf, as a mask may"]}, False),
        ({"inputs": ["bias held -inf, as a mask may", "x held NaN"]}, True),
        ({}, False),
        ({"inputs": ["in other words"], "from_input": False}, False),
        ({"inputs": ["x held -inf, as a mask may"], "from_input": True}, True),
    ],
)
def test_a_bad_loss_tells_whether_it_came_with_the_input(fields, expected):
    assert load(BadLoss, update=1, step=1, **fields).came_with_input is expected


def test_a_finding_that_was_stored_without_masks_gets_them():
    head = "`config` differs between ranks at step 3: config['password'] is"
    finding = load(
        Finding,
        code="values-differ",
        severity="error",
        confidence="proven",
        summary=f"{head} 'one' on rank 1, 'two' on ranks 0, 2",
        culprit_ranks=[1],
        evidence=["config.api_key is 'three' on rank 1, missing on ranks 0, 2"],
    )
    assert finding.summary == f"{head} *** on rank 1, *** on ranks 0, 2"
    assert finding.evidence == ["config.api_key is *** on rank 1, missing on ranks 0, 2"]


def test_keys_keep_their_form():
    collectives = facts.channel_key("3", "0-1,4", "nccl")
    key = facts.message_key(collectives, 4, 0, 7)
    assert (facts.group_key("3", "0-1,4"), key) == ("3|0-1,4", "3|0-1,4|nccl|4>0|7")
    assert facts.members_in(key) == facts.members_in("3|0-1,4") == (0, 1, 4)
    from_any = facts.Channel(key, "3", "0-1,4", source=4, target=0, tag=7).key_from(None)
    assert from_any == "3|0-1,4|nccl|None>0|7"
    assert facts.is_from_any_rank(from_any) and not facts.is_from_any_rank(key)


@pytest.mark.parametrize(("path", "label"), [("head.norm", "head.norm (Norm)"), ("", "Norm")])
def test_module_labels_keep_their_form(path, label):
    assert facts.module_label(path, "Norm") == label
    assert facts.CallSite(module=label).is_in_submodule is bool(path)
