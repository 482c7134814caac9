"""A user's callbacks. They see a run as a stock Trainer shows it, and cannot leave it half saved."""

import copy
import logging
import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from transformers import (
    EarlyStoppingCallback,
    IntervalStrategy,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from lorakit.errors import UserError
from lorakit.system import processes
from lorakit.training.trainer import LoraTrainer

logger = logging.getLogger(__name__)

_REQUESTS = ("should_training_stop", "should_evaluate", "should_save", "should_epoch_stop")
_BETWEEN_STEPS = ("on_step_end", "on_log", "on_evaluate", "on_save", "on_epoch_end")


def instances(callbacks: Iterable[Any]) -> list[TrainerCallback]:
    made = [callback() if isinstance(callback, type) else callback for callback in callbacks]
    if not all(isinstance(callback, TrainerCallback) for callback in made):
        raise UserError("callbacks must be objects or classes that derive from transformers.TrainerCallback.")
    return made


class UserCallbacks(TrainerCallback):
    """Comes after ours. Theirs may ask for an evaluation, a checkpoint or the end, but call none off."""

    def __init__(self, callbacks: Sequence[TrainerCallback], trainer: LoraTrainer) -> None:
        if not trainer.data.validation and any(isinstance(own, EarlyStoppingCallback) for own in callbacks):
            raise UserError("EarlyStoppingCallback needs held-out data. Set data.eval or data.eval_fraction.")
        self._callbacks, self._run = callbacks, trainer.run.state
        self._tokenizer = trainer.data.template.tokenizer.pretrained
        self._args = _as_stock(trainer)
        self._asked: set[str] = set()
        self._has_begun = False
        for event in (name for name in vars(TrainerCallback) if name.startswith("on_")):
            setattr(self, event, partial(self._relay, event))

    def _relay(
        self, event: str, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        parts["processing_class"] = self._tokenizer
        if event == "on_train_begin":
            self._has_begun = True
            self._call("on_init_end", state, control, parts)
        if not self._has_begun:
            return  # The evaluation of the untrained model. Callbacks set themselves up in on_train_begin.
        if event != "on_evaluate":
            self._call(event, state, control, parts)
        elif metrics := parts["metrics"]:
            self._call(event, state, control, parts)
            state.best_metric = min(metrics["eval_loss"], state.best_metric or math.inf)
        if event in _BETWEEN_STEPS:
            self._obey(state.global_step, control)

    def _call(self, event: str, state: TrainerState, control: TrainerControl, parts: dict[str, Any]) -> None:
        theirs = copy.copy(control)
        for callback in self._callbacks:
            returned = getattr(callback, event)(self._args, state, theirs, **parts)
            theirs = returned if isinstance(returned, TrainerControl) else theirs
        self._asked |= {name for name in _REQUESTS if getattr(theirs, name) and not getattr(control, name)}

    def _obey(self, step: int, control: TrainerControl) -> None:
        # One process may ask alone, and all must act alike.
        stop, evaluate, save, end_epoch = processes.total(*(name in self._asked for name in _REQUESTS))
        self._asked.clear()
        if end_epoch:
            logger.info("A callback's should_epoch_stop is ignored: a step's number decides its examples.")
        if stop and not self._run.is_complete:
            logger.info(f"A callback ended the run after step {step:,} of {self._run.total_steps:,}.")
            self._run.stopped_early = control.should_training_stop = True
        is_evaluated = self._run.step == step and self._run.is_evaluated
        control.should_evaluate |= bool(stop or evaluate) and not is_evaluated
        control.should_save |= bool(stop or save)


def _as_stock(trainer: LoraTrainer) -> TrainingArguments:
    """A copy that tells what our callbacks do in the Trainer's place, and where checkpoints end up."""
    args, train = copy.copy(trainer.args), trainer.recipe.train
    args.output_dir = str(trainer.run.folder)
    if trainer.data.validation:
        args.eval_strategy = IntervalStrategy.STEPS if train.eval_steps else IntervalStrategy.EPOCH
        args.eval_steps, args.load_best_model_at_end = train.eval_steps, train.keep_best
        args.metric_for_best_model, args.greater_is_better = "eval_loss", False
    return args
