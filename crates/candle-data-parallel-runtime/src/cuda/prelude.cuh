// What every kernel starts with. The host defines THREADS, and A, the type of arithmetic: f32 or f64.

typedef unsigned long long u64;
typedef long long i64;
typedef float f32;
typedef double f64;
// The toolkit's headers need not be installed where this runs, so the 16-bit types are our own.
struct bf16 { unsigned short bits; };
struct f16 { unsigned short bits; };

__device__ A load(f32 x) { return x; }
__device__ A load(f64 x) { return x; }
__device__ A load(bf16 x) { return __uint_as_float((unsigned)x.bits << 16); }
__device__ A load(f16 x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}

__device__ void store(f32* to, A x) { *to = x; }
__device__ void store(f64* to, A x) { *to = x; }
__device__ void store(f16* to, A x) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"((float)x));
    to->bits = bits;
}
__device__ void store(bf16* to, A x) {
    unsigned bits = __float_as_uint((float)x);
    to->bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // to nearest, ties to even
}

#define EACH(i, n) for (u64 i = (u64)blockIdx.x * THREADS + threadIdx.x; i < n; i += (u64)gridDim.x * THREADS)

// The block's sum, in a fixed order, on its first thread.
template <class T> __device__ T block_sum(T value) {
    __shared__ T warps[THREADS / 32];
    for (int step = 16; step; step /= 2) value += __shfl_down_sync(0xffffffff, value, step);
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    if (threadIdx.x == 0)
        for (int warp = 1; warp < THREADS / 32; warp++) value += warps[warp];
    return value;
}

__device__ f64 power(f64 base, f64 exponent) {
    f64 result = 1;
    for (u64 rest = exponent; rest; rest /= 2, base *= base)
        if (rest & 1) result *= base;
    return result;
}
