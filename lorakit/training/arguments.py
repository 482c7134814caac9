"""The recipe as the Trainer's arguments, and the settings outside it that the Trainer would trip over."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from transformers import PrinterCallback, Trainer, TrainingArguments
from transformers.integrations import TensorBoardCallback

from lorakit.errors import UserError
from lorakit.recipe import Recipe
from lorakit.system.hardware import Hardware
from lorakit.training.run_folder import TENSORBOARD, RunFolder


class _Arguments(TrainingArguments):
    @property
    def n_gpu(self) -> int:
        """Seeing several GPUs, a lone process would otherwise cut each packed row between them."""
        return min(1, super().n_gpu)


def training_arguments(
    recipe: Recipe, hardware: Hardware, folder: RunFolder, steps: int
) -> TrainingArguments:
    arguments = _Arguments(
        output_dir=str(folder.checkpoints.staging),
        run_name=Path(recipe.output).name,
        max_steps=steps,
        per_device_train_batch_size=recipe.train.batch_size,
        learning_rate=recipe.train.peak_lr,
        weight_decay=recipe.train.weight_decay,
        seed=recipe.train.seed,
        use_cpu=hardware.device.type == "cpu",
        fp16=hardware.precision == "fp16",  # For its gradient scaler; the patches do the casting.
        optim="adamw_torch_fused",  # It can skip a step without asking the host: see callbacks.Divergence.
        logging_steps=1,
        logging_nan_inf_filter=False,
        save_strategy="no",  # Our callbacks decide when.
        disable_tqdm=True,
        report_to=list(recipe.report.to),
        ddp_find_unused_parameters=False,
        ddp_broadcast_buffers=False,
    )
    # It would otherwise be that of the user's `accelerate config`, whatever the recipe says.
    arguments.mixed_precision = "fp16" if arguments.fp16 else "no"
    return arguments


@contextmanager
def trackers(trainer: Trainer, folder: RunFolder) -> Iterator[None]:
    trainer.remove_callback(PrinterCallback)
    for callback in trainer.callback_handler.callbacks:
        # It would write into output_dir, which is emptied when the run ends.
        if isinstance(callback, TensorBoardCallback) and callback.logging_dir is None:
            callback.logging_dir = str(folder.path / TENSORBOARD)
    # The Trainer leaves its W&B run open, and a second fit would log into that. The user's own stays open.
    wandb = import_module("wandb") if "wandb" in trainer.args.report_to else None
    with ExitStack() as ending:
        if wandb and wandb.run is None:
            ending.callback(wandb.finish)
        yield


def check_environment(trackers: Sequence[str]) -> None:
    """The Trainer would miss a tracker only once the weights have loaded, and would obey a plugin."""
    if missing := [name for name in trackers if find_spec(name) is None]:
        raise UserError(f"report.to: {missing[0]} is not installed. Run `pip install {missing[0]}`.")
    for plugin in ("FSDP", "DeepSpeed"):  # Our loss and our files need whole weights in every process.
        if os.environ.get(f"ACCELERATE_USE_{plugin.upper()}", "").lower() == "true":
            raise UserError(
                f"accelerate is set to use {plugin}, which lorakit cannot train with. "
                "Start it with `accelerate launch --multi_gpu`, or with torchrun."
            )
