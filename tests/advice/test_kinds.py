"""Each kind's prediction, against the time of the same seeded job with the change made."""

from dataclasses import replace

import numpy as np
import pytest
from support.advised import STEPS, Steps, at, every, sampled

from rankwatch.schema.script_facts import Accumulation, Activity, LoaderFacts, Padding, Recompiles, ScriptFacts

DDP = ScriptFacts(is_ddp=True, backward_line=at(9), accumulation=Accumulation(passes=1, synced_passes=1))


def gains(advice, kind, wasteful, cured):
    assert (advice.kind, advice.speedup_ratio) == (kind, pytest.approx(wasteful.seconds / cured.seconds, rel=0.02))


def loader(**settings):
    return ScriptFacts(loader=LoaderFacts(where=at(2), **settings))


def test_input_asks_for_the_workers_that_keep_up_and_names_the_line():
    job = Steps(data=0.21)
    advice = job.only(loader(), sampled((5, "decode()", Activity.LOADING, 0.6), cores=32, busy_cores=4))
    gains(advice, "input", job, Steps(data=0.003))
    assert (advice.where, advice.source, advice.ranks) == (at(5), "decode()", ())
    assert "num_workers=3" in advice.change
    assert "28.0 of the node's 32 cores" in advice.summary


def test_input_with_workers_gains_only_the_wait_and_names_the_workers_line():
    job = Steps(data=0.11)
    node = sampled((8, "for batch in loader:", Activity.LOADING, 0.5), (5, "decode()", Activity.WORKER, 0.9))
    advice = job.only(replace(loader(num_workers=2), trainer="transformers"), node)
    gains(advice, "input", job, Steps())
    assert advice.where == at(5)
    assert "dataloader_num_workers=6" in advice.change


def test_work_on_a_batch_after_the_loader_is_moved_into_the_data_set():
    advice = Steps(data=0.05).only(loader(num_workers=8), sampled((5, "x = augment(x)", Activity.MAKING, 0.33)))
    assert (advice.where, "into a Dataset" in advice.change) == (at(5), True)


def test_a_prefetching_thread_counts_as_one_worker():
    node = sampled((8, "batch = queue.get()", Activity.MAKING, 0.5), (3, "decode()", Activity.WORKER, 0.98))
    advice = Steps(data=0.11).only(node=node)
    assert (advice.where, "num_workers=3" in advice.change) == (at(3), True)


def test_taking_batches_from_workers_that_keep_up_is_no_reason_for_more():
    node = sampled((8, "for batch in loader:", Activity.RECEIVING, 0.1))
    assert Steps(data=0.012).report(loader(num_workers=2), node).advice == ()


def test_input_gains_no_more_than_the_free_cores_allow():
    job = Steps(data=0.2)
    assert job.only(loader(), sampled(cores=8, busy_cores=4)).speedup_ratio == pytest.approx(0.3 / 0.153, rel=0.01)
    assert "num_workers" not in job.only(loader(), sampled(cores=4, busy_cores=3.9)).change


def test_epoch_start_is_not_also_input():
    job = Steps(data=every(20, 1.0), epoch_start_seconds=every(20, 1.0))
    advice = job.only(loader(num_workers=4))
    gains(advice, "epoch_start", job, Steps())
    assert (advice.where, advice.change) == (at(2), "DataLoader(..., num_workers=4, persistent_workers=True)")
    assert "every 20 steps" in advice.summary
    assert "persistent_workers" not in job.only(loader(num_workers=4, persistent_workers=True)).change


def test_shuffling_is_epoch_start_between_epochs_and_python_in_every_step():
    node = sampled((4, "random.shuffle(rows)", Activity.SHUFFLING, 0.3))
    job = Steps(other=every(20, 1.0))
    gains(job.only(loader(), node), "epoch_start", job, Steps(other=0))
    assert Steps(other=0.05).only(loader(), node).kind == "python"


def test_python_on_one_rank_is_one_loss_and_spares_what_training_needs():
    job = Steps(other=every(1, 0.05, only=0) + 0.02)
    node = sampled((7, "post(loss)", Activity.ASIDE, 0.29), (6, "clip_grad_norm_(weights, 1)", Activity.UPKEEP, 0.117))
    advice = job.only(node=node)
    gains(advice, "python", job, Steps(other=0.02))
    assert (advice.where, advice.ranks) == (at(7), (0,))
    assert advice.change.endswith("\n    post(loss)")


def test_python_before_the_backward_pass_is_known_from_samples():
    job = Steps(forward=0.08)
    advice = job.only(node=sampled((7, "log(output)", Activity.ASIDE, 0.33), aside_in_forward_ratio=0.33))
    gains(advice, "python", job, Steps())


def test_a_line_that_explains_little_is_not_named():
    assert Steps(other=every(20, 1.0)).only(node=sampled((7, "step += 1", Activity.ASIDE, 0.002))).where is None


def test_gc_on_ranks_that_take_turns_costs_more_than_its_mean():
    pauses = 0.15 * (np.random.default_rng(1).random((STEPS, 4)) < 0.1)
    job = Steps(forward=0.03 + pauses, gc_seconds=pauses)
    advice = job.only()
    gains(advice, "gc", job, Steps())
    assert (advice.ranks, "gc.freeze()" in advice.change) == ((), True)


def test_a_collection_that_the_script_calls_is_not_also_python():
    job = Steps(other=every(5, 0.2), gc_seconds=every(5, 0.2), runtime_in_other_seconds=every(5, 0.2))
    advice = job.only(ScriptFacts(gc_line=at(3)), sampled((3, "gc.collect()", Activity.ASIDE, 0.28)))
    gains(advice, "gc", job, Steps(other=0))
    assert (advice.where, advice.change.startswith("if step % 500 == 0")) == (at(3), True)


@pytest.mark.parametrize(("reason", "change"), [("x size mismatch at index 0", "dynamic=True"), ("n == 3", "tensor")])
def test_recompile_takes_its_change_from_the_guard_that_failed(reason, change):
    job = Steps(forward=0.03 + every(10, 0.8), compile_seconds=every(10, 0.8))
    advice = job.only(ScriptFacts(recompiles=Recompiles(function="loss", compiles=21, reason=reason)))
    gains(advice, "recompile", job, Steps())
    assert change in advice.change


def test_compiling_in_warm_up_is_no_recompile():
    compiling = np.zeros((STEPS, 4))
    compiling[[0, 1, 2, 99]] = 5.0
    script = ScriptFacts(recompiles=Recompiles(function="forward", compiles=3))
    assert Steps(forward=0.03 + compiling, compile_seconds=compiling).report(script).advice == ()


def test_communication_under_ddp_is_made_rarer():
    job = Steps(transfer=0.05)
    advice = job.only(DDP)
    gains(advice, "communication", job, Steps(transfer=0.05 / 8))
    assert (advice.where, "index % 8 == 7" in advice.change) == (at(9), True)


def test_the_scripts_own_collective_hides_only_behind_computation():
    job = Steps(transfer=0.15)
    advice = job.only(DDP, sampled((11, "dist.all_gather(all, own)", Activity.WAITING, 0.6)))
    gains(advice, "communication", job, Steps(transfer=0.05))
    assert advice.where == at(11)


def test_redundant_sync_and_communication_share_the_transfer():
    job = Steps(transfer=0.2)
    report = job.report(replace(DDP, accumulation=Accumulation(passes=4, synced_passes=4, redundant_passes=3)))
    gains(report.advice[0], "redundant_sync", job, Steps(transfer=0.05))
    gains(report.advice[1], "communication", job, Steps(transfer=0.15 + 0.05 / 8))
    assert "index % 4 == 3" in report.advice[0].change
    assert report.combined_speedup_ratio == pytest.approx(job.seconds / Steps(transfer=0.05 / 8).seconds, rel=0.02)


def test_two_models_that_each_reduce_once_are_not_redundant():
    script = replace(DDP, accumulation=Accumulation(passes=2, synced_passes=2, early_wait_ratio=0.5))
    assert Steps(transfer=0.05).only(script).kind == "communication"


def test_uneven_work_gains_what_the_mean_batch_would():
    size = np.random.default_rng(2).uniform(0.3, 1.7, (STEPS, 4))
    mean = size.mean(axis=1, keepdims=True)
    job = Steps(forward=0.03 * size, backward=0.06 * size, tokens=1000 * size)
    advice = job.only()
    gains(advice, "uneven_work", job, Steps(forward=0.03 * mean, backward=0.06 * mean))
    assert advice.ranks == ()


def test_a_rank_that_always_has_most_is_named():
    assert Steps(backward=0.06 + every(1, 0.08, only=2)).only().ranks == (2,)


@pytest.mark.parametrize(("trimmable", "left", "change"), [(0.55, 0.45, "pad_sequence"), (0.1, 0.4, "batch_sampler")])
def test_padding_shortens_the_passes_and_not_the_optimizer(trimmable, left, change):
    job = Steps(optimizer=0.05)
    advice = job.only(ScriptFacts(padding=Padding(padding_ratio=0.6, trimmable_ratio=trimmable)))
    gains(advice, "padding", job, Steps(forward=0.03 * left, backward=0.06 * left, optimizer=0.05))
    assert change in advice.change


def test_host_sync_takes_the_idle_time_only_if_the_host_waits_in_a_read_back():
    job, log = Steps(other=0.04, other_host_bound=0.04), (7, "log(step)", Activity.ASIDE, 0.28)
    advice = job.only(node=sampled(log, (6, "value = loss.item()", Activity.ASIDE, 0.6)), on_gpus=True)
    gains(advice, "host_sync", job, Steps(other=0))
    assert advice.where == at(6)
    assert job.only(node=sampled(log), on_gpus=True).kind == "python"


def test_a_gpu_that_is_busy_between_phases_loses_nothing():
    node = sampled((6, "value = loss.item()", Activity.ASIDE, 0.9), gpu_utilization_ratio=0.99)
    assert Steps(other=0.04, forward_host_bound=0.03).report(node=node, on_gpus=True).advice == ()


def test_slow_launches_are_known_only_from_the_gpus_utilization():
    job = Steps(forward_host_bound=0.03, backward_host_bound=0.06)
    assert job.report(node=sampled(), on_gpus=True).advice == ()
    advice = job.only(node=sampled(gpu_utilization_ratio=0.6), on_gpus=True)
    assert (advice.kind, advice.speedup_ratio) == ("host_sync", pytest.approx(1 / 0.6, rel=0.02))
    assert "reduce-overhead" in advice.change


def test_a_checkpoint_that_the_others_wait_for_is_one_loss():
    job = Steps(checkpoint=every(25, 2.0, only=0))
    advice = job.only(ScriptFacts(checkpoint_line=at(12)))
    gains(advice, "checkpoint", job, Steps())
    assert (advice.where, advice.ranks) == (at(12), (0,))
    assert "2.0 s every 25 steps" in advice.summary
    assert "every 50 steps or more" in Steps(checkpoint=every(25, 4.0)).only().change


def test_the_hugging_face_trainer_is_told_to_save_less_often():
    job = Steps(checkpoint=every(25, 1.0))
    advice = job.only(ScriptFacts(trainer="transformers"))
    gains(advice, "checkpoint", job, Steps(checkpoint=every(25, 0.1)))
    assert "save_steps=250" in advice.change


def test_eval_on_one_rank_is_shared_out_and_then_made_rarer():
    job = Steps(eval=every(20, 1.2, only=0))
    advice = job.only()
    gains(advice, "eval", job, Steps(eval=every(20, 1.2 / 4 / 4)))
    assert "DistributedSampler" in advice.change
    assert "step % 80 == 0" in advice.change
    assert "DistributedSampler" not in Steps(eval=every(20, 1.2)).only().change


def test_a_teacher_model_is_no_evaluation():
    assert Steps(eval=0.05).report().advice == ()
