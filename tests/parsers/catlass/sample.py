"""A small tuner run, as its CSV and as its terminal output."""

CSV, LOG = "/c/tuned.csv", "/c/tuner.log"
TIMES = (20.5, 0.0, 12.25, 31.0)
_SEPARATOR = "=" * 32


def build_candidates(times=TIMES, kind="00_basic_matmul", first=1, **extra):
    """Return one row per duration in `times`. Candidate n has an L1 tile of 16n x 128 x 256."""
    types = "_".join(["fp16xRowMajor"] * 3)
    return [
        {
            "case_id": n,
            "task_duration(us)": f"{time:.3f}",
            "device_id": 2,
            "operation": "Gemm",
            "description": f"catlass_gemm_{kind}_{types}_{16 * n}x128x256_16x128x64_swizzle3x1",
            "m": 100,
            "n": 200,
            "k": 300,
            **dict.fromkeys("ABC", "fp16:row"),
            **extra,
        }
        for n, time in enumerate(times, first)
    ]


def format_csv(rows=None):
    rows = rows or build_candidates()
    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, *([str(row.get(name, "")) for name in names] for row in rows)]
    return "".join(",".join(line) + "\n" for line in lines)


def format_preamble(count):
    return f"[INFO ] Start to initialize device 2\n[INFO ] Initializing {count} operations\n"


def format_blocks(rows):
    bodies = ("".join(f"{key:>20} : {value}\n" for key, value in row.items()) for row in rows)
    return "".join(f"{_SEPARATOR}\n\n{body}\n" for body in bodies)


def format_final_table(rows):
    return f"{_SEPARATOR}\nTop 10:\n{format_csv(rows[:10])}[INFO ] Save profile data to {CSV} success\n"


def format_log(rows=None):
    rows = rows or build_candidates()
    return format_preamble(len(rows)) + format_blocks(rows) + format_final_table(rows)
