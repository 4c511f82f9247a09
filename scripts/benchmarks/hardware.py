"""What this machine has, and the speed that it would allow."""

import time


def has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def best_product_rate(bf16: bool, tiny: bool) -> float:
    """FLOP/s of a large matrix multiplication, in the fastest kernel that either side has."""
    import torch

    from llmft.model.kernels import Kernels

    device, size = ("cuda", 8192) if has_gpu() else ("cpu", 256 if tiny else 2048)
    left, right = torch.randn(2, size, size, device=device, dtype=torch.bfloat16 if bf16 else torch.float32)
    seconds = []
    for multiply in [torch.nn.functional.linear, Kernels.for_device(left.device).linear] * 8:
        started = time.perf_counter()
        multiply(left, right)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


def flops_per_token(model: str) -> int:
    """What a plain LoRA loop spends in the frozen matrices: one multiplication forward and one backward."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(model)
    with torch.device("meta"):
        layers = AutoModelForCausalLM.from_config(config).modules()
    return 4 * sum(layer.weight.numel() for layer in layers if hasattr(layer, "in_features"))
