"""PyTorch's side of the benchmark."""

from collections.abc import Callable

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import torch_baseline, torch_layers
from benchmarks.cases import LAYER_LEARNING_RATE, LAYERS, Case, Workload

# A model, its optimiser, and what gives its loss in training and its output otherwise.
_Parts = tuple[torch.nn.Module, torch.optim.Optimizer, Callable[[], torch.Tensor]]


def workload(case: Case, variant: str) -> Workload:
    """``variant`` is "channels_last", "compile" (also channels-last), or empty for eager.

    The LSTM has "fused" too, and "block" is a PHM dense layer in place of the real one.
    """
    on_gpu = torch.cuda.is_available()
    device = "cuda" if on_gpu else "cpu"
    # As JAX does by default: TF32 products, and the best of cuDNN's algorithms.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True
    with torch.device(device):
        parts = (_layer if case.name in LAYERS else _network)(case, variant)
    (model, optimiser, forward), training = parts, case.task == "train"
    model.train(training)
    if variant == "compile":
        forward = torch.compile(forward, mode="reduce-overhead" if on_gpu else None)  # CUDA graphs.

    def run(calls: int) -> None:
        for _ in range(calls):
            mixed = torch.autocast(device, torch.bfloat16, enabled=case.dtype == "bfloat16")
            optimiser.zero_grad()
            with torch.set_grad_enabled(training), mixed:
                result = forward()
            if training:
                result.backward()
                optimiser.step()
        if on_gpu:
            torch.cuda.synchronize()

    def operations() -> int:
        with FlopCounterMode(display=False) as counter:
            run(1)
        return counter.get_total_flops()

    return Workload(
        run,
        f"{torch.cuda.get_device_name() if on_gpu else 'cpu'}, PyTorch {torch.__version__}",
        lambda: torch.cuda.max_memory_allocated() if on_gpu else None,
        None if variant else operations,
    )


def _network(case: Case, variant: str) -> _Parts:
    model, optimiser = torch_baseline.create(case.name, case.size, case.channels, **case.options)
    x = torch.rand(case.batch, case.channels, case.size, case.size)
    labels = torch.arange(case.batch) % torch_baseline.CLASSES
    if variant:
        x = x.contiguous(memory_format=torch.channels_last)
        for module in model.modules():
            if isinstance(module, torch.nn.Conv2d | torch.nn.ConvTranspose2d):
                module.weight.data = module.weight.contiguous(memory_format=torch.channels_last)
    return model, optimiser, lambda: model.loss(x, labels) if case.task == "train" else model(x)


def _layer(case: Case, variant: str) -> _Parts:
    model = torch_layers.create(case, variant)
    x = torch.randn(case.batch, *case.example_shape)
    if case.name.endswith("_conv"):  # As it is, it has its channels last.
        x = x.movedim(-1, 1) if variant else x.movedim(-1, 1).contiguous()
    x.requires_grad_(case.task == "train")

    def loss() -> torch.Tensor:
        x.grad = None
        return model(x).square().mean()

    optimiser = torch.optim.SGD(model.parameters(), LAYER_LEARNING_RATE)
    return model, optimiser, loss if case.task == "train" else lambda: model(x)
