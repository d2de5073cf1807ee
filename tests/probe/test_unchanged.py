"""Things that torch does by identity, hash or type, and that a careless wrapper breaks."""

import pickle

import torch
import torch._inductor.lowering
import torch.distributed as dist
from support.training import WIDTH, train_step
from torch import save

WAIT_TENSOR = torch.ops._c10d_functional.wait_tensor


def test_tables_built_before_init_still_hold_wait_tensor(watch):
    operators = {WAIT_TENSOR, WAIT_TENSOR.default}
    watch()
    assert WAIT_TENSOR in operators and WAIT_TENSOR.default in operators
    assert WAIT_TENSOR.default in torch._inductor.lowering.lowerings
    assert WAIT_TENSOR.default in torch.fx.node._side_effectful_functions


def test_torchscript_and_pickle(watched):
    def waits_and_saves(x: torch.Tensor, path: str):
        torch.save(torch.ops._c10d_functional.wait_tensor(x), path)

    assert "wait_tensor" in torch.jit.script(waits_and_saves).code
    assert pickle.loads(pickle.dumps(save)) is save


def test_a_custom_optimizer_still_compiles_whole_beside_a_built_in_one(watched):
    class Plain(torch.optim.Optimizer):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.data.add_(1)

    torch._dynamo.reset()
    model = torch.nn.Linear(WIDTH, 1)
    built_in = torch.optim.SGD(model.parameters(), lr=0.0)
    built_in.step = torch.compile(built_in.step, backend="eager")
    watched.time.sleep(1)
    train_step(model, built_in, torch.ones(WIDTH))
    before = model.bias.item()
    torch.compile(Plain(model.parameters(), {}).step, backend="eager", fullgraph=True)()
    assert (watched.steps, round(model.bias.item() - before, 3)) == (1, 1)


def test_python_subclasses_reach_their_native_base(watch):
    class Store(dist.Store):
        pass

    class Group(dist.ProcessGroup):
        def allreduce(self, *arguments):
            return super().allreduce(*arguments)

    def failures():
        for call in (
            lambda: Group(0, 1).allreduce([torch.ones(1)]),
            lambda: Group(0, 1).barrier(),
            lambda: Store().get("a"),
        ):
            try:
                call()
            except RuntimeError as error:
                yield type(error), str(error)[:40]

    unwatched = list(failures())
    watch(world_size=2)
    assert list(failures()) == unwatched and len(unwatched) == 3
