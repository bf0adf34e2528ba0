// scores and their gradient are [rows, n]; targets and losses are [rows]. A target of n or more is ignored.

extern "C" __global__ void losses(A* losses, const T* scores, const unsigned* targets, u64 rows, u64 n) {
    EACH_ROW(row, rows) {
        const T* in = scores + row * n;
        A largest, sum, loss = 0;
        if (targets[row] < n) {
            exponentials(in, n, largest, sum);
            loss = log(sum) - (load(in[targets[row]]) - largest);
        }
        if (threadIdx.x % 32 == 0) losses[row] = loss;
    }
}

// gradient is one value: that of the mean over `counted` rows.
extern "C" __global__ void backward(T* of_scores, const T* scores, const unsigned* targets, const T* gradient, u64 rows, u64 n,
                                    f64 counted) {
    A scale = load(*gradient) / (A)counted;
    EACH_ROW(row, rows) {
        const T* in = scores + row * n;
        u64 target = targets[row];
        A largest, sum;
        exponentials(in, n, largest, sum);
        A inverse = 1 / sum;
        EACH_COLUMN(i, n) store(of_scores + row * n + i, target < n ? (exp(load(in[i]) - largest) * inverse - (i == target)) * scale : 0);
    }
}
