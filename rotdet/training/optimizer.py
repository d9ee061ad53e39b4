"""The optimizer and its learning rate schedule."""

import math

import torch
from torch import Tensor, nn

from rotdet.config.training import TrainSettings


def compute_learning_rate(settings: TrainSettings, step: int, step_count: int) -> float:
    """Return the learning rate at a step from 0 to step_count - 1."""
    rate = settings.lr
    if settings.schedule == "step":
        rate *= 0.1 ** sum(step >= round(fraction * step_count) for fraction in settings.decay_at)
    elif settings.schedule == "cosine":
        rate *= (1 + math.cos(math.pi * step / step_count)) / 2
    if step < settings.warmup_steps:
        rate *= settings.warmup_from + (1 - settings.warmup_from) * step / settings.warmup_steps
    return rate


def create_optimizer(
    parameters: list[nn.Parameter], settings: TrainSettings, learning_rate: Tensor
) -> torch.optim.Optimizer:
    """Return a fused optimizer with its state allocated, so that a skipped first step leaves none undefined."""
    optimizer: torch.optim.Optimizer
    if settings.optimizer == "sgd":
        optimizer = torch.optim.SGD(
            parameters, learning_rate, settings.momentum, weight_decay=settings.weight_decay, fused=True
        )
        moments = ["momentum_buffer"] if settings.momentum else []
    else:
        betas = settings.momentum, 0.999
        optimizer = torch.optim.AdamW(parameters, learning_rate, betas, weight_decay=settings.weight_decay, fused=True)
        moments = ["exp_avg", "exp_avg_sq"]
    for parameter in parameters:
        optimizer.state[parameter] = {name: torch.zeros_like(parameter) for name in moments}
        if settings.optimizer == "adamw":
            optimizer.state[parameter]["step"] = parameter.new_zeros(())
    return optimizer


def step_optimizer(optimizer: torch.optim.Optimizer, gradients: Tensor, divisor: Tensor, skip: Tensor) -> None:
    """Divide the gradients by divisor (gradient clipping) and update the parameters, unless skip is True.

    Fused optimizers do both without synchronizing with the host, through GradScaler's private protocol.
    """
    if getattr(optimizer, "_step_supports_amp_scaling", False):
        vars(optimizer).update(grad_scale=divisor, found_inf=skip.float())
        optimizer.step()
    elif not skip:
        gradients /= divisor
        optimizer.step()
