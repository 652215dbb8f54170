"""A hand-written loop under Accelerate."""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState

from tests.dropin.frameworks import outcome, regression_data, small_net


def train(folder, resume, device, order="together", precision="no", scaler=False):
    for state in (AcceleratorState, GradientState):  # left by the previous run in this process
        state._reset_state()
    accelerator = Accelerator(
        cpu=device == "cpu", gradient_accumulation_steps=2, mixed_precision=precision
    )
    if scaler:  # Accelerate makes one only for GPUs
        accelerator.scaler = torch.amp.GradScaler(device, init_scale=4.0)
    net = small_net()
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.01, eps=1e-4)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
    loader = torch.utils.data.DataLoader(regression_data(), batch_size=4)
    if order == "together":
        model, optimizer = accelerator.prepare(net, optimizer)
    elif order == "model first":
        model, optimizer = accelerator.prepare(net), accelerator.prepare(optimizer)
    else:
        optimizer, model = accelerator.prepare(optimizer), accelerator.prepare(net)
    loader, scheduler = accelerator.prepare(loader, scheduler)
    if resume:
        accelerator.load_state(resume)

    steps = 0
    for epoch in range(1 if resume else 0, 2):
        model.train()
        for inputs, targets in loader:
            with accelerator.accumulate(model):
                accelerator.backward(F.mse_loss(model(inputs), targets))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.3)
                    steps += 1
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        model.eval()
        with torch.no_grad():
            for inputs, _ in loader:
                assert accelerator.gather_for_metrics(model(inputs)).isfinite().all()
        if epoch == 0:
            accelerator.save_state(folder)
    assert accelerator.unwrap_model(model) is net
    return outcome(net, model, steps)
