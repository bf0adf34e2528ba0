// Every tensor is [rows, n].

extern "C" __global__ void forward(T* y, const T* x, u64 rows, u64 n, u64 is_log) {
    EACH_ROW(row, rows) {
        const T* in = x + row * n;
        A largest, sum;
        exponentials(in, n, largest, sum);
        A log_sum = log(sum), inverse = 1 / sum;
        EACH_COLUMN(i, n) {
            A shifted = load(in[i]) - largest;
            store(y + row * n + i, is_log ? shifted - log_sum : exp(shifted) * inverse);
        }
    }
}

extern "C" __global__ void backward(T* of_x, const T* y, const T* gradient, u64 rows, u64 n, u64 is_log) {
    EACH_ROW(row, rows) {
        const T *out = y + row * n, *g = gradient + row * n;
        A sum = 0;
        EACH_COLUMN(i, n) sum += is_log ? load(g[i]) : load(g[i]) * load(out[i]);
        sum = warp_sum(sum);
        EACH_COLUMN(i, n) store(of_x + row * n + i, is_log ? load(g[i]) - exp(load(out[i])) * sum : load(out[i]) * (load(g[i]) - sum));
    }
}
