"""Every way in which torch communicates is either hooked, or excused here with the reason.

A new release of torch fails this until its additions have been looked at.
"""

import re

import torch
import torch.distributed as dist

from ddpguard._capture import patches, torch_compat

METHODS = {
    "it does not communicate": """
        BackendType CUSTOM GLOO MPI NCCL UCC UNDEFINED XCCL Options _backend_id _device_types
        _enable_collectives_timing _get_backend _get_backend_name _get_sequence_number_for_group
        _has_hooks _id _pybind11_conduit_v1_ _register_backend _register_on_completion_hook
        _set_default_backend _set_group_desc _set_group_name _set_sequence_number_for_group
        bound_device_id boxed unbox get_backend get_group_store get_reconfigure_handle group_desc
        group_name name options rank size supports_reconfigure supports_window
        register_abort_hook register_post_hook register_pre_hook unregister_abort_hook
        unregister_post_hook unregister_pre_hook use_pg_for_symm_mem_rendezvous
    """,
    "it only makes the group's timeout longer": "_add_ephemeral_timeout",
    "it is recorded in the function of torch.distributed that calls it": "split_group shutdown",
    "docs/nccl.md lists it": "_wait_for_pending_works merge_remote_group new_window reconfigure",
}
OPERATORS = {
    "a hooked method of ProcessGroup calls it": (
        r"c10d::_?(allreduce|allgather|reduce|reduce_scatter|broadcast|gather|scatter|alltoall|send"
        r"|recv|recv_any_source|barrier|monitored_barrier)(_base|_into_tensor|_tensor)?(_coalesced)?_?"
    ),
    "it calls a hooked functional collective": r"(_c10d_functional_autograd|c10d_functional)::.*",
    "it does not communicate": r".*::(check_for_nan|_wrap_tensor_autograd|mesh_get_.*)",
    "docs/nccl.md lists it": r"symm_mem::.*",
}


def test_every_method_of_a_group_is_hooked_or_excused():
    hooked = {entry.name for entry in patches.PATCHES if entry.owner.endswith(":ProcessGroup")}
    excused = " ".join(METHODS.values()).split()
    names = {name for name in vars(dist.ProcessGroup) if not name.startswith("__")}
    assert sorted(names - hooked - set(excused)) == []


def test_every_distributed_operator_is_hooked_or_excused():
    names = {schema.name for schema in torch._C._jit_get_all_schemas()}
    distributed = {n for n in names if re.search("c10d|dtensor|symm|ccl|comm", n.split("::")[0])}
    excused = re.compile("|".join(OPERATORS.values()))
    rest = distributed - set(torch_compat.FUNCTIONAL_OPERATORS)
    assert sorted(name for name in rest if not excused.fullmatch(name)) == []
