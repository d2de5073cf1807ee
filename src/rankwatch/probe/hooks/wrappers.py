"""Sees where the forward pass of DDP or FSDP begins, and learns the job's layout from the parallel wrappers."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.nn.parallel import DistributedDataParallel

from rankwatch.probe.batch_size import batch_size
from rankwatch.probe.guard import Hook

if TYPE_CHECKING:
    from rankwatch.probe.probe import Probe


def install(probe: Probe, hook: Hook) -> None:
    def begin_forward(replicas: int, inputs: object) -> None:
        if replicas > (probe.topology.replicas or 0):
            probe.topology.replicas = replicas
            probe.describe(replicas=replicas)
        if probe.timeline.lacks_batch():
            probe.timeline.begin_forward(batch_size(inputs))

    def before_ddp(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        begin_forward(args[0].process_group.size(), args[1:] or kwargs)

    def before_fsdp2(args: tuple[Any, ...], _kwargs: object) -> None:
        state, _module, inputs, keywords = args
        if state._state_ctx.iter_forward_root is None:
            begin_forward(_mesh_size(state), inputs or keywords)

    def before_fsdp1(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        wrapper = args[0]
        if wrapper._is_root is not False:
            across = getattr(wrapper, "_inter_node_pg", None)
            begin_forward(wrapper.world_size * (across.size() if across else 1), args[1:] or kwargs)

    def before_stage(args: tuple[Any, ...], _kwargs: object) -> None:
        if probe.topology.stage is None:
            probe.topology.stage = args[0].stage_index

    def before_join(args: tuple[Any, ...], _kwargs: object) -> None:
        if args[0]._enable and not probe.info.uneven_steps:
            probe.describe(uneven_steps=True)

    def later(module: str, owner: str, method: str, before: Callable[[Any, Any], None]) -> None:
        name = f"torch.distributed.{module}"
        probe.when_imported(name, hook, lambda found: hook.bracket(getattr(found, owner), method, before))

    hook.bracket(DistributedDataParallel, "_pre_forward", before_ddp)
    later("algorithms.join", "Join", "__enter__", before_join)
    later("fsdp._fully_shard._fsdp_state", "FSDPState", "_root_pre_forward", before_fsdp2)
    later("fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel", "forward", before_fsdp1)
    later("pipelining.stage", "_PipelineStageBase", "forward_one_chunk", before_stage)


def _mesh_size(root: Any) -> int:
    """The root may hold no parameter of its own. Its states are listed from its first forward pass on."""
    for state in root._state_ctx.all_states or [root]:
        for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]:
            if group is not None:
                return int(group.mesh_info.mesh.size())
    return 0
