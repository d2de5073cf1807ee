"""Times the generation of text by Hugging Face's `generate()`, and by TRL's trainers with any of their backends."""

from types import ModuleType
from typing import Any

from rankwatch.probe.context import HookContext
from rankwatch.probe.guard import RAISED, Hook
from rankwatch.probe.timing.timeline import Resume

_TRL_TRAINERS = {"trl.trainer.grpo_trainer": "GRPOTrainer", "trl.trainer.rloo_trainer": "RLOOTrainer"}


def install(context: HookContext, hook: Hook) -> None:
    def before(_args: object, _kwargs: object) -> Resume | None:
        return context.inputs.begin_generating()

    def after(resume: Resume, _result: object) -> None:
        context.inputs.end_generating(resume)

    def before_rollouts(args: tuple[Any, ...], kwargs: object) -> tuple[Resume | None, bool]:
        return before(args, kwargs), args[0].model.training

    def after_rollouts(token: tuple[Resume | None, bool], result: Any) -> None:
        resume, training = token
        if resume is not None:
            after(resume, result)
        # TRL's `num_tokens` leaves out padding. These are the lists of token ids that it counts, so no GPU is read.
        if training and result is not RAISED and all(type(part) is list and part for part in result[:2]):
            prompts, completions = result[:2]
            tokens = sum(map(len, prompts)) + sum(map(len, completions))
            context.timeline.batches.tokens_per_sample = tokens / len(completions)

    def wrap_trainer(module: ModuleType) -> None:
        trainer = getattr(module, _TRL_TRAINERS[module.__name__])
        if hasattr(trainer, "_generate"):
            hook.bracket(trainer, "_generate", before_rollouts, after_rollouts)

    context.when_imported(
        "transformers.generation.utils",
        hook,
        lambda module: hook.bracket(module.GenerationMixin, "generate", before, after),
    )
    for name in _TRL_TRAINERS:
        context.when_imported(name, hook, wrap_trainer)
