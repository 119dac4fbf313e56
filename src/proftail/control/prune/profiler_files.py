"""Recognises, by their paths, the files and directories that the profilers and their analysers write.

The names are those of msprof, torch_npu and MindSpore. A file with any other name is never deleted, so a name that a
later vendor release adds is reported as left until it is listed here.
"""

import re

_CAPTURE = r"PROF_\d+_\d+_[^/]*"
_FRAMEWORK_SESSION = r"[^/]*_ascend_(?:pt|ms)"
_COLLECTOR = r"(?:host|device_\d+)"
_DATABASE = r"\.db(?:-journal|-wal|-shm)?"

# The base names of the exported tables and timelines.
_EXPORT_NAMES = """
    acl acl_statistic ai_core_utilization ai_stack_time ai_vector_core_utilization aicpu aicpu_mi api_statistic
    ai_cpu_pmu_events ai_cpu_top_function ctrl_cpu_pmu_events ctrl_cpu_top_function ts_cpu_pmu_events
    ts_cpu_top_function block_detail ccu_channel ccu_mission communication communication_matrix communication_statistic
    cpu_usage data_preprocess dataset ddr dp dpu dvpp fusion_op fusion_task ge_op_execute hbm hccl hccl_statistic hccs
    host_cpu_usage host_disk_usage host_mem_usage host_network_usage kernel_details l2_cache llc_aicpu llc_bandwidth
    llc_ctrlcpu llc_read_write memory_record minddata_pipeline_raw minddata_pipeline_summary msprof msprof_tx nic
    npu_mem npu_module_mem op_statistic op_summary operator_details operator_memory os_runtime_statistic pcie
    process_cpu_usage process_mem roce runtime_api soc_pmu static_op_mem step_trace step_trace_time sys_mem task_time
    trace_view ub
"""
_EXPORT_NAME = rf"(?:{'|'.join(_EXPORT_NAMES.split())})"
_EXPORT = rf"{_EXPORT_NAME}(?:_slice|_\d+)*\.(?:csv|json)"
# The frameworks append no timestamp, only MindSpore's rank. Any other numbered file there is a user's copy.
_FRAMEWORK_EXPORT = rf"(?:{_EXPORT_NAME}|minddata_pipeline_(?:raw|summary)_\d+)\.(?:csv|json)"

# The base names of the analyser's intermediate databases.
_SQLITE_NAMES = """
    acc_pmu acl_module ai_core_op_summary ai_cpu ai_vector_core aicore aicpu api_event ascend_task biu_perf ccu
    ccu_add_info chip_trans cluster_hccl communication_analyzer cpu cpu_usage ctrlcpu ctx_id data_preprocess ddr dpu
    freq fusion_op_info fusion_task ge_hash ge_host_info ge_info ge_logic_stream_info ge_model_info graph_id_map
    hash_mapping hbm hccl hccl_info hccl_single_device hccs host_cpu_freq host_cpu_usage host_disk_usage host_mem_usage
    host_network_usage host_runtime_api hwts hwts_aiv kfc_info l2cache llc lowpower mc2_comm_info memory
    memory_application memory_copy metric_summary msprof msproftx multi_thread netdev_stats nic nicreceivesend_table
    node_attr_info node_basic_info npu_mem npu_module_mem op_counter parallel pcie peripheral platform pmu_counter qos
    roce rocereceivesend_table rts_track runtime sio soc_log soc_pmu soc_profiler static_op_mem step_trace
    stream_expand_spec stream_info sync_acl_npu task_memory task_pmu tensor_info thread time trace tscpu ub voltage
"""
_SQLITE_NAME = rf"(?:{'|'.join(_SQLITE_NAMES.split())})"

# The first components of the names of the samplers' raw streams.
_SAMPLER_NAMES = """
    aicore aicpu ai_ctrl_cpu aiVectorCore ccu0 ccu1 ctrlcpu ddr dvpp ffts_profile hbm hccs host_cpu host_cpu_freq
    host_disk host_mem host_network host_pthreadcall host_sys_cpu host_sys_mem host_syscall hwts l2_cache llc
    lpmFreqConv lpmInfoConv Memory nano_stars_profile netdev_stats nic npu_mem npu_module_mem pcie qos roce soc_pmu
    stars_block stars_soc stars_soc_profile SystemCpuUsage ts_track tscpu ub
"""
_RAW_STREAMS = (
    r"(?:un)?aging\.(?:api_event|additional|compact|variable)\.\w+",
    rf"(?:{'|'.join(_SAMPLER_NAMES.split())}|\d+-(?:Memory|CpuUsage))"
    r"\.(?:data|aiv_data|app|instr|stat|log(?:\.aiv)?\.data)(?:\.(?:\d+|txt|dev|host|profiler_default_tag))*",
    r"(?:AclModule|DATA_PREPROCESS|Framework|HCCL|instr|[rR]untime)(?:\.(?:dev|host))?\.\w+\.\d+",
)

_CAPTURE_FILES = (
    rf"{_COLLECTOR}/data/(?:(?:{'|'.join(_RAW_STREAMS)})\.slice_\d+(?:\.done|\.complete)?|all_file\.complete)",
    rf"{_COLLECTOR}/(?:(?:start|end)_info|(?:host|dev)_start\.log|(?:info|sample|incompatible_features)\.json)"
    r"(?:\.\d+)?(?:\.done)?",
    rf"{_COLLECTOR}/sqlite/{_SQLITE_NAME}(?:_\d+)?{_DATABASE}",
    rf"(?:mindstudio_profiler_output|{_COLLECTOR}/(?:summary|timeline))/(?:{_EXPORT}|README\.txt)",
    rf"(?:mindstudio_profiler_log|{_COLLECTOR}/log)/(?:collection|msprof_analysis)\w*\.log(?:\.\d+)?",
    rf"analyze/(?:{_EXPORT}|communication_analyzer{_DATABASE})",
    rf"msprof_\d+{_DATABASE}",
)
_FRAMEWORK_FILES = (
    r"profiler_(?:info(?:_\d+)?|metadata)\.json",
    r"FRAMEWORK/(?:torch|mindspore)\.[a-z]+(?:_[a-z]+)+",
    rf"ASCEND_PROFILER_OUTPUT/(?:{_FRAMEWORK_EXPORT}|analyse\.done)",
    rf"ASCEND_PROFILER_OUTPUT/(?:analysis|communication_analyzer|ascend_[a-z]+_profiler(?:_\d+)?){_DATABASE}",
    r"logs/profiler_\d\w*\.log(?:\.\d+)?",
)
_FILE_PATTERN = re.compile(
    rf"/(?:{_CAPTURE}/(?:{'|'.join(_CAPTURE_FILES)})|{_FRAMEWORK_SESSION}/(?:{'|'.join(_FRAMEWORK_FILES)}))\Z"
)
_DIRECTORY_PATTERN = re.compile(
    rf"/(?:{_CAPTURE}(?:/{_COLLECTOR}(?:/(?:data|sqlite|summary|timeline|log))?|/analyze"
    r"|/mindstudio_profiler_(?:output|log))?"
    rf"|{_FRAMEWORK_SESSION}/(?:FRAMEWORK|ASCEND_PROFILER_OUTPUT|logs)"
    # Without the profiler's timestamp, a user has named the directory, and a container may mount it.
    rf"|[^/]*\d{{14}}{_FRAMEWORK_SESSION})\Z"
)


def is_profiler_file(path: str) -> bool:
    """Return whether a profiler or an analyser writes a regular file at the absolute `path`."""
    return _FILE_PATTERN.search(path) is not None


def is_profiler_directory(path: str) -> bool:
    """Return whether a profiler or an analyser creates a directory at the absolute `path`."""
    return _DIRECTORY_PATTERN.search(path) is not None
