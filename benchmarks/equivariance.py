"""The equivariance error of ReFPN's output at each level, with random ReResNet-50 weights."""

import torch
from timing import print_header, print_row

from rotdet import models
from rotdet.nn.folding import optimize_for_inference

torch.manual_seed(0)
torch.set_grad_enabled(False)
print_header("side", "arithmetic", "relative error at strides 4 to 64")
for size, reference in ((1025, False), (1024, False), (1024, True)):
    model, image, errors = optimize_for_inference(models.redet(reference=reference)), torch.rand(3, size, size), []
    unrotated, rotated = (model.extract_features(view[None]) for view in (image, image.rot90(1, (1, 2))))
    for before, after in zip(unrotated, rotated, strict=True):
        expected = before.rot90(1, (2, 3)).unflatten(1, (-1, 8)).roll(2, dims=2).flatten(1, 2)
        errors.append(f"{(after - expected).norm() / expected.norm():.2g}")
    print_row(size, "MMRotate's" if reference else "ours", ", ".join(errors))
