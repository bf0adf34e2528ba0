// The kernels of `crate::kernel`, which documents them. X is the type that is read, and Y the one written.

extern "C" __global__ void convert(Y* to, const X* from, u64 n, const f64* condition) {
    // Only a copy between equal types has a condition.
    if (condition && *condition == 0) from = (const X*)to;
    EACH(i, n) store(to + i, load(from[i]));
}

struct Terms { const X* at[MOST_TERMS]; };

extern "C" __global__ void sum(Y* to, Terms terms, u64 count, u64 n, f64 scale, f64* squares) {
    f64 square = 0;
    EACH(i, n) {
        A total = 0;
        for (u64 term = 0; term < count; term++) total += load(terms.at[term][i]);
        total *= (A)scale;
        store(to + i, total);
        square += (f64)total * total;
    }
    if (!squares) return;
    square = block_sum(square);
    if (threadIdx.x == 0) squares[blockIdx.x] = square;
}

extern "C" __global__ void total(f64* to, const f64* from, u64 n) {
    f64 sum = 0;
    EACH(i, n) sum += from[i];
    sum = block_sum(sum);
    if (threadIdx.x == 0) *to = sum;
}

template <class Word> __device__ void checksum(u64* total, const Word* from, u64 n, u64 salt, u64 factor) {
    u64 hash = 0;
    EACH(i, n) hash += (u64)from[i] * ((unsigned)(i + salt) * 0x9e3779b1u | 1u);
    hash = block_sum(hash);
    if (threadIdx.x == 0) atomicAdd(total, hash * factor);
}

#define CHECKSUM(name, Word) \
    extern "C" __global__ void name(u64* total, const Word* from, u64 n, u64 salt, u64 factor) { checksum(total, from, n, salt, factor); }
CHECKSUM(checksum8, unsigned char)
CHECKSUM(checksum16, unsigned short)
CHECKSUM(checksum32, unsigned)
