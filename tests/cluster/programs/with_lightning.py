"""Lightning, which saves and requeues by itself, and resumes from its own checkpoint."""

import lightning
import torch
from leave import leave
from pause import pause


class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.first_step = None

    def training_step(self, inputs):
        if self.first_step is None:
            self.first_step = self.global_step
        return torch.nn.functional.mse_loss(self.layer(inputs), 3 * inputs + 1)

    def on_train_epoch_end(self):
        pause(self.global_step, until=lambda: False)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.2)


model = Line()
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    devices=1,
    num_nodes=2,
    max_steps=60,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(model, torch.utils.data.DataLoader(torch.linspace(-2, 2, 64)[:, None], batch_size=32))
steps, slope = f"{model.first_step}-{trainer.global_step}", model.layer.weight.item()
print(f"rank {trainer.global_rank} of {trainer.world_size}: steps {steps}, slope {slope:.2f}")
leave()
