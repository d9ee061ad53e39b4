"""Trains a small ORN and a standard CNN of the same size on unrotated digits, and tests both on rotated ones.

The digits are those that scikit-learn ships (UCI's optical digits, by Alpaydin and Kaynak).
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

from rotdet.nn import ORConv2d, ORPooling

EPOCHS, BATCH_SIZE, SEEDS = 15, 32, (0, 1, 2)


def load_splits():
    """Return training and test sets of images (N, 1, 32, 32) and labels. The padding keeps rotated digits inside."""
    data = load_digits()
    small = torch.tensor(data.images, dtype=torch.float32)[:, None] / 16
    images, labels = F.pad(F.interpolate(small, size=24, mode="bilinear"), (4, 4, 4, 4)), torch.tensor(data.target)
    return (images[:1300], labels[:1300]), (images[1300:], labels[1300:])


def rotate_randomly(images):
    """Rotate each image by a uniformly random angle."""
    angles = 2 * torch.pi * torch.rand(len(images), generator=torch.Generator().manual_seed(0))
    matrices = torch.stack(
        [angles.cos(), -angles.sin(), 0 * angles, angles.sin(), angles.cos(), 0 * angles], dim=1
    ).view(-1, 2, 3)
    return F.grid_sample(images, F.affine_grid(matrices, images.shape, align_corners=False), align_corners=False)


def build_network(convolutions, encoding, features):
    """Return a network whose four convolutions reduce 32 x 32 to 1 x 1, as in the ORN paper."""
    body = [layer for conv in convolutions for layer in (conv, nn.ReLU(), nn.MaxPool2d(2))][:-1]
    return nn.Sequential(*body, encoding, nn.Flatten(), nn.Linear(features, 128), nn.ReLU(), nn.Linear(128, 10))


def build_orn():
    layers = [
        ORConv2d(1, 4),
        ORConv2d(4, 8, orientations=8),
        ORConv2d(8, 16, orientations=8, padding=1),
        ORConv2d(16, 32, orientations=8),
    ]
    return build_network(layers, ORPooling(), 32)


def build_cnn():
    layers = [nn.Conv2d(1, 12, 3), nn.Conv2d(12, 24, 3), nn.Conv2d(24, 44, 3, padding=1), nn.Conv2d(44, 78, 3)]
    return build_network(layers, nn.Identity(), 78)


def train(model, images, labels):
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=EPOCHS * -(-len(images) // BATCH_SIZE))
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(images)).split(BATCH_SIZE):
            optimizer.zero_grad()
            F.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
            schedule.step()
    return model


@torch.no_grad()
def measure_error_rate(model, images, labels):
    return (model(images).argmax(dim=1) != labels).float().mean().item()


if __name__ == "__main__":
    training, (images, labels) = load_splits()
    for name, build in (("CNN", build_cnn), ("ORN", build_orn)):
        errors = []
        for seed in SEEDS:
            torch.manual_seed(seed)
            model = train(build(), *training)
            errors.append(
                [measure_error_rate(model, images, labels), measure_error_rate(model, rotate_randomly(images), labels)]
            )
        unrotated, rotated = torch.tensor(errors).mean(dim=0)
        parameter_count = sum(parameter.numel() for parameter in model.parameters())
        print(f"{name}: {parameter_count:,} parameters; test error {unrotated:.1%} upright, {rotated:.1%} rotated")
