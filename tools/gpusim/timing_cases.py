"""The self-test's cases for the timing model. Each holds a kernel with one flaw to its twin, or to a figure by hand."""

import ctypes as c
import resource
import runpy
from pathlib import Path

from harness import (
    Gpu,
    call,
    case,
    compiled,
    counter,
    cublas_product,
    integer,
    kernel_microseconds,
    kernel_source,
    microseconds,
    new,
)

timed = case("", GPUSIM_TIMING="0.01")
START = 2
CYCLES = 1410  # in a microsecond
BYTES = 1.5e6  # in a microsecond
MIB = 1 << 20


def near(found: float, expected: float, tolerance: float = 0.1) -> None:
    assert abs(found / expected - 1) <= tolerance, f"{found} is not near {expected}"


def chain(length: str) -> str:
    """A body of dependent multiply-adds. Each takes a warp 4 cycles, and a multiprocessor half of one."""
    return f"float x = t;\n#pragma unroll 50\nfor (int i = 0; i < {length}; i++) x = x * x + 1; if (x == 3) *p = 0;"


@timed
def arithmetic_takes_time(a: Gpu) -> None:
    near(kernel_microseconds(a, chain("10000"), 256, 20000), 10000 * 8 * 0.5 * 20000 / 108 / CYCLES)


@timed
def pinned_memory_is_as_slow_as_the_link(a: Gpu) -> None:
    a.data = new("cuMemHostAlloc", c.c_size_t(4 * MIB), 0)
    kernel = compiled(kernel_source("p[blockIdx.x * 256 + t] = 1;"))
    near(microseconds(lambda: a.launch(kernel, a.data, 256, 4096)), START + 4 * MIB / 25e3)


@timed
def pinned_memory_in_a_table_is_as_slow(a: Gpu) -> None:
    source = b"""struct Table { int* at[64]; };
    extern "C" __global__ void inc(Table table) {
        table.at[blockIdx.x >> 10][(blockIdx.x & 1023) * 256 + threadIdx.x] = 1;
    }"""
    function = a.load(compiled(source))
    table = c.pointer(c.pointer((c.c_void_p * 64)(*(new("cuMemHostAlloc", c.c_size_t(MIB), 0) for _ in range(64)))))
    taken = microseconds(lambda: call("cuLaunchKernel", function, 1 << 16, 1, 1, 256, 1, 1, 0, a.stream, table, None))
    near(taken, 64 * MIB / 25e3)


@timed
def pinned_memory_that_nothing_filled_takes_no_room(a: Gpu) -> None:
    a = Gpu(0, 8 * MIB)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for _ in range(32):
        a.upload(a.pinned())
        a.download(a.pinned())
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 16 * 1024


@timed
def lanes_that_part_take_turns(a: Gpu) -> None:
    whole = kernel_microseconds(a, chain("2000"), 256, 20000)
    near(kernel_microseconds(a, "if (t % 32 == 0) {" + chain("2000") + "}", 256, 20000), whole)


@timed
def kernel_lasts_as_its_longest_block(a: Gpu) -> None:
    near(kernel_microseconds(a, chain("(blockIdx.x ? 50 : 100000)"), 32, 5000), 100000 * 4 / CYCLES)


@case("", GPUSIM_TIMING="0.01", GPUSIM_SAMPLES="1000")
def more_samples_find_any_long_block(a: Gpu) -> None:
    near(kernel_microseconds(a, chain("(blockIdx.x != 77 ? 50 : 100000)"), 32, 1000), 100000 * 4 / CYCLES)


@timed
def block_that_the_hosts_data_makes_long_is_found(a: Gpu) -> None:
    a = Gpu(0, 4000)
    a.upload((c.c_int * 1000)(*(100000 if block == 77 else 50 for block in range(1000))))
    near(microseconds(lambda: a.run("int n = p[blockIdx.x];" + chain("n"), 32, 1000)), 100000 * 4 / CYCLES)


@timed
def blocks_come_in_waves(a: Gpu) -> None:
    one, full, more = (kernel_microseconds(a, chain("5000"), 1024, blocks) - START for blocks in (1, 108, 109))
    near(one, 5000 * 32 * 0.5 / CYCLES)
    near(full, one, 0.01)
    near(more, 2 * one)


@timed
def long_blocks_should_start_first(a: Gpu) -> None:
    rising, falling = (
        kernel_microseconds(a, chain(f"{place} * 10"), 1024, 216) for place in ("blockIdx.x", "(215 - blockIdx.x)")
    )
    assert rising >= falling > 0.9 * 215 * 10 * 16 / CYCLES


@timed
def shared_memory_limits_resident_blocks(a: Gpu) -> None:
    free, limited = (kernel_microseconds(a, chain("5000"), 32, 108 * 24, shared=size) for size in (0, 48 * 1024))
    near(free, 5000 * 24 * 0.5 / CYCLES)
    near(limited, 5000 * 4 * 8 / CYCLES)


@timed
def registers_limit_resident_blocks(a: Gpu) -> None:
    def with_values(count: int) -> float:
        each = f"\n#pragma unroll\nfor (int i = 0; i < {count}; i++)"
        load = f"unsigned v[{count}]; {each} v[i] = ((volatile unsigned*)p)[i];"
        wait = "unsigned at = 0; for (int i = 0; i < 400; i++) at = ((volatile unsigned*)p)[at + 8192 + 8 * i];"
        return kernel_microseconds(a, f"{load} {wait} {each} ((volatile unsigned*)p)[at] = v[i];", 256, 108 * 8, MIB)

    few, many = with_values(2), with_values(160)
    assert integer("cuFuncGetAttribute", 4, new("cuModuleGetFunction", a.module, b"inc")) > 128
    near(few, 400 * 570 / CYCLES)
    near(many, 8 * few, 0.2)


@timed
def memory_moves_in_sectors(a: Gpu) -> None:
    for stride, moved in ((1, 4), (2, 8), (8, 32), (16, 32)):
        body = f"for (int i = 0; i < 8; i++) p[((blockIdx.x * 8 + i) * 256ull + t) * {stride}] = t;"
        near(kernel_microseconds(a, body, 256, 1 << 14, stride << 27), (moved << 25) / BYTES)


def passes(a: Gpu, count: int, row_bytes: int) -> float:
    """Each of 864 blocks at a time goes over a row of its own, in a buffer of 1 GiB."""
    packs = row_bytes // 16
    body = f"""const uint4* row = (const uint4*)p + blockIdx.x * {packs}ull; unsigned sum = 0;
        for (int pass = 0; pass < {count}; pass++) {{
            for (int i = t; i < {packs}; i += 256) sum += row[i].x ^ row[i].y ^ row[i].z ^ row[i].w;
            __syncthreads();
        }}
        if (sum == 7) *p = 0;"""
    return kernel_microseconds(a, body, 256, (1 << 30) // row_bytes, 1 << 30)


@timed
def second_pass_is_priced_unless_it_fits_l2(a: Gpu) -> None:
    one = (1 << 30) / BYTES
    near(passes(a, 1, 128 << 10), one)
    near(passes(a, 2, 128 << 10), 2 * one)
    near(passes(a, 2, 32 << 10), one)


@timed
def blocks_that_run_together_meet_in_l2(a: Gpu) -> None:
    def reading(row: str) -> float:
        body = f"""const uint4* row = (const uint4*)p + ({row}) * 4096ull; unsigned sum = 0;
            for (int i = t; i < 4096; i += 256) sum += row[i].x ^ row[i].y ^ row[i].z ^ row[i].w;
            if (sum == 7) *p = 0;"""
        return kernel_microseconds(a, body, 256, 1 << 15, 1 << 30)

    near(reading("blockIdx.x / 2"), (1 << 30) / BYTES)
    near(reading("blockIdx.x % 16384"), (2 << 30) / BYTES)


@timed
def bank_conflicts_take_turns(a: Gpu) -> None:
    for stride, ways in ((0, 1), (1, 1), (2, 2), (32, 32), (33, 1)):
        body = f"\n#pragma unroll 50\nfor (int i = 0; i < 500; i++) ((volatile int*)s)[t % 32 * {stride}] = i;"
        near(kernel_microseconds(a, body, 256, 108 * 80, shared=8192), 500 * 8 * ways * 80 / CYCLES)


@timed
def few_warps_do_not_hide_latency(a: Gpu) -> None:
    def summing(unrolled: int) -> float:
        body = f"""unsigned sum = 0;\n#pragma unroll {unrolled}
            for (int i = 0; i < 1024; i++) sum += p[(blockIdx.x * 1024 + i) * 32 + t];
            if (sum == 7) *p = 0;"""
        return kernel_microseconds(a, body, 32, 108, 108 << 17) - START

    near(summing(1), 1024 * 570 / CYCLES)
    near(summing(8), 128 * 570 / CYCLES, 0.15)


@timed
def many_buffers_take_time(a: Gpu) -> None:
    source = b"""struct Table { int4* at[64]; };
    extern "C" __global__ void inc(Table table) {
        int4* at = table.at[blockIdx.x >> 14] + (blockIdx.x & 16383) * 256 + threadIdx.x;
        int4 old = *at;
        *at = {old.y, old.z, old.w, old.x};
    }"""
    table = c.pointer(c.pointer((c.c_void_p * 64)(*(a.allocate(1 << 26) for _ in range(64)))))
    function = a.load(compiled(source))
    taken = microseconds(lambda: call("cuLaunchKernel", function, 1 << 20, 1, 1, 256, 1, 1, 0, a.stream, table, None))
    near(taken, 2 * (64 << 26) / BYTES)


@timed
def product_is_slow_unless_its_sides_are_whole_16_bytes(a: Gpu) -> None:
    def taken(m: int, n: int, k: int) -> float:
        return microseconds(lambda: cublas_product(a, m, n, k))

    whole = taken(4096, 4096, 4096)
    near(taken(4096, 4095, 4096), whole, 0.01)
    near(taken(4095, 4096, 4096), whole / 0.45, 0.01)
    near(taken(4096, 4096, 4095), whole / 0.45, 0.01)


@timed
def product_that_adds_reads_its_output(a: Gpu) -> None:
    plain = microseconds(lambda: cublas_product(a, 4096, 4096, 512))
    near(microseconds(lambda: cublas_product(a, 4096, 4096, 512, beta=1)) - plain, 32 * MIB / BYTES, 0.01)


@timed
def peer_has_the_same_prices_for_products(a: Gpu) -> None:
    peer = runpy.run_path(str(Path(__file__).parents[2] / "benches" / "prices.py"))

    def check(m: int, n: int, k: int, precision: str) -> None:
        size = 2 if precision == "bf16" else 4
        arithmetic = peer["product_seconds"](m, n, k, 1, peer["FLOPS"][precision], (m | k) * size % 16 == 0)
        memory = peer["KERNEL_START"] + (m * n + m * k + n * k) * size / peer["BANDWIDTH"]
        near(microseconds(lambda: cublas_product(a, m, n, k, precision)), 1e6 * max(arithmetic, memory), 1e-6)

    for shape in ((4096, 4096, 4096), (50257, 8192, 768), (768, 8192, 50257), (4096, 16, 4096), (256, 256, 512)):
        for precision in peer["FLOPS"]:
            check(*shape, precision)


@timed
def seeding_costs_a_set_up(a: Gpu) -> None:
    generator = new("curandCreateGenerator", 100)
    call("curandSetStream", generator, a.stream)

    def draw() -> float:
        return microseconds(lambda: call("curandGenerateUniform", generator, a.data, c.c_size_t(16)))

    first, second = draw(), draw()
    call("curandSetPseudoRandomGeneratorSeed", generator, c.c_uint64(1))
    near(first - second, 120, 0.01)
    near(draw(), first, 0.01)
    assert counter("generators") == 1
