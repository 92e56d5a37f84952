"""A regression with Lightning, which starts its own ranks. The real run has a million rows and a hundred epochs."""

import lightning
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))

    def training_step(self, batch, index):
        return F.mse_loss(self.network(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("val_loss", F.mse_loss(self.network(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


lightning.seed_everything(0)
parts = torch.randn(1_010_000, 8).split(1_000_000)
rows, held_out = (TensorDataset(part, part.sum(1, keepdim=True)) for part in parts)
trainer = lightning.Trainer(accelerator="gpu", devices=2, max_epochs=100, accumulate_grad_batches=2)
trainer.fit(Regression(), DataLoader(rows, batch_size=16, shuffle=True), DataLoader(held_out, batch_size=16))
