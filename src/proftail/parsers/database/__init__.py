"""The SQLite databases that the vendor's analyser and torch_npu export."""
