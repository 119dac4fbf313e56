"""Per-kernel metrics and analysis from Ascend NPU profiler output."""
