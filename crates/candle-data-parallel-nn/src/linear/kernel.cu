// x and y are [rows, n], and bias is [n].

extern "C" __global__ void add_bias(T* y, const T* bias, u64 rows, u64 n) {
    EACH_ROW(row, rows) EACH_COLUMN(i, n) store(y + row * n + i, load(y[row * n + i]) + load(bias[i]));
}

// sums is [runs, n]: the sum of each of that many interleaved sets of rows.
extern "C" __global__ void column_sums(A* sums, const T* x, u64 rows, u64 n, u64 runs) {
    EACH(at, runs * n) {
        u64 column = at % n;
        A sum = 0;
        for (u64 row = at / n; row < rows; row += runs) sum += load(x[row * n + column]);
        sums[at] = sum;
    }
}
