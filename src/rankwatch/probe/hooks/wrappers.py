"""Sees where the forward pass of DDP or FSDP begins, and learns the job's layout from the parallel wrappers."""

from collections.abc import Callable
from typing import Any
from weakref import ref

import torch
from torch.nn.modules import module as modules
from torch.nn.parallel import DistributedDataParallel

from rankwatch.probe.checks.parameter_index import group_of, group_of_process_group
from rankwatch.probe.context import HookContext
from rankwatch.probe.guard import Hook


def install(context: HookContext, hook: Hook) -> None:
    def begin_forward(replicas: int, group: Any, inputs: object, syncs: bool) -> None:
        """Note a wrapper's forward pass. `group` is the process group or mesh of the data-parallel ranks."""
        timeline, checks = context.timeline, context.checks
        if replicas > (context.topology.replicas or 0):
            context.topology.replicas = replicas
            context.update_info(replicas=replicas)
            checks.group = _digest_of(group, replicas, context.info.world_size)
        context.inputs.see_wrapper(inputs)
        if replicas > 1 and torch.is_grad_enabled():
            timeline.batches.will_sync = bool(syncs)
            if checks.data.wanted:
                checks.data.hold_input(inputs)

    def before_ddp(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        wrapper = args[0]
        group = wrapper.process_group
        if not context.timeline.steps:
            context.checks.model = ref(wrapper)
        begin_forward(group.size(), group, args[1:] or kwargs, wrapper.require_backward_grad_sync)
        if wrapper.require_backward_grad_sync and torch.is_grad_enabled():
            context.traffic.expect_gradients(wrapper)

    @hook.guarded
    def before_fsdp2(state: Any, _module: object, inputs: object, keywords: object) -> None:
        group = _first_parameter_group(state)
        mesh = group.mesh_info.mesh if group else None
        syncs = bool(group and group.reduce_grads and group.all_reduce_grads)
        begin_forward(mesh.size() if mesh else 0, mesh, inputs or keywords, syncs)

    def wrap_fsdp2(module: Any) -> None:
        """Every sharded layer calls this method, and only the first call of a pass matters. So it is no bracket."""
        original = module.FSDPState._root_pre_forward

        def root_pre_forward(state: Any, *args: Any, **kwargs: Any) -> Any:
            if getattr(getattr(state, "_state_ctx", None), "iter_forward_root", None) is None:
                before_fsdp2(state, *args)
            return original(state, *args, **kwargs)

        hook.replace(module.FSDPState, "_root_pre_forward", root_pre_forward)

    def before_fsdp1(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        wrapper = args[0]
        if wrapper._is_root is not False:
            across = getattr(wrapper, "_inter_node_pg", None)
            replicas = wrapper.world_size * (across.size() if across else 1)
            begin_forward(replicas, wrapper.process_group, args[1:] or kwargs, wrapper._sync_gradients)

    def before_stage(args: tuple[Any, ...], _kwargs: object) -> None:
        if context.topology.stage is None:
            context.topology.stage = args[0].stage_index

    def before_join(args: tuple[Any, ...], _kwargs: object) -> None:
        if args[0]._enable and not context.info.uneven_steps:
            context.update_info(uneven_steps=True)

    def before_averaging(_args: object, _kwargs: object) -> None:
        context.checks.see_averager()

    def note_built(item: object, *_: object) -> None:
        context.checks.built.add(item)

    def later(module: str, owner: str, method: str, before: Callable[[Any, Any], None]) -> None:
        name = f"torch.distributed.{module}"
        context.when_imported(name, hook, lambda found: hook.bracket(getattr(found, owner), method, before))

    hook.bracket(DistributedDataParallel, "_pre_forward", before_ddp)
    # These find the script's modules as they are built. Unlike global forward hooks, they add nothing to a call.
    modules.register_module_module_registration_hook(hook.guarded(note_built))
    modules.register_module_parameter_registration_hook(hook.guarded(note_built))
    if torch.distributed.is_available():
        hook.bracket(torch.distributed.DeviceMesh, "__init__", lambda args, _: args[0], note_built)
    for module, owner in (
        ("averagers", "PeriodicModelAverager"),
        ("hierarchical_model_averager", "HierarchicalModelAverager"),
    ):
        later(f"algorithms.model_averaging.{module}", owner, "average_parameters", before_averaging)
    later("algorithms.join", "Join", "__enter__", before_join)
    context.when_imported("torch.distributed.fsdp._fully_shard._fsdp_state", hook, wrap_fsdp2)
    later("fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel", "forward", before_fsdp1)
    later("pipelining.stage", "_PipelineStageBase", "forward_one_chunk", before_stage)


def _first_parameter_group(root: Any) -> Any:
    """The first FSDP2 parameter group under a root, which may have none of its own.

    `all_states` is empty until the root's first forward pass.
    """
    for state in root._state_ctx.all_states or [root]:
        for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]:
            if group is not None:
                return group
    return None


def _digest_of(group: Any, replicas: int, world_size: int) -> int:
    """A number that identifies the set of ranks in a process group or mesh."""
    if replicas == world_size:
        return group_of(range(world_size))
    return group_of(group.mesh.flatten().tolist()) if hasattr(group, "mesh") else group_of_process_group(group)
