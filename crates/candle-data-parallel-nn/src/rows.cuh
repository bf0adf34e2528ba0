// For kernels that give each row of n elements to one warp. T is the tensors' type, and A that of the arithmetic.

#define EACH_ROW(row, rows) \
    for (u64 row = ((u64)blockIdx.x * THREADS + threadIdx.x) / 32; row < rows; row += (u64)gridDim.x * (THREADS / 32))
#define EACH_COLUMN(i, n) for (u64 i = threadIdx.x % 32; i < n; i += 32)
#define MINUS_INFINITY ((A)__int_as_float(0xff800000))

// Every lane gets the result, with the same bits.
__device__ A warp_sum(A value) {
    for (int step = 16; step; step /= 2) value += __shfl_xor_sync(0xffffffff, value, step);
    return value;
}

__device__ A warp_max(A value) {
    for (int step = 16; step; step /= 2) value = fmax(value, __shfl_xor_sync(0xffffffff, value, step));
    return value;
}

// A row's largest value, and the sum of exp(value - largest).
__device__ void exponentials(const T* x, u64 n, A& largest, A& sum) {
    largest = MINUS_INFINITY;
    EACH_COLUMN(i, n) largest = fmax(largest, load(x[i]));
    largest = warp_max(largest);
    sum = 0;
    EACH_COLUMN(i, n) sum += exp(load(x[i]) - largest);
    sum = warp_sum(sum);
}
