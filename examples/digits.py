"""Trains a classifier on scikit-learn's handwritten digits, on two ranks, with fastdp and with DDP.

    python examples/digits.py

The images are the UCI optical digits set, by E. Alpaydin and C. Kaynak.
"""

import copy
import statistics
import time

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from tqdm import tqdm

import fastdp

EPOCHS = 15


def timed_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, images: Tensor, labels: Tensor
) -> float:
    start = time.perf_counter()
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(images), labels).backward()
    optimizer.step()
    if images.is_cuda:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def train(rank: int, world_size: int, device: str) -> None:
    torch.manual_seed(0)
    pixels, digits = load_digits(return_X_y=True)
    parts = train_test_split(pixels.astype("float32") / 16, digits, test_size=0.2, random_state=0)
    train_images, test_images, train_labels, test_labels = (
        torch.as_tensor(part, device=device) for part in parts
    )
    data = TensorDataset(train_images, train_labels)
    sampler = DistributedSampler(data, world_size, rank)
    loader = DataLoader(data, batch_size=32, sampler=sampler)

    net = nn.Sequential(
        nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)
    ).to(device)
    twin = copy.deepcopy(net)
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-3)
    twin_optimizer = torch.optim.AdamW(twin.parameters(), lr=1e-3, fused=True)
    contenders = {
        "fastdp": (fastdp.fuse(net, optimizer), optimizer),  # the one line
        "DDP": (DistributedDataParallel(twin, gradient_as_bucket_view=True), twin_optimizer),
    }

    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    with tqdm(total=EPOCHS * len(loader), unit="step", disable=rank != 0) as progress:
        for epoch in range(EPOCHS):
            sampler.set_epoch(epoch)
            for images, labels in loader:
                for name, contender in contenders.items():
                    seconds[name].append(timed_step(*contender, images, labels))
                progress.update()

    if rank == 0:
        print(f"{world_size} ranks on {device}")
        for name, (model, _) in contenders.items():
            with torch.no_grad():
                accuracy = (model.module(test_images).argmax(1) == test_labels).float().mean()
            step = 1e3 * statistics.median(seconds[name])
            print(f"{name:>6}: test accuracy {accuracy:.3f}, {step:.2f} ms per step")


if __name__ == "__main__":
    device = "cuda" if torch.cuda.device_count() >= 2 else "cpu"
    fastdp.spawn(train, (device,), world_size=2)
