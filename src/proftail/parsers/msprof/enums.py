"""Names of the enum values in raw records, spelt as the vendor prints them."""

from proftail.parsers.msprof.layouts import NONE


def _enumerate_names(sequences: dict[int, str], template: str = "{}") -> dict[int, str]:
    """Return names by value. Each entry of `sequences` lists names with consecutive values, starting at its key."""
    return {
        first + offset: template.format(name)
        for first, names in sequences.items()
        for offset, name in enumerate(names.split())
    }


# A fallback for values that are missing from the run's own dictionary.
RUNTIME_TASK_TYPES = _enumerate_names(
    {
        0: "KERNEL_AICORE KERNEL_AICPU EVENT_RECORD EVENT_WAIT",
        5: "MEMCPY_ASYNC MAINTENANCE",
        13: "MODEL_EXECUTE NOTIFY_WAIT NOTIFY_RECORD",
        50: "STARS_COMMON",
        52: "FFTS_PLUS",
        64: "PROFILING_ENABLE PROFILING_DISABLE KERNEL_AIVEC",
        98: "FLIP_TASK",
        108: "KERNEL_MIX_AIC KERNEL_MIX_AIV",
        600: "KERNEL_SIMT",
    }
)

_IMPLIED_TASK_TYPES = {
    "KERNEL_AICORE": "AI_CORE",
    "KERNEL_AICPU": "AI_CPU",
    "KERNEL_AIVEC": "AI_VECTOR_CORE",
    "KERNEL_SIMT": "AI_VECTOR_CORE",
}

OP_TASK_TYPES = _enumerate_names(
    {0: "AI_CORE AI_CPU AI_VECTOR_CORE WRITE_BACK MIX_AIC MIX_AIV FFTS_PLUS DSA_SQE DVPP COMMUNICATION FUSION INVALID"}
)
MIX_AIC, MIX_AIV, COMMUNICATION = 4, 5, 9

DTYPES = {
    **_enumerate_names(
        {
            0: "FLOAT FLOAT16 INT8 INT32 UINT8",
            6: "INT16 UINT16 UINT32 INT64 UINT64 DOUBLE BOOL STRING DUAL_SUB_INT8 DUAL_SUB_UINT8 "
            "COMPLEX64 COMPLEX128 QINT8 QINT16 QINT32 QUINT8 QUINT16 RESOURCE STRING_REF DUAL",
        }
    ),
    **_enumerate_names(
        {
            26: "VARIANT BF16 UNDEFINED INT4 UINT1 INT2 UINT2 COMPLEX32 HIFLOAT8 FLOAT8_E5M2 "
            "FLOAT8_E4M3FN FLOAT8_E8M0 FLOAT6_E3M2 FLOAT6_E2M3 FLOAT4_E2M1 FLOAT4_E1M2 HIFLOAT4 HIFLOAT4_SCALE"
        },
        "DT_{}",
    ),
    **_enumerate_names(
        {230: "BOOL INT INT8 INT16 INT32 INT64 UINT UINT8 UINT16 UINT32 UINT64 FLOAT FLOAT16 FLOAT32 FLOAT64 COMPLEX"},
        "{}_",
    ),
}

_FORMATS = {
    **_enumerate_names(
        {
            0: "NCHW NHWC ND NC1HWC0 FRACTAL_Z NC1C0HWPAD NHWC1C0 FSR_NCHW FRACTAL_DECONV C1HWNC0 "
            "FRACTAL_DECONV_TRANSPOSE FRACTAL_DECONV_SP_STRIDE_TRANS NC1HWC0_C04 FRACTAL_Z_C04 "
            "CHWN FRACTAL_DECONV_SP_STRIDE8_TRANS HWCN NC1KHKWHWC0 BN_WEIGHT FILTER_HWCK",
            25: "C1HWNCoC0 MD NDHWC FRACTAL_ZZ FRACTAL_NZ NCDHW DHWCN NDC1HWC0 FRACTAL_Z_3D CN NC "
            "DHWNC FRACTAL_Z_3D_TRANSPOSE FRACTAL_ZN_LSTM FRACTAL_Z_G RESERVED ALL NULL "
            "ND_RNN_BIAS FRACTAL_ZN_RNN NYUV NYUV_A NCL FRACTAL_Z_WINO C1HWC0",
        }
    ),
    **_enumerate_names({20: "LOOKUPS KEYS VALUE OUTPUT HITS"}, "HASHTABLE_LOOKUP_{}"),
    **_enumerate_names({50: "16 32 2 4 8"}, "FRACTAL_NZ_C0_{}"),
    **_enumerate_names(
        {
            200: "UNKNOWN DEFAULT NC1KHKWHWC0 ND NCHW NHWC HWCN NC1HWC0 FRAC_Z C1HWNCOC0 FRAC_NZ "
            "NC1HWC0_C04 FRACTAL_Z_C04 NDHWC FRACTAL_ZN_LSTM FRACTAL_ZN_RNN ND_RNN_BIAS NDC1HWC0 "
            "NCDHW FRACTAL_Z_3D DHWNC DHWCN"
        },
        "{}_",
    ),
}

COMMUNICATION_DTYPES = _enumerate_names(
    {
        0: "INT8 INT16 INT32 FP16 FP32 INT64 UINT64 UINT8 UINT16 UINT32 FP64 BFP16 INT128",
        14: "HIF8 FP8E4M3 FP8E5M2 FP8E8M0",
    }
)


def get_implied_task_type(runtime_type: str) -> str:
    """Return the vendor's Task Type for a `runtime_type` such as KERNEL_MIX_AIC."""
    return _IMPLIED_TASK_TYPES.get(runtime_type, runtime_type.removeprefix("KERNEL_"))


def get_format_name(number: int) -> str:
    if number == NONE:
        return "UNDEFINED"
    name = _FORMATS.get(number & 0xFF, str(number & 0xFF))
    variant = (number >> 8) & 0xFFFF
    return f"{name}:{variant}" if variant else name
