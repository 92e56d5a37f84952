"""The packages that only work on a real GPU, and those that are compiled against one release of torch."""

import re

#: These are kept out of a stack for virtual devices even where another package depends on them.
GPU_DEPENDENCIES = tuple(
    """flash-attn flash-attn-3 flash-attn-4 flashinfer-python flashinfer-cubin transformer-engine vllm sglang sgl-kernel
    sglang-kernel apex xformers mamba-ssm causal-conv1d auto-gptq autoawq autoawq-kernels exllamav2 grouped-gemm deep-ep
    deep-gemm deepspeed-kernels tensorrt cupy cupy-cuda11x cupy-cuda12x cupy-cuda13x""".split()  # noqa: SIM905
)
#: Each release of these loads only beside its own release and build of torch.
BUILT_AGAINST_TORCH = ("torchvision", "torchaudio", "torchcodec")

_FAMILIES = re.compile(
    r"(?!nvidia-ml-py)(nvidia|cuda|cupy|flash-attn|flashinfer|transformer-engine|tensorrt|vllm|sglang)(-.*)?"
    r"|.*-(gpu|cu1\d+)"
)
#: What a CUDA build of torch brings along. Another build needs other releases of them, or none.
PARTS_OF_TORCH = re.compile(
    r"nvidia-(cu(blas|da|dnn|fft|file|rand|solver|sparse)|nccl|nvjitlink|nvshmem|nvtx).*"
    r"|cuda-(bindings|pathfinder|toolkit)|(pytorch-)?triton(-rocm)?"
)


def needs_gpu(name: str) -> bool:
    return name in GPU_DEPENDENCIES or bool(_FAMILIES.fullmatch(name))
