#include "machine.h"
#include <algorithm>
#include <chrono>
#include <cstdarg>
#include <cstring>
#include <dlfcn.h>
#include <execinfo.h>
#include <set>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <thread>
#include <unistd.h>

const int VIOLATION_EXIT = 86;
const u64 PINNED_BASE = 1ul << 45;
static std::vector<Stream*>& all_streams = *new std::vector<Stream*>;
static thread_local double thread_time;
static double violations;

bool is_pinned(u64 address) { return address / PINNED_BASE == 1; }

// A number from the environment; "8,4" gives GPU 0 the first and every later GPU the last.
double setting(const char* name, double otherwise, int gpu) {
    const char* text = getenv(name);
    if (!text || !*text) return otherwise;
    while (gpu-- && strchr(text, ',')) text = strchr(text, ',') + 1;
    return atof(text);
}

static void report() {
    for (Gpu& gpu : machine().gpus) {
        fprintf(stderr, "gpusim: gpu %d:", gpu.index);
        for (auto& [name, value] : gpu.counters) fprintf(stderr, " %s=%.0f", name.c_str(), value);
        fputc('\n', stderr);
    }
}

static Machine* boot() {
    auto* m = new Machine;
    int count = setting("GPUSIM_GPUS", 4);
    if (const char* visible = getenv("CUDA_VISIBLE_DEVICES"))
        count = isdigit(*visible) ? std::min<int>(count, 1 + std::count(visible, visible + strlen(visible), ',')) : 0;
    m->link = getenv("GPUSIM_LINK") ?: "pcie";
    if (!std::set<std::string>{"pcie", "nvlink", "slow", "none", "corrupt"}.count(m->link))
        halt("unknown GPUSIM_LINK %s", m->link.c_str());
    m->link_bandwidth = m->link == "nvlink" ? 250e9 : m->link == "slow" ? 2e9 : 25e9;
    m->locked_share = setting("GPUSIM_LOCK", 0);
    sscanf(getenv("GPUSIM_LOSE") ?: "", "%lu:%lu", &m->lose_bytes, &m->lose_after);
    m->dilation = setting("GPUSIM_TIMING", 0);
    sscanf(getenv("GPUSIM_FAIL") ?: "", "%d:%d", &m->fail_gpu, &m->fail_launch);
    m->gpus.resize(count);
    for (int i = 0; i < count; i++) {
        Gpu& gpu = m->gpus[i];
        gpu.index = i, gpu.speed = setting("GPUSIM_SPEED", 1, i),
        gpu.capacity = setting("GPUSIM_MEMORY_MIB", 81920, i) * 1048576;
        gpu.capability = setting("GPUSIM_CAPABILITY", 80, i);
        new_stream(gpu, true);
    }
    if (setting("GPUSIM_REPORT", 0)) atexit(report);
    return m;
}

Machine& machine() {
    static Machine* m = boot();
    return *m;
}

static void say(const char* format, va_list args) {
    char text[1024];
    vsnprintf(text, sizeof text, format, args);
    static auto& said = *new std::set<std::string>;
    if (!said.insert(format).second) return;
    fprintf(stderr, "gpusim: %s\n", text);
    void* frames[48];
    std::string offsets, program = "/proc/" + std::to_string(getpid()) + "/exe";
    for (int i = 0, n = backtrace(frames, 48); i < n; i++) {
        Dl_info info;
        if (!dladdr(frames[i], &info) || strstr(info.dli_fname, ".so")) continue;
        snprintf(text, sizeof text, " %lx", (char*)frames[i] - (char*)info.dli_fbase - 1);
        offsets += text;
    }
    if (!offsets.empty())
        (void)!system(
            ("addr2line -Cfps -e " + program + offsets + " | cut -c1-160 | head -n 24 | sed 's/^/    /' >&2").c_str());
}

void halt(const char* format, ...) {
    va_list args;
    va_start(args, format);
    say(format, args);
    _exit(VIOLATION_EXIT);
}

void violation(const char* format, ...) {
    va_list args;
    va_start(args, format);
    say(format, args);
    va_end(args);
    if (!setting("GPUSIM_KEEP_GOING", 0)) _exit(VIOLATION_EXIT);
    violations++;
}

double now() {
    using namespace std::chrono;
    static auto start = steady_clock::now();
    return machine().dilation ? duration<double>(steady_clock::now() - start).count() / machine().dilation : 0;
}

static void forget_past(Engine& engine) {
    for (double past = now(); !engine.empty() && engine.begin()->second < past;) engine.erase(engine.begin());
}

// Books work that can be interleaved with other work into the gaps from `start` on, and returns its end.
static double fill_gaps(Engine& engine, double start, double seconds) {
    forget_past(engine);
    double first = start, end = start;
    auto next = engine.upper_bound(start);
    if (next != engine.begin() && std::prev(next)->second >= start) first = (--next)->first;
    for (; next != engine.end() && next->first < end + seconds; next = engine.erase(next))
        seconds -= std::max(0.0, next->first - end), end = std::max(end, next->second);
    return engine[first] = end + seconds;
}

Call::Call(double host_seconds) : lock(machine().mutex) {
    machine().calls += host_seconds > 0;
    if (!machine().dilation) return;
    double locked = host_seconds * machine().locked_share;
    thread_time = std::max(thread_time, now()) + host_seconds - locked;
    if (locked) thread_time = fill_gaps(machine().driver_lock, thread_time, locked);
}

Call::~Call() {
    lock.unlock();
    double debt = thread_time - now();
    if (!machine().dilation || debt < 20 * US) return;
    [[maybe_unused]] static thread_local int precise = prctl(PR_SET_TIMERSLACK, 1);
    std::this_thread::sleep_for(std::chrono::duration<double>(debt * machine().dilation));
}

Gpu*& current() {
    static thread_local Gpu* gpu;
    return gpu;
}

Stream* new_stream(Gpu& gpu, bool blocking) {
    all_streams.push_back(new Stream{(int)all_streams.size(), gpu.index, blocking});
    gpu.streams.push_back(all_streams.back());
    return all_streams.back();
}

// The default stream handles name a different stream in every context, and one of them in every thread too.
CUresult resolve(CUstream handle, Stream*& stream) {
    static thread_local Stream* per_thread[64];
    if (handle > CU_STREAM_PER_THREAD)
        stream = (Stream*)handle;
    else if (!current())
        return CUDA_ERROR_INVALID_CONTEXT;
    else if (handle != CU_STREAM_PER_THREAD)
        stream = current()->streams[0];
    else
        stream = per_thread[current()->index] = per_thread[current()->index] ?: new_stream(*current(), true);
    return machine().gpus[stream->gpu].fault;
}

static void join(Clock& into, const Clock& other) {
    for (auto [stream, tick] : other) into[stream] = std::max(into[stream], tick);
}

static bool covers(const Clock& clock, const Access& access) {
    auto known = clock.find(access.stream);
    return known != clock.end() && known->second >= access.tick;
}

bool is_finished(const Clock& clock) {
    return std::ranges::all_of(clock, [](auto& last) { return covers(machine().finished, {last.first, last.second}); });
}

// Visits the parts of [lo, hi) that no stream has yet to write, nor to read if `reads` is set.
static void idle_parts(const Allocation& block, u64 lo, u64 hi, bool reads, auto visit) {
    std::multimap<u64, u64> busy{{hi, hi}};
    for (const Access& access : block.history)
        if ((reads || access.write) && access.lo < hi) busy.emplace(access.lo, access.hi);
    for (auto [from, to] : busy) {
        if (lo < from) visit((char*)block.base + lo, block.host + lo, from - lo);
        lo = std::max(lo, to);
    }
}

static void expect_unchanged(const Allocation& block, u64 lo, u64 hi) {
    idle_parts(block, lo, hi, false, [](char* hosts, char* gpus, u64 size) {
        if (memcmp(hosts, gpus, size))
            violation("race: the host changed pinned memory that a stream may still have been reading");
    });
}

// Shows the GPUs what the host has written to pinned memory.
void lend(Allocation& block, u64 lo, u64 hi) {
    if (block.gpu != HOST || machine().dilation) return;
    idle_parts(block, lo, hi, true, [](char* hosts, char* gpus, u64 size) { memcpy(gpus, hosts, size); });
    for (const Access& access : block.history)
        if (!access.write) expect_unchanged(block, std::max(lo, access.lo), std::min(hi, access.hi));
}

// Shows the host what finished work has written to pinned memory. Until then it sees NaNs.
static void take_back(Allocation& block) {
    auto done =
        std::ranges::partition(block.history, [](const Access& access) { return !covers(machine().finished, access); });
    std::vector<Access> accesses(done.begin(), done.end());
    for (Access& access : accesses)
        if (!access.write) expect_unchanged(block, access.lo, access.hi);
    block.history.erase(done.begin(), done.end());
    for (Access& access : accesses)
        if (access.write) idle_parts(block, access.lo, access.hi, false, memcpy);
}

void host_learns(const Clock& clock, double time) {
    join(machine().finished, clock);
    thread_time = std::max(thread_time, time);
    for (auto& [base, block] : machine().memory) {
        if (base >= DEVICE_BASE) break;
        take_back(block);
    }
}

void host_waits(const Clock& clock, double time) {
    host_learns(clock, time);
    if (current()) current()->counters["host_waits"]++;
}

void host_waits(Gpu& gpu) {
    Clock clock;
    double time = 0;
    for (Stream* stream : gpu.streams) join(clock, stream->clock), time = std::max(time, stream->ready);
    host_waits(clock, time);
}

Op::Op(Stream* stream, const char* what) : stream(stream), what(what) {
    auto& streams = machine().gpus[stream->gpu].streams;
    if (stream == streams[0]) {
        for (Stream* other : streams)
            if (other->blocking) after(other->clock, other->ready);
    } else if (stream->blocking) {
        after(streams[0]->clock, streams[0]->ready);
    }
    stream->clock[stream->id]++;
    stream->ready = std::max(stream->ready, thread_time);
}

void Op::after(const Clock& clock, double time) {
    join(stream->clock, clock);
    stream->ready = std::max(stream->ready, time);
}

char* Op::touch(u64 address, u64 size, bool write) {
    Allocation* block = find(address);
    if (!size || (!block && address < DEVICE_BASE && !is_pinned(address))) return (char*)address;
    if (!block) halt("%s uses %#lx, which is freed or was never allocated", what, address);
    Access access{stream->id, stream->clock[stream->id], address - block->base, address - block->base + size, write,
                  what};
    if (access.hi > block->size) halt("%s runs to byte %lu of an allocation of %lu", what, access.hi, block->size);
    if (machine().dilation) return block->host + access.lo;
    if (!ran) lend(*block, access.lo, access.hi);
    if (block->gpu == HOST && write) memset((char*)address, 0xff, size);
    std::erase_if(block->history, [&](const Access& old) {
        if (covers(machine().finished, old)) return true;
        if (covers(stream->clock, old)) return (write || !old.write) && access.lo <= old.lo && old.hi <= access.hi;
        if ((write || old.write) && old.lo < access.hi && access.lo < old.hi)
            violation("race: %s (stream %d, gpu %d) %s memory of gpu %d that %s (stream %d, gpu %d) may still be %s",
                      what, stream->id, stream->gpu, write ? "changes" : "reads", block->gpu, old.what, old.stream,
                      all_streams[old.stream]->gpu, old.write ? "writing" : "reading");
        return false;
    });
    block->history.push_back(access);
    return block->host + access.lo;
}

char* Op::touch_mapped(u64 address, u64 size, bool write) {
    Allocation* block = find(address);
    if (size && !block && address < DEVICE_BASE)
        halt("%s uses %#lx, which is neither device nor pinned memory", what, address);
    if (size && block && !can_reach(stream->gpu, *block))
        violation("%s on gpu %d uses memory of gpu %d without peer access", what, stream->gpu, block->gpu);
    return touch(address, size, write);
}

// Books the earliest gap that all the engines share, and returns its start.
static double book_together(const std::vector<Engine*>& engines, double start, double seconds) {
    for (bool moved = true; moved;) {
        moved = false;
        for (Engine* engine : engines) {
            auto next = engine->lower_bound(start + seconds);
            if (next != engine->begin() && std::prev(next)->second > start)
                start = std::prev(next)->second, moved = true;
        }
    }
    for (Engine* engine : engines) forget_past(*engine), (*engine)[start] = start + seconds;
    return start;
}

// Kernels of different streams share a GPU, and all GPUs share the host's memory.
void Op::occupy(double seconds, const std::vector<Engine*>& engines, double host_bytes) {
    if (!machine().dilation) return;
    bool kernel = engines.size() == 1 && engines[0] == &machine().gpus[stream->gpu].compute;
    double start = kernel ? fill_gaps(*engines[0], stream->ready, seconds) - seconds
                          : book_together(engines, stream->ready, seconds);
    stream->ready = start + seconds;
    if (kernel) machine().gpus[stream->gpu].counters["busy_ns"] += seconds * 1e9;
    if (host_bytes)
        stream->ready = std::max(stream->ready, fill_gaps(machine().host_memory, start, host_bytes / 150e9));
    static FILE* trace = getenv("GPUSIM_TRACE") ? fopen(getenv("GPUSIM_TRACE"), "w") : nullptr;
    static int events;
    if (trace)
        fprintf(trace, "%c{\"name\":\"%s\",\"ph\":\"X\",\"pid\":%d,\"tid\":%d,\"ts\":%.1f,\"dur\":%.1f}\n",
                events++ ? ',' : '[', what, stream->gpu, stream->id, start / US, seconds / US);
}

// Timing leaves large blocks untouched, so their pages cost nothing.
static bool on_heap(u64 size) { return size < (machine().dilation ? 1 << 15 : 1 << 20); }

static char* new_bytes(u64 size, u64 at = 0) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED_NOREPLACE : 0);
    char* bytes = (char*)(on_heap(size) && !at ? calloc(size + 1, 1)
                                               : mmap((void*)at, size, PROT_READ | PROT_WRITE, flags, -1, 0));
    if (bytes == MAP_FAILED) halt("the host cannot map %lu bytes", size);
    return machine().dilation ? bytes : (char*)memset(bytes, 0xff, size);
}

void pin(u64 address, u64 size) {
    machine().memory[address] = {address, size, machine().dilation ? (char*)address : new_bytes(size), HOST};
}

// Addresses are never reused, and new memory holds NaNs, so stale and unset data show.
CUresult allocate(int gpu, u64 size, bool pooled, u64* address) {
    static u64 next = DEVICE_BASE, next_pinned = PINNED_BASE;
    if (gpu == HOST) {
        pin(*address = (u64)new_bytes(size, next_pinned), size);
        next_pinned += (size + 8191) / 4096 * 4096;
        return CUDA_SUCCESS;
    }
    auto& counters = machine().gpus[gpu].counters;
    if (counters["memory"] + size > machine().gpus[gpu].capacity) return CUDA_ERROR_OUT_OF_MEMORY;
    counters["peak_memory"] = std::max(counters["peak_memory"], counters["memory"] += size);
    counters["allocations"]++;
    *address = next;
    next += (size + 1023) / 512 * 512;
    machine().memory[*address] = {*address, size, new_bytes(size), gpu, pooled};
    return CUDA_SUCCESS;
}

void release(Allocation& block) {
    if (block.gpu != HOST) machine().gpus[block.gpu].counters["memory"] -= block.size;
    if (is_pinned(block.base)) munmap((void*)block.base, block.size);
    if ((u64)block.host != block.base) on_heap(block.size) ? free(block.host) : (void)munmap(block.host, block.size);
    machine().memory.erase(u64(block.base));
}

Allocation* find(u64 address) {
    auto next = machine().memory.upper_bound(address);
    if (next == machine().memory.begin()) return nullptr;
    Allocation& block = std::prev(next)->second;
    return address - block.base < std::max(block.size, 1ul) ? &block : nullptr;
}

// Pool memory follows cuMemPoolSetAccess alone; other memory follows cuCtxEnablePeerAccess.
bool can_reach(int gpu, const Allocation& block) {
    if (block.gpu == gpu || block.gpu == HOST) return true;
    return block.pooled ? machine().gpus[block.gpu].pool_mapped_by >> gpu & 1
                        : machine().gpus[gpu].maps_memory_of >> block.gpu & 1;
}

// Memory-bound, and slower when there are too few threads to fill the multiprocessors.
double kernel_seconds(const Gpu& gpu, double bytes, double threads) {
    double filled = std::clamp(threads / (MULTIPROCESSORS * 512), 1e-4, 1.0);
    return KERNEL_START + bytes / (MEMORY_BANDWIDTH * filled) / gpu.speed;
}

CUresult count_launch(Gpu& gpu) {
    if (++gpu.counters["launches"] == machine().fail_launch && gpu.index == machine().fail_gpu)
        gpu.fault = CUDA_ERROR_LAUNCH_FAILED;
    return gpu.fault;
}

// For tests and benchmarks, through dlsym. Reading "peak_memory" starts a new peak.
extern "C" double gpusim_counter(const char* name, int gpu) {
    Call call;
    if (!strcmp(name, "violations")) return violations;
    if (!strcmp(name, "calls")) return machine().calls;
    if (!strcmp(name, "dilation")) return machine().dilation;
    auto& counters = machine().gpus.at(gpu).counters;
    double value = counters[name];
    if (!strcmp(name, "peak_memory")) counters[name] = counters["memory"];
    return value;
}
