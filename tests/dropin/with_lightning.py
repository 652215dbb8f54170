"""LightningModules under Lightning's DDP strategy."""

import lightning
import torch
import torch.nn.functional as F
from lightning.pytorch import callbacks
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy

from tests.dropin.frameworks import outcome, regression_data, small_net


class Automatic(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = small_net()

    def training_step(self, batch, _):
        return F.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch, _):
        self.log("loss", F.mse_loss(self.net(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-4)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


class Manual(Automatic):
    """Two optimizers that take turns, as in a GAN."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        for optimizer in self.optimizers():
            with self.toggled_optimizer(optimizer):
                self.manual_backward(super().training_step(batch, index))
                self.clip_gradients(optimizer, 0.3, "norm")
                optimizer.step()
                optimizer.zero_grad()

    def configure_optimizers(self):
        first = torch.optim.Adam(self.net[0].parameters(), lr=0.01, eps=1e-4)
        return first, torch.optim.SGD(self.net[2].parameters(), lr=0.05, momentum=0.9)


class Observer(lightning.Callback):
    """Teardown drops the wrapper, so this keeps what is needed of it."""

    def on_train_start(self, trainer, module):
        self.first_step = trainer.global_step

    def on_train_end(self, trainer, module):
        self.outcome = outcome(
            module, trainer.strategy.model, trainer.global_step - self.first_step
        )


def train(folder, resume, device, manual=False, extra=None, fits=1, scaler=False, **options):
    module, observer = Manual() if manual else Automatic(), Observer()
    if not manual:
        options = {"gradient_clip_val": 0.3, "accumulate_grad_batches": 2} | options
    if scaler:  # Lightning makes one only for GPUs
        options["plugins"] = MixedPrecision("16-mixed", device, torch.amp.GradScaler(device, 4.0))
    extras = {
        None: lambda: [],
        "swa": lambda: [callbacks.StochasticWeightAveraging(0.01, 1, device=None)],
        "ema": lambda: [callbacks.EMAWeightAveraging(decay=0.9)],
    }
    loader = torch.utils.data.DataLoader(regression_data(), batch_size=4)
    for _ in range(fits):
        saver = callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
        trainer = lightning.Trainer(
            accelerator=device,
            devices=2,
            strategy=DDPStrategy(find_unused_parameters=manual),
            max_epochs=2,
            callbacks=[saver, observer, *extras[extra]()],
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **options,
        )
        trainer.fit(module, loader, loader, ckpt_path=resume and resume / "epoch=0.ckpt")
    trainer.validate(module, loader, verbose=False)
    return observer.outcome._replace(weights=outcome(module, None, 0).weights)
