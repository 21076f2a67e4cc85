"""The PyTorch workloads: as STICT's authors run them (eager, float32), and optimised."""

import copy
import ctypes
import platform
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.hardware import HAS_BFLOAT16, HAS_GPU
from benchmarks.torch_lean import TorchLeanNetwork
from benchmarks.torch_sanet import RefinerInputs, TorchSANet, load_verified_sanet, resize_to
from benchmarks.worker import Workload

DEVICE, IMAGE_SIZE = "cuda" if HAS_GPU else "cpu", 352
DEEPEST_SIZE = IMAGE_SIZE // 32  # the side of SANet's deepest feature map
M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h

# Makes glibc reuse large buffers, which speeds up PyTorch. Under XLA the heap would grow with each step.
if platform.libc_ver()[0] == "glibc":
    for option, value in [(M_TRIM_THRESHOLD, 2**31 - 1), (M_MMAP_MAX, 0), (M_ARENA_MAX, 1)]:
        ctypes.CDLL(None).mallopt(option, value)


class TorchSetup:
    """A network with the execution settings of one `variant`.

    "eager" is float32 with every forward pass that the authors make. "tuned" is channels-last, uses bfloat16 if the
    hardware has it, and makes only the passes that vsd-jax makes. "compiled" adds torch.compile to "tuned".
    """

    def __init__(self, variant: str, build_network: Callable[[], Any] = load_verified_sanet) -> None:
        torch.backends.cudnn.benchmark = True
        self.is_tuned, self.is_compiled = variant != "eager", variant == "compiled"
        self.memory_format = torch.channels_last if self.is_tuned else torch.contiguous_format
        self.network = build_network().to(DEVICE, memory_format=self.memory_format)

    def optimize_function(self, function: Callable) -> Callable:
        """Applies torch.compile and autocast as the variant specifies."""
        if self.is_compiled:
            function = torch.compile(function, mode="reduce-overhead" if HAS_GPU else None)
        return torch.autocast(DEVICE, torch.bfloat16, self.is_tuned and HAS_BFLOAT16)(function)

    def sample_images(self, count: int, size: int = IMAGE_SIZE) -> Tensor:
        return torch.randn(count, 3, size, size, device=DEVICE).contiguous(memory_format=self.memory_format)

    def create_sanet_optimizer(self) -> torch.optim.Optimizer:
        """Puts SANet in train mode, freezes its stem, and returns Adam with the paper's learning rates."""
        network = self.network.train()
        network.bkbone.conv1.requires_grad_(False)
        network.bkbone.bn1.requires_grad_(False)
        decoder_parameters = [value for name, value in network.named_parameters() if not name.startswith("bkbone")]
        groups = [{"params": network.bkbone.parameters(), "lr": 3e-4}, {"params": decoder_parameters, "lr": 3e-3}]
        return torch.optim.Adam(groups, fused=self.is_tuned or None)

    def create_training_workload(
        self, optimizer: torch.optim.Optimizer, loss_fn: Callable[[], Tensor], after_step: Callable = lambda: None
    ) -> Workload:
        loss_fn = self.optimize_function(loss_fn)

        def run_steps(iterations: int) -> None:
            for _ in range(iterations):
                optimizer.zero_grad()
                (loss := loss_fn()).backward()
                optimizer.step()
                after_step()
            assert loss.isfinite().item()

        return run_steps


class SANetPredictor(torch.nn.Module):
    """Maps uint8 frames [N, H, W, 3] to probabilities. With `all_heads`, it also computes the auxiliary outputs."""

    def __init__(self, network: TorchSANet, all_heads: bool) -> None:
        super().__init__()
        self.network, self.all_heads = network, all_heads

    def forward(self, frames: Tensor) -> Tensor:
        images = (frames.permute(0, 3, 1, 2) / 255 - 0.45) / 0.225
        if self.all_heads:
            return self.network(images.contiguous())[4].sigmoid()
        features = self.network.compute_refiner_inputs(images)
        return self.network.refine(features, features.deepest, images.shape, head_count=1)[0].sigmoid()


def create_inference_workload(variant: str) -> Workload:
    """Maps uint8 frames on the host to probabilities on the host, with vsd-jax's batch size."""
    frames = torch.randint(0, 256, (8 if HAS_GPU else 1, IMAGE_SIZE, IMAGE_SIZE, 3), dtype=torch.uint8)
    setup = TorchSetup(variant)
    predict = torch.no_grad()(setup.optimize_function(SANetPredictor(setup.network, all_heads=not setup.is_tuned)))

    def predict_frames(iterations: int) -> None:
        for _ in range(iterations // len(frames)):
            predict(frames.to(DEVICE)).cpu()

    return predict_frames


def create_supervised_workload(variant: str) -> Workload:
    setup = TorchSetup(variant)
    return setup.create_training_workload(setup.create_sanet_optimizer(), _create_supervised_loss(setup))


def create_stict_workload(variant: str) -> Workload:
    """Runs STICT's train step on four labelled images and four frame triples, with constant flow."""
    setup = TorchSetup(variant)
    student, teacher = setup.network, copy.deepcopy(setup.network).train()
    supervised_loss_fn, triples, flow_grids = _create_supervised_loss(setup), setup.sample_images(12), _create_grids()
    previous_frames, current_frames, next_frames = triples.chunk(3)

    def run_refiner(network: TorchSANet, images: Tensor, mix: Tensor, modes: tuple[str, ...]) -> list[list[Tensor]]:
        """Returns the probabilities for the unmodified deepest features, then the current frames' for each mode."""
        features = network.compute_refiner_inputs(images)
        rows = slice(4, 8) if len(images) == 12 else slice(None)
        laterals = [x[rows] for x in features.laterals]
        current = RefinerInputs(features.deepest[rows], laterals, [features.decoded[0][rows]])
        shuffled = _shuffle_features(current.deepest)
        deepest_by_mode = {"shuffled": shuffled, "mixed": mix * current.deepest + (1 - mix) * shuffled}
        outputs = [network.refine(features, features.deepest, images.shape)]
        outputs += [network.refine(current, deepest_by_mode[mode], images.shape, head_count=1) for mode in modes]
        return [[logits.sigmoid() for logits in output] for output in outputs]

    def loss_fn() -> Tensor:
        mix, all_modes = torch.rand(4, 1, DEEPEST_SIZE, DEEPEST_SIZE, device=DEVICE), ("shuffled", "mixed")
        with torch.no_grad():
            if setup.is_tuned:
                targets, (shuffled_target,) = run_refiner(teacher, triples, mix, ("shuffled",))
                previous_target, _, next_target = targets[0].chunk(3)
                targets = [x[4:8] for x in targets]
            else:  # the authors run the teacher twice on each neighbouring frame
                targets, (shuffled_target,), _ = run_refiner(teacher, current_frames, mix, all_modes)
                previous_target, next_target, *_ = (
                    run_refiner(teacher, frames, mix, all_modes)[0][0] for frames in (previous_frames, next_frames) * 2
                )
            warped_sum = sum(
                functional.grid_sample(target, grid, align_corners=True)
                for target, grid in zip((previous_target, next_target), flow_grids, strict=True)
            )
        outputs, *_, (mixed,) = run_refiner(student, current_frames, mix, ("mixed",) if setup.is_tuned else all_modes)
        mix, scale_target = resize_to(mix, current_frames.shape), sum(targets[1:]) / 3
        spatial_loss = functional.mse_loss(mixed, mix * targets[0] + (1 - mix) * shuffled_target)
        scale_loss = sum(functional.mse_loss(x, scale_target) for x in outputs[1:]) / 3
        return supervised_loss_fn() + spatial_loss + functional.mse_loss(outputs[0], warped_sum / 2) + scale_loss

    @torch.no_grad()
    def update_teacher() -> None:
        torch._foreach_lerp_(list(teacher.parameters()), list(student.parameters()), 0.001)

    return setup.create_training_workload(setup.create_sanet_optimizer(), loss_fn, update_teacher)


def create_lean_workload(variant: str, frozen_stages: int) -> Workload:
    """Runs the train step of sanet:shadow-large, with the first `frozen_stages` of the transformer frozen."""
    setup = TorchSetup(variant, TorchLeanNetwork)
    network, images = setup.network.train(), setup.sample_images(6, 252)
    network.transformer.requires_grad_(False).stages[frozen_stages:].requires_grad_(True)
    optimizer = torch.optim.AdamW([p for p in network.parameters() if p.requires_grad], fused=setup.is_tuned or None)
    target = _create_target(images)
    return setup.create_training_workload(
        optimizer, lambda: _compute_ppa_loss([network.decode(network.encode(images), images.shape)], (2,), target)
    )


def create_adaptation_workload(variant: str) -> Workload:
    """Runs a train step on cached encoder features, with BatchNorm's running statistics."""
    setup = TorchSetup(variant, TorchLeanNetwork)
    network, images = setup.network.eval(), setup.sample_images(2, 336)
    with torch.no_grad():
        pyramid, target = network.encode(images), _create_target(images)
    optimizer = torch.optim.Adam(network.parameters(), fused=setup.is_tuned or None)
    return setup.create_training_workload(
        optimizer, lambda: _compute_ppa_loss([network.decode(pyramid, images.shape)], (2,), target)
    )


def get_peak_device_bytes() -> int | None:
    return torch.cuda.max_memory_reserved() if HAS_GPU else None


def _create_target(images: Tensor) -> Tensor:
    return (images[:, :1] > 0.5).float().contiguous()


def _create_supervised_loss(setup: TorchSetup) -> Callable[[], Tensor]:
    images, target = setup.sample_images(4), _create_target(setup.sample_images(4))
    return lambda: _compute_ppa_loss(setup.network(images), (2, 2, 4, 8) * 2, target)


def _compute_ppa_loss(outputs: list[Tensor], divisors: tuple[int, ...], target: Tensor) -> Tensor:
    """Sums the pixel position aware loss of each of `outputs` over its divisor (STICT's Eq. 9)."""
    row_means = functional.avg_pool2d(target, (1, 31), 1, (0, 15))
    weights, loss = 1 + 5 * (functional.avg_pool2d(row_means, (31, 1), 1, (15, 0)) - target).abs(), 0
    for logits, divisor in zip(outputs, divisors, strict=True):
        prediction = logits.sigmoid()
        bce = functional.binary_cross_entropy_with_logits(logits, target, reduction="none")
        bce, intersection, total = ((weights * x).sum((2, 3)) for x in (bce, prediction * target, prediction + target))
        loss = loss + (bce / weights.sum((2, 3)) + 1 - (intersection + 1) / (total - intersection + 1)).mean() / divisor
    return loss


def _shuffle_features(features: Tensor) -> Tensor:
    """Replaces each feature vector by the least correlated one in its 7x7 window (STICT's Eq. 2)."""
    vectors = features.flatten(2)
    positions = torch.arange(vectors.shape[2], device=DEVICE)
    y, x = positions // DEEPEST_SIZE, positions % DEEPEST_SIZE
    outside_window = ((y - y[:, None]).abs() > 3) | ((x - x[:, None]).abs() > 3)
    indices = (vectors.mT @ vectors).masked_fill(outside_window, torch.inf).argmin(2)
    return vectors.gather(2, indices[:, None].expand_as(vectors)).view(features.shape)


def _create_grids() -> list[Tensor]:
    """Returns the sampling grids of a constant backward and forward flow."""
    transform = torch.eye(2, 3, device=DEVICE).expand(4, 2, 3)
    identity = functional.affine_grid(transform, [4, 1, IMAGE_SIZE, IMAGE_SIZE], True)
    return [identity + shift for shift in (-0.01, 0.01)]


WORKLOADS = {
    "inference": create_inference_workload,
    "supervised": create_supervised_workload,
    "stict": create_stict_workload,
    "frozen-encoder": partial(create_lean_workload, frozen_stages=4),
    "trained-encoder": partial(create_lean_workload, frozen_stages=0),
    "adapt": create_adaptation_workload,
}
