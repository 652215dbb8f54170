"""The named models are the ones that their names promise."""

import pytest
import torch

from fastdp.bench.models import MODELS

# torchvision's ResNets and OpenAI's smallest GPT-2 have these published sizes.
PARAMETERS = {
    "mlp": 6 * (2048 * 2048 + 2048),
    "transformer": 6 * (12 * 512 * 512 + 13 * 512),
    "resnet18": 11_689_512,
    "many-small": 200 * (32 * 32 + 32),
    "resnet50": 25_557_032,
    "gpt2": 124_439_808,
}


@pytest.mark.parametrize("name", MODELS)
def test_each_has_its_size_and_a_gradient_for_every_parameter(name):
    with torch.device("meta"):
        model, batch = MODELS[name].build(), MODELS[name].batch(2)
        model(batch).backward()
    assert sum(p.numel() for p in model.parameters()) == PARAMETERS[name]
    assert all(p.grad is not None for p in model.parameters())
