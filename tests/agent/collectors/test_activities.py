from collections import Counter

import pytest

from rankwatch.agent.collectors.activities import classify
from rankwatch.agent.collectors.cores import usable_cores
from rankwatch.base.frames import Frame, TrainingLoop
from rankwatch.schema.script_facts import Activity

SCRIPT = """\
for epoch in range(3):
    random.shuffle(rows)
    for raw in loader:
        x = augment(raw)
        parts = []
        parts.append(mix(x))
        output = model(parts)
        accuracy = score(
            output)
        loss = penalty(output)
        loss.backward()
        clip_grad_norm_(weights, 1.0)
        dist.all_reduce(accuracy)
        post(accuracy)
        torch.save(state, path)
plot(history)
"""
TORCH = "/env/site-packages/torch"
INNER = {
    3: Frame(f"{TORCH}/utils/data/dataloader.py", 1, "__next__"),
    7: Frame(f"{TORCH}/nn/modules/module.py", 1, "_call_impl"),
    11: Frame(f"{TORCH}/autograd/graph.py", 1, "_engine_run_backward"),
    12: Frame(f"{TORCH}/nn/utils/clip_grad.py", 1, "clip_grad_norm_"),
    13: Frame(f"{TORCH}/distributed/distributed_c10d.py", 1, "all_reduce"),
    15: Frame(f"{TORCH}/serialization.py", 1, "save"),
}


def activities(path):
    stacks = [(INNER.get(line), Frame(str(path), line, "<module>")) for line in range(2, 17)]
    counts = classify(
        Counter(tuple(filter(None, frames)) for frames in stacks), TrainingLoop(data_lines=((str(path), 4, 4),))
    )
    return {where.line: activity for where, activity in counts}


def test_only_statements_whose_results_training_never_uses_are_aside(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    assert activities(tmp_path / "train.py") == {
        2: Activity.SHUFFLING,
        3: Activity.LOADING,
        4: Activity.MAKING,
        **dict.fromkeys((5, 6, 10), Activity.SCRIPT),
        **dict.fromkeys((7, 11), Activity.TRAINING),
        **dict.fromkeys((8, 9, 14), Activity.ASIDE),
        12: Activity.UPKEEP,
        13: Activity.WAITING,
    }


@pytest.mark.parametrize("text", [None, "def broken(:\n" * 20])
def test_nothing_is_aside_in_a_script_that_cannot_be_read(tmp_path, text):
    if text:
        (tmp_path / "train.py").write_text(text)
    assert Activity.ASIDE not in activities(tmp_path / "train.py").values()


def test_a_containers_quota_limits_its_cores(tmp_path):
    allowed = usable_cores([0], tmp_path)
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert usable_cores([0], tmp_path) == allowed >= 1
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    assert usable_cores([0], tmp_path) == 0.5
    assert usable_cores([], tmp_path) is None
