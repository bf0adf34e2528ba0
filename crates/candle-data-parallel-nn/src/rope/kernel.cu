// x and y are [rows, 2 * half]; cosines and sines are [tables, tokens, half]. Backward turns in direction -1.

extern "C" __global__ void rotate(T* y, const T* x, const T* cosines, const T* sines, u64 rows, u64 half, u64 tokens,
                                  u64 rows_per_token, u64 rows_per_table, u64 is_interleaved, f64 direction) {
    EACH_ROW(row, rows) {
        u64 angles = (row / rows_per_table * tokens + row / rows_per_token % tokens) * half;
        EACH_COLUMN(pair, half) {
            u64 first = row * 2 * half + (is_interleaved ? 2 * pair : pair), second = first + (is_interleaved ? 1 : half);
            A c = load(cosines[angles + pair]), s = load(sines[angles + pair]) * (A)direction;
            A a = load(x[first]), b = load(x[second]);
            store(y + first, a * c - b * s);
            store(y + second, a * s + b * c);
        }
    }
}
