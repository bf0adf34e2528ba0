// The driver API's modules and kernel launches. A kernel is translated on first use and kept on disk.
#include "machine.h"
#include <algorithm>
#include <csetjmp>
#include <cstring>
#include <deque>
#include <dlfcn.h>
#include <fstream>
#include <random>
#include <set>
#include <sstream>
#include <unistd.h>

struct Cost {
    double busy = 0, local = 0;
    std::map<int, double> read, written;
};  // seconds, then bytes; the maps are by peer
struct Kernel {
    std::string name;
    void (*run)(Launch*);
    const int* param_sizes;
    u32 max_threads, static_shared;
    std::map<std::string, Cost> measured;  // by launch shape and scalar arguments
};
struct Module {
    int gpu;
    std::string text;
    size_t hash = std::hash<std::string>()(text);
};
struct Function {
    int gpu;
    Kernel* kernel;
    u32 max_dynamic_shared = 48 * 1024 - kernel->static_shared;
};
struct Run : Launch {
    std::deque<Touch> touches;
    std::jmp_buf escape;
    const char* name;
    // For a sample: how each buffer that it has touched began.
    std::map<char*, std::string>* before = nullptr;
};

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    IN_CONTEXT;
    if (!strstr((const char*)image, ".version")) halt("only PTX modules are simulated");
    bool needs_cuda_13 = atof(strstr((const char*)image, ".version") + 8) >= 9;
    if (needs_cuda_13 && setting("GPUSIM_DRIVER", CUDA_VERSION) < 13000) return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
    const char* target = strstr((const char*)image, ".target sm_");
    if (target && atoi(target + 11) > gpu.capability) return CUDA_ERROR_INVALID_PTX;
    *module = (CUmodule) new Module{gpu.index, (const char*)image};
    return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule* module, const char* path) {
    std::ifstream file(path);
    return file ? cuModuleLoadData(module, (std::stringstream() << file.rdbuf()).str().c_str())
                : CUDA_ERROR_FILE_NOT_FOUND;
}
CUresult cuModuleUnload(CUmodule module) { return delete (Module*)module, CUDA_SUCCESS; }

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute attribute, int value) {
    Call call;
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_SUCCESS;
    return value > 163 * 1024 ? CUDA_ERROR_INVALID_VALUE : give(&((Function*)handle)->max_dynamic_shared, value);
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction handle) {
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) halt("function attribute %d is not simulated", attribute);
    return give(value, ((Function*)handle)->kernel->max_threads);
}

// Only threads limit occupancy here: 2048 on each of 108 multiprocessors.
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, CUfunction, int threads, size_t, unsigned) {
    return threads > 0 ? give(blocks, std::min(32, 2048 / threads)) : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuOccupancyMaxPotentialBlockSizeWithFlags(int* blocks, int* threads, CUfunction handle, CUoccupancyB2DSize,
                                                   size_t, int limit, unsigned) {
    *threads = std::min<int>(((Function*)handle)->kernel->max_threads, limit ?: 1024);
    return give(blocks, 108 * std::min(32, 2048 / *threads));
}

static Kernel* translate(const std::string& ptx, const std::string& name) {
    static std::mutex mutex;
    static auto& kernels = *new std::map<std::string, Kernel>;
    std::lock_guard lock(mutex);
    std::string stem = GPUSIM_BUILD "/kernels/" + std::to_string(std::hash<std::string>()(ptx + name)),
                library = stem + ".so";
    if (kernels.count(stem)) return &kernels[stem];
    if (access(library.c_str(), R_OK)) {
        std::string source = stem + "." + std::to_string(getpid()) + ".ptx";
        std::ofstream(source) << ptx;
        if (system(("python3 '" GPUSIM_BUILD "/ptx2cpp.py' '" + source + "' '" + name + "' '" + library + "'").c_str()))
            halt("could not translate the kernel %s", name.c_str());
        unlink(source.c_str());
    }
    void* code = dlopen(library.c_str(), RTLD_NOW);
    if (!code) halt("%s", dlerror());
    auto* limits = (const u32*)dlsym(code, "limits");
    return &(kernels[stem] = {name, (void (*)(Launch*))dlsym(code, "run"), (const int*)dlsym(code, "param_sizes"),
                              limits[0], limits[1]});
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule handle, const char* name) {
    static std::mutex mutex;
    static auto& functions = *new std::map<std::pair<int, Kernel*>, Function>;
    static thread_local std::map<std::tuple<int, size_t, std::string>, Function*> seen;
    Module& module = *(Module*)handle;
    Function*& found = seen[{module.gpu, module.hash, name}];
    if (!found) {
        if (module.text.find(".entry " + std::string(name) + "(") == std::string::npos) return CUDA_ERROR_NOT_FOUND;
        Kernel* kernel = translate(module.text, name);
        std::lock_guard lock(mutex);
        found = &functions.try_emplace({module.gpu, kernel}, Function{module.gpu, kernel}).first->second;
    }
    *function = (CUfunction)found;
    return CUDA_SUCCESS;
}

static void fail(Launch* launch, const char* why) {
    Run& run = *(Run*)launch;
    if (strcmp(why, "device-side assert") && !machine().dilation) halt("the kernel %s: %s", run.name, why);
    std::longjmp(run.escape, 1);
}

static Touch* find_touch(Launch* launch, u64 address, u64 size) {
    Run& run = *(Run*)launch;
    for (Touch& touch : run.touches)
        if (address >= touch.base && address + size <= touch.base + touch.size) return &touch;
    Allocation* block = find(address);
    if (!block || address + size > block->base + block->size) fail(launch, "an access outside every live allocation");
    lend(*block, 0, block->size);
    if (run.before) run.before->try_emplace(block->host, block->host, std::min<u64>(block->size, 64 << 10));
    return &run.touches.emplace_back(Touch{block->base, block->size, block->host, {~0ul, ~0ul}});
}

static bool execute(Kernel& kernel, Run& run) {
    if (setjmp(run.escape)) return false;
    kernel.run(&run);
    return true;
}

static void compute(Op& op, Kernel& kernel, Run& run) {
    Gpu& gpu = machine().gpus[op.stream->gpu];
    static std::minstd_rand random(std::random_device{}());
    run.first_block = random();  // blocks run in no fixed order, so sums by atomics vary
    if (!execute(kernel, run)) gpu.fault = CUDA_ERROR_ASSERT;
    op.ran = true;
    for (Touch& touch : run.touches) {
        for (int write : {0, 1})
            if (touch.hi[write])
                op.touch_mapped(touch.base + touch.lo[write], touch.hi[write] - touch.lo[write], write);
        int owner = find(touch.base)->gpu;
        if (owner == gpu.index || owner == HOST) continue;
        if (machine().link == "corrupt") violation("%s uses a peer link that loses data", op.what);
        machine().gpus[touch.hi[1] ? gpu.index : owner].counters["peer_bytes_sent"] += touch.bytes;
        machine().gpus[touch.hi[1] ? owner : gpu.index].counters["peer_bytes_received"] += touch.bytes;
    }
}

// Tensor-core time comes on top of the busiest other unit's. The rates are 108 multiprocessors' at 1.41 GHz.
static double busy_seconds(const Work& work) {
    double cycles =
        std::max({work.instructions / 128.0, work.arithmetic / 64.0, work.special / 16.0, work.shared_bytes / 128.0});
    return cycles / (108 * 1.41e9) + work.tensor_flops / (312e12 * 0.85);
}

static bool always_runs(double blocks, const Cost& cost) { return blocks == 1 && cost.local <= 4096; }

// Up to eight blocks, spread along each axis of the grid, stand for all, up to one pass over each buffer.
// What they use beyond that is taken to be in the buffers that the launch was `given` and no sampled block touched.
static Cost sample(int gpu, Kernel& kernel, Run& run, u64 blocks, const std::set<u64>& given) {
    struct Use {
        double bytes;
        bool read, written;
    };
    std::map<u64, Use> uses;
    std::map<char*, std::string> before;
    std::set<char*> written;
    run.before = &before;
    u64 samples = std::min(blocks, 8ul);
    for (u64 i = 0; i < samples; i++) {
        auto along = [&](int axis, u64 step) { return (i * step % 8 * 2 + 1) * run.grid[axis] / 16; };
        run.first_block = blocks <= 8 ? i : along(0, 1) + run.grid[0] * (along(1, 3) + run.grid[1] * along(2, 5));
        run.touches.clear();
        execute(kernel, run);
        for (Touch& touch : run.touches) {
            double span = 0;
            for (int write : {0, 1}) span += touch.hi[write] ? touch.hi[write] - touch.lo[write] : 0;
            if (touch.hi[1]) written.insert(find(touch.base)->host);
            Use& use = uses[touch.base];
            use.bytes += std::min<double>(touch.bytes, span) * blocks / samples, use.read |= !!touch.hi[0],
                use.written |= !!touch.hi[1];
        }
    }
    Cost cost{busy_seconds(run.work) * blocks / samples};
    double beyond = 0, unseen = 0;
    for (u64 base : given) unseen += uses.count(base) ? 0 : 2.0 * find(base)->size;
    for (auto [base, use] : uses) {
        Allocation& block = *find(base);
        double bytes = std::min<double>(use.bytes, block.size * (use.read + use.written));
        (block.gpu == gpu || block.gpu == HOST ? cost.local
         : use.written                         ? cost.written[block.gpu]
                                               : cost.read[block.gpu]) += bytes;
        beyond += use.bytes - bytes;
    }
    cost.local += std::min(beyond, unseen);
    // A launch that is not computed must not raise a flag, as a checksum of a few blocks would.
    if (!always_runs(blocks, cost))
        for (char* start : written) before[start].copy(start, std::string::npos);
    run.before = nullptr;
    return cost;
}

// Each distinct launch is sampled once. A small launch of one block always runs.
static void model_time(Op& op, Kernel& kernel, Run& run) {
    Gpu& gpu = machine().gpus[op.stream->gpu];
    std::string key((char*)run.grid, sizeof run.grid + sizeof run.block);
    std::set<u64> given;
    for (int i = 0; int size = kernel.param_sizes[i]; i++)
        for (int at = 0; at < size; at += 8) {
            u64 word = size - at >= 8 ? ((u64*)run.params[i])[at / 8] : 0;
            Allocation* block = word >= DEVICE_BASE ? find(word) : nullptr;
            if (block)
                key += block->gpu == gpu.index ? 'L' : char(block->gpu), block->real = false, given.insert(block->base);
            else
                key.append((char*)run.params[i] + at, std::min(8, size - at));
        }
    double blocks = (double)run.grid[0] * run.grid[1] * run.grid[2],
           threads = blocks * run.block[0] * run.block[1] * run.block[2];
    auto [entry, fresh] = kernel.measured.try_emplace(key);
    Cost& cost = entry->second;
    run.max_blocks = 1;
    if (fresh)
        cost = sample(gpu.index, kernel, run, blocks, given);
    else if (always_runs(blocks, cost))
        execute(kernel, run);
    std::vector<Engine*> engines{&gpu.compute};
    double in = 0, out = 0;
    for (auto [peer, bytes] : cost.read) in += bytes, engines.push_back(&machine().gpus[peer].send);
    for (auto [peer, bytes] : cost.written) out += bytes, engines.push_back(&machine().gpus[peer].receive);
    if (in) engines.push_back(&gpu.receive);
    if (out) engines.push_back(&gpu.send);
    double busy = cost.busy / std::min({blocks / 108, threads / (108 * 128), 1.0}) / gpu.speed;
    op.occupy(std::max({kernel_seconds(gpu, cost.local, threads), 2 * US + busy,
                        std::max(in, out) / machine().link_bandwidth}),
              engines);
}

CUresult cuLaunchKernel(CUfunction handle, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                        unsigned shared, CUstream stream_handle, void** params, void**) {
    Call call(4 * US);
    ON_STREAM(stream_handle);
    Function& function = *(Function*)handle;
    if (function.gpu != stream->gpu) return CUDA_ERROR_INVALID_HANDLE;
    if (!gx || !gy || !gz || !bx || !by || !bz || bz > 64 || gy > 65535 || gz > 65535) return CUDA_ERROR_INVALID_VALUE;
    if (bx * by * bz > function.kernel->max_threads || shared > function.max_dynamic_shared)
        return CUDA_ERROR_INVALID_VALUE;
    if (count_launch(machine().gpus[stream->gpu])) return CUDA_SUCCESS;  // a fault shows in the next call
    Op op(stream, function.kernel->name.c_str());
    Run run{{{gx, gy, gz}, {bx, by, bz}, shared, 0, 0, params, find_touch, fail}};
    run.name = op.what;
    (machine().dilation ? model_time : compute)(op, *function.kernel, run);
    return CUDA_SUCCESS;
}
