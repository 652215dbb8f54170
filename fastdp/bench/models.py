"""The models that can be timed by name. Each takes a batch and returns its loss."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Batch = tuple[Tensor, Tensor]


class Regression(nn.Sequential):
    def forward(self, batch: Batch) -> Tensor:
        return F.mse_loss(super().forward(batch[0]).float(), batch[1].float())


class Classification(nn.Sequential):
    def forward(self, batch: Batch) -> Tensor:
        return F.cross_entropy(super().forward(batch[0]).float().flatten(0, -2), batch[1].flatten())


def stack(depth: int, width: int) -> nn.Module:
    layers: list[nn.Module] = []
    for _ in range(depth):
        linear = nn.Linear(width, width)
        # With torch's default the gradients of a deep stack are denormal, which slows a CPU.
        nn.init.normal_(linear.weight, std=width**-0.5)
        nn.init.zeros_(linear.bias)
        layers += linear, nn.Tanh()
    return Regression(*layers)


class Block(nn.TransformerEncoderLayer):
    """GPT-2's: causal, with the norms first."""

    def __init__(self, width: int) -> None:
        super().__init__(
            width, width // 64, 4 * width, 0.0, F.gelu, batch_first=True, norm_first=True
        )

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device, x.dtype)
        return super().forward(x, mask, is_causal=True)


def transformer() -> nn.Module:
    return Regression(*(Block(512) for _ in range(6)))


class Embeddings(nn.Module):
    def __init__(self, vocabulary: int, context: int, width: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(vocabulary, width))
        self.positions = nn.Parameter(0.02 * torch.randn(context, width))

    def forward(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.tokens) + self.positions[: tokens.shape[1]]


def gpt2() -> nn.Module:
    embeddings, head = Embeddings(50257, 1024, 768), nn.Linear(768, 50257, bias=False)
    head.weight = embeddings.tokens
    return Classification(embeddings, *(Block(768) for _ in range(12)), nn.LayerNorm(768), head)


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, width: int, outputs: int, stride: int) -> None:
        super().__init__()
        if outputs == width:
            shapes = [(inputs, width, 3, stride), (width, outputs, 3, 1)]
        else:
            shapes = [(inputs, width, 1, 1), (width, width, 3, stride), (width, outputs, 1, 1)]
        layers = [layer for s in shapes for layer in (_convolution(*s), nn.ReLU(inplace=True))]
        self.branch = nn.Sequential(*layers[:-1])
        unchanged = inputs == outputs and stride == 1
        self.shortcut = nn.Identity() if unchanged else _convolution(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.branch(x) + self.shortcut(x), inplace=True)


def resnet(blocks: tuple[int, ...], expansion: int) -> nn.Module:
    layers, channels = [_convolution(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
    for stage, count in enumerate(blocks):
        width = 64 << stage
        for block in range(count):
            stride = 2 if stage and not block else 1
            layers.append(Residual(channels, width, width * expansion, stride))
            channels = width * expansion
    return Classification(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


def _vectors(shape: tuple[int, ...], size: int) -> Batch:
    return torch.randn(size, *shape), torch.randn(size, *shape)


def _images(side: int, size: int) -> Batch:
    return torch.randn(size, 3, side, side), torch.randint(1000, (size,))


def _text(size: int) -> Batch:
    tokens = torch.randint(50257, (size, 1025))
    return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


@dataclass(frozen=True)
class Model:
    title: str
    build: Callable[[], nn.Module]
    batch: Callable[[int], Batch]
    batch_size: int


MODELS = {
    "mlp": Model("MLP", partial(stack, 6, 2048), partial(_vectors, (2048,)), 16),
    "transformer": Model("Transformer", transformer, partial(_vectors, (128, 512)), 1),
    "resnet18": Model("ResNet18", partial(resnet, (2, 2, 2, 2), 1), partial(_images, 32), 16),
    "many-small": Model("ManySmall", partial(stack, 200, 32), partial(_vectors, (32,)), 8),
    "resnet50": Model("ResNet50", partial(resnet, (3, 4, 6, 3), 4), partial(_images, 224), 8),
    "gpt2": Model("GPT-2", gpt2, _text, 1),
}
