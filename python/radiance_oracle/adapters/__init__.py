"""Ready kernels for `python -m radiance_oracle run NAME`. Each module tests the installed package of its name."""

NAMES = ("vllm", "fla", "torch")
