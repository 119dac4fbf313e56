"""CSV files that the vendor's tools export: op_summary, kernel_details and `msprof op`."""
