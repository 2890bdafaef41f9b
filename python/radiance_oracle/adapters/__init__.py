"""Ready kernels for `python -m radiance_oracle run NAME`. The modules NAME and NAME_* test that package."""

NAMES = ("vllm", "fla", "torch", "sglang")
