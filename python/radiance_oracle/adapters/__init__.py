"""Ready kernels for `python -m radiance_oracle run NAME`. The modules NAME and NAME_* test that package."""

NAMES = ("vllm", "fla", "torch", "sglang")

# Kernels that only some GPUs have. Elsewhere they are not selected, since a kernel with no passing case is not green.
VENDORS = {"torch.cudnn_attention": ("nvidia",), "torch.efficient_attention": ("nvidia", "amd")}
