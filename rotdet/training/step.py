"""One optimizer step, as the mean over micro-batches. Nothing in it synchronizes with a GPU."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch import distributed as dist

from rotdet.config.training import TrainSettings
from rotdet.models.base import DetectionModel
from rotdet.models.batches import Targets
from rotdet.nn.devices import create_autocast_context
from rotdet.nn.folding import BATCH_NORMS, optimize_for_training
from rotdet.training.batches import MicroBatch
from rotdet.training.optimizer import create_optimizer, step_optimizer


class TrainingStep:
    """Owns the optimizer and the gradient buffer. If compiled, the forward and backward passes are one graph each."""

    def __init__(self, model: DetectionModel, settings: TrainSettings, compiled: bool = False) -> None:
        self.model, self.settings, self.device = model.train(), settings, model.mean.device
        self.compute_losses = optimize_for_training(model).compute_losses
        if compiled:
            self.compute_losses = torch.compile(self.compute_losses, fullgraph=True, dynamic=False)
        self.parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        # The fused CUDA kernels take float32 only.
        self.learning_rate = torch.tensor(
            settings.lr, dtype=torch.float64 if self.device.type == "cpu" else torch.float32, device=self.device
        )
        self.optimizer = create_optimizer(list(self.parameters.values()), settings, self.learning_rate)
        self.statistics = [
            buffer
            for layer in model.modules()
            if isinstance(layer, BATCH_NORMS) and layer.training
            for buffer in (layer.running_mean, layer.running_var)
            if buffer is not None
        ]
        # Gradients and batch statistics are summed in one buffer, so that workers exchange one message.
        sizes = [parameter.numel() for parameter in self.parameters.values()]
        self.sums = torch.zeros(sum(sizes) + sum(map(len, self.statistics)), device=self.device)
        self.gradients, self.statistic_sums = self.sums[: sum(sizes)], self.sums[sum(sizes) :]
        for parameter, view in zip(self.parameters.values(), self.gradients.split(sizes), strict=True):
            parameter.grad = view.as_strided(parameter.shape, parameter.stride())

    def run(
        self, step: int, learning_rate: float, micro_batches: Iterable[tuple[int, MicroBatch]], stop: bool = False
    ) -> dict[str, Tensor]:
        """Train on this worker's micro-batches, each with its index in the step, and return the metrics.

        A step that is not finite changes nothing, and its metric "skipped" is 1. The metric "stop" counts the workers
        that passed stop.
        """
        self.sums.zero_()
        initial_statistics = self._read_statistics()
        losses_by_batch = []
        for index, micro_batch in micro_batches:
            losses_by_batch.append(self._accumulate_gradients(step, index, micro_batch))
            # Each micro-batch starts from the step's statistics, as it would on a worker of its own.
            self.statistic_sums += self._read_statistics()
            self._write_statistics(initial_statistics)
        losses = torch.stack([torch.stack(list(part.values())) for part in losses_by_batch]).sum(dim=0)
        totals = torch.cat([losses, losses.new_full((1,), stop)])
        if dist.is_initialized():
            dist.all_reduce(self.sums)
            dist.all_reduce(totals)
        self.sums /= self.settings.micro_batch_count
        losses = totals[:-1] / self.settings.micro_batch_count

        norm = torch.nn.utils.get_total_norm([x.grad for x in self.parameters.values() if x.grad is not None])
        skip = ~(losses.sum() + norm + self.statistic_sums.sum()).isfinite()
        self.learning_rate.fill_(learning_rate)
        step_optimizer(self.optimizer, self.gradients, (norm / self.settings.clip_norm).clamp(min=1), skip)
        self._write_statistics(torch.where(skip, initial_statistics, self.statistic_sums))
        terms = {f"loss_{name}": loss for name, loss in zip(losses_by_batch[0], losses, strict=True)}
        return {"loss": losses.sum(), **terms, "grad_norm": norm, "skipped": skip.float(), "stop": totals[-1]}

    def get_state(self) -> dict[str, Tensor]:
        """Return the tensors of the model and the optimizer, by their names in a checkpoint."""
        return {f"model/{name}": tensor for name, tensor in self.model.state_dict().items()} | {
            f"optimizer/{name}/{state_name}": tensor
            for name, parameter in self.parameters.items()
            for state_name, tensor in self.optimizer.state[parameter].items()
        }

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        """Restore what get_state returned."""
        for name, tensor in self.get_state().items():
            tensor.copy_(tensors[name])

    def _accumulate_gradients(self, step: int, index: int, micro_batch: MicroBatch) -> dict[str, Tensor]:
        torch.manual_seed(int(np.random.SeedSequence([self.settings.seed, 2, step, index]).generate_state(1)[0]))
        images = micro_batch.pixels.to(self.device, non_blocking=True).permute(0, 3, 1, 2) / 255
        targets = Targets(*(tensor.to(self.device, non_blocking=True) for tensor in micro_batch.targets))
        with create_autocast_context(self.device, self.settings.mixed_precision):
            losses = self.compute_losses(images, targets)
        torch.stack(list(losses.values())).sum().backward()
        return {name: loss.detach().float() for name, loss in losses.items()}

    def _read_statistics(self) -> Tensor:
        return torch.cat([self.sums[:0], *self.statistics])

    def _write_statistics(self, values: Tensor) -> None:
        if self.statistics:
            torch.split_with_sizes_copy(values, list(map(len, self.statistics)), out=self.statistics)
