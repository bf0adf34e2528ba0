// x, y and their gradients are [rows, n]; weight and bias are [n]; statistics is [rows, 2].

// A row's mean, and one over its deviation. Two passes, since a sum of raw squares loses a small variance.
__device__ void statistics_of(const T* x, u64 n, f64 eps, u64 remove_mean, A& mean, A& scale) {
    mean = 0;
    if (remove_mean) {
        EACH_COLUMN(i, n) mean += load(x[i]);
        mean = warp_sum(mean) / n;
    }
    A squares = 0;
    EACH_COLUMN(i, n) {
        A centred = load(x[i]) - mean;
        squares += centred * centred;
    }
    scale = 1 / sqrt(warp_sum(squares) / n + (A)eps);
}

extern "C" __global__ void forward(T* y, const T* x, const T* weight, const T* bias, u64 rows, u64 n, f64 eps, u64 remove_mean) {
    EACH_ROW(row, rows) {
        const T* in = x + row * n;
        A mean, scale;
        statistics_of(in, n, eps, remove_mean, mean, scale);
        EACH_COLUMN(i, n) store(y + row * n + i, (load(in[i]) - mean) * scale * load(weight[i]) + (bias ? load(bias[i]) : 0));
    }
}

extern "C" __global__ void backward(T* of_x, A* statistics, const T* x, const T* weight, const T* gradient, u64 rows, u64 n, f64 eps,
                                    u64 remove_mean) {
    EACH_ROW(row, rows) {
        const T *in = x + row * n, *g = gradient + row * n;
        A mean, scale, shift = 0, slope = 0;
        statistics_of(in, n, eps, remove_mean, mean, scale);
        EACH_COLUMN(i, n) {
            A scaled = load(g[i]) * load(weight[i]);
            shift += scaled;
            slope += scaled * (load(in[i]) - mean) * scale;
        }
        shift = remove_mean ? warp_sum(shift) / n : 0;
        slope = warp_sum(slope) / n;
        EACH_COLUMN(i, n) store(of_x + row * n + i, (load(g[i]) * load(weight[i]) - shift - (load(in[i]) - mean) * scale * slope) * scale);
        if (threadIdx.x % 32 == 0) statistics[2 * row] = mean, statistics[2 * row + 1] = scale;
    }
}

// sums is [runs, n]: the weight's gradient from each of that many interleaved sets of rows.
extern "C" __global__ void weight_sums(A* sums, const A* statistics, const T* x, const T* gradient, u64 rows, u64 n, u64 runs) {
    EACH(at, runs * n) {
        u64 column = at % n;
        A sum = 0;
        for (u64 row = at / n; row < rows; row += runs)
            sum += load(gradient[row * n + column]) * (load(x[row * n + column]) - statistics[2 * row]) * statistics[2 * row + 1];
        sums[at] = sum;
    }
}
