"""A small export whose expected values are easy to verify."""

import csv
import io

START = 1_780_000_000_000_000
HEADER = (
    "Step Id,Device_id,Name,Type,Accelerator Core,Start Time(us),Duration(us),Block Dim,"
    "Input Shapes,Input Data Types,Input Formats,aicore_time(us),aic_total_cycles,aic_mac_ratio,"
    "aic_mte2_ratio,cube_utilization(%)"
)
ROWS = [
    f'7,2,mm,MatMul,AI_CORE,{START}.001\t,1200.5,20,"""2,3;4""",FLOAT;INT8,ND;ND,1000.0,36000000,0.5,0.25,80.0',
    f"7,2,hcom_allReduce__042_0_1,hcom_allReduce_,HCCL,{START + 2000}.250\t,30.125,0" + ",N/A" * 8,
    f'8,2,mm,MatMul,AI_CORE,{START + 3000}.999\t,400.5,10,"""8""",FLOAT16,ND,200.0,3600000,0.25,0.5,20.0',
]
PATH = "/p/kernel_details.csv"


def format_export(rows=ROWS, header=HEADER):
    return "".join(f"{line}\n" for line in [header, *rows])


def rewrite_export(transform=lambda rows: rows, **dialect):
    """Return the sample after applying `transform` to its list of rows, the first of which is the header."""
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(transform(list(csv.reader(io.StringIO(format_export())))))
    return out.getvalue()


def remove_columns(*names):
    return rewrite_export(
        lambda rows: [[cell for name, cell in zip(rows[0], row, strict=True) if name not in names] for row in rows]
    )


MSPROF_OP = {
    "/p/OPPROF_1_A/OpBasicInfo.csv": ("Op Name,Op Type,Task Duration(us),Block Dim,Device Id,\nadd,vector,12.5,2,3,\n"),
    "/p/OPPROF_1_A/PipeUtilization.csv": (
        "block_id,sub_block_id,aiv_total_cycles,aiv_vec_ratio,aiv_mte2_ratio,\n"
        "0,vector0,1000,0.5,0.2,\n"
        "1,vector0,3000,0.1,0.6,\n"
    ),
}
