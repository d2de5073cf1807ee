from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from rankwatch.profiling.names import name_modules


def linear():
    return nn.Linear(1, 1)


def names(*called):
    found = name_modules(called)
    return [tuple(dict.fromkeys(found[id(module)])) for module in called]


def test_only_repeats_fold():
    plain = nn.Sequential(linear(), nn.ReLU(), linear())
    assert names(plain, *plain) == [("Sequential",), ("0",), ("1",), ("2",)]
    tower = nn.Sequential(nn.Embedding(1, 1), *(linear() for _ in range(3)), nn.Softmax())
    assert names(tower, *tower)[1:] == [("0",), ("1", "*"), ("2", "*"), ("3", "*"), ("4",)]
    deep = nn.Sequential(*(layer for _ in range(3) for layer in (linear(), nn.ReLU())))
    assert names(deep, *deep)[1:3] == [("0", "*[Linear]"), ("1", "*[ReLU]")]


def test_a_parent_that_is_never_called_still_names_its_children():
    parent = nn.ModuleDict({"generator": nn.Sequential(linear()), "critic": nn.Sequential(linear())})
    assert names(parent.generator, parent.generator[0], parent.critic) == [
        ("generator",),
        ("generator.0",),
        ("critic",),
    ]


def test_further_models_are_told_apart_and_a_slice_is_no_model():
    student, teacher, loss = nn.Sequential(linear(), nn.ReLU()), nn.Sequential(linear()), nn.MSELoss()
    part = student[1:]
    assert names(teacher, teacher[0], student, student[0], part[0], loss) == [
        ("Sequential#2",),
        ("Sequential#2.0",),
        ("Sequential",),
        ("0",),
        ("1",),
        ("MSELoss",),
    ]


def test_a_wrapper_has_the_name_of_what_it_wraps():
    inner = linear()
    model = nn.Sequential(linear(), checkpoint_wrapper(inner))
    outer = nn.DataParallel(model)
    assert names(outer, model, model[1], inner) == [("Sequential",)] * 2 + [("1", "*")] * 2


def test_cycles_and_half_built_modules_do_no_harm():
    model, _half_built = nn.Sequential(linear()), nn.Module.__new__(nn.Module)
    model[0].parent = model
    assert names(model, model[0]) == [("Sequential",), ("0",)]
