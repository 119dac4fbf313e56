"""Classifies the reasons for dropped records and skipped bytes by their effect on a run's totals."""

# The record is not a kernel, or is already counted.
ROUTINE_REASONS = (
    "unused_stream",
    "dpu_task",
    "control_task",
    "unattributed_control_task",
    "device_scheduled_task",
    "not_in_vendor_table",
    "exported_again",
    "total_row",
)
# Tasks that were in progress at the start or end of a profiling window.
WINDOW_BOUNDARY_REASONS = ("before_start", "task_never_ran", "unpaired_task_record", "partial_record")
COUNTER_REASONS = ("impossible_counters", "counters_without_task", "counters_never_came")

# These reasons do not affect the calls or time of any finished kernel. Any other reason may.
HARMLESS_REASONS = (*ROUTINE_REASONS, *WINDOW_BOUNDARY_REASONS, *COUNTER_REASONS)
