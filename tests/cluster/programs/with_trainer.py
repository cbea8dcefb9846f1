"""The Trainer of transformers, which saves on SIGTERM and then exits with 0 as if it were done."""

from pathlib import Path

import torch
import transformers
from leave import leave
from pause import pause
from transformers.trainer_jit_checkpoint import JITCheckpointCallback
from transformers.trainer_utils import get_last_checkpoint


class Line(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def forward(self, inputs):
        return {"loss": torch.nn.functional.mse_loss(self.layer(inputs), 3 * inputs + 1)}


class Pause(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        self.first_step = state.global_step

    def on_step_end(self, args, state, control, **_):
        callbacks = trainer.callback_handler.callbacks
        (saver,) = (it.jit_manager for it in callbacks if isinstance(it, JITCheckpointCallback))
        pause(state.global_step, until=lambda: saver.is_checkpoint_requested)


arguments = transformers.TrainingArguments(
    "out",
    enable_jit_checkpoint=True,
    save_strategy="no",
    max_steps=60,
    optim="sgd",
    learning_rate=0.2,
    lr_scheduler_type="constant",
    max_grad_norm=0,
    per_device_train_batch_size=32,
    use_cpu=True,
    disable_tqdm=True,
    report_to=[],
)
Path("out").mkdir(exist_ok=True)
model, held = Line(), Pause()
data = [{"inputs": value} for value in torch.linspace(-2, 2, 64)[:, None]]
trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[held])
trainer.train(resume_from_checkpoint=get_last_checkpoint("out"))
steps, slope = f"{held.first_step}-{trainer.state.global_step}", model.layer.weight.item()
print(f"rank {arguments.process_index} of {arguments.world_size}: steps {steps}, slope {slope:.2f}")
leave()
