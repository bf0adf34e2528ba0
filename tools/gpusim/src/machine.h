// The simulated machine: GPUs, streams, memory and time. Everything here runs under one `Call`.
#pragma once
#include "a100.h"
#include "kernel.h"
#include <cuda.h>
#include <map>
#include <mutex>
#include <string>
#include <vector>

const int HOST = -1;

// For each stream, the last of its operations that is known to come first.
using Clock = std::map<int, u64>;
// A unit that does one thing at a time, as busy intervals from start to end.
using Engine = std::map<double, double>;

struct Stream {
    int id, gpu;
    bool blocking;
    Clock clock;
    double ready = 0;
    u64 polled = 0;
};
struct Access {
    int stream;
    u64 tick, lo, hi;
    bool write;
    const char* what;
};
// `host` holds the bytes as GPUs see them. For pinned memory, `base` holds them as the host sees them.
// When modelling time, `real` marks bytes that came from the host through copies alone.
struct Allocation {
    u64 base, size;
    char* host;
    int gpu;
    bool pooled;
    std::vector<Access> history;
    bool real = gpu == HOST;
    bool is_uploaded = false;  // and more than a few sizes: indices, say, on which a block's work may depend
};

struct Gpu {
    int index, capability;
    double speed, capacity;
    CUresult fault = CUDA_SUCCESS;               // sticky, as on a real context
    std::vector<Stream*> streams;                // the first is the legacy default stream
    u64 maps_memory_of = 0, pool_mapped_by = 0;  // bit sets of GPUs
    u64 references = 0, release_threshold = 0;
    Engine compute, send, receive, upload, download;
    std::map<std::string, double> counters;
};

struct Machine {
    std::vector<Gpu> gpus;
    std::string link;
    double dilation;  // 0: compute and check; otherwise model time, this many times slower than the wall clock
    double link_bandwidth;
    double locked_share, calls = 0;
    int fail_gpu = -1, fail_launch = 0;
    u64 lose_bytes = ~0ul, lose_after = 0;
    Engine driver_lock, host_memory;
    std::mutex mutex;
    Clock finished;  // what the host has waited for
    std::map<u64, Allocation> memory;

    // Whether the next transfer over a peer link delivers zeros.
    bool loses(u64 bytes) { return link == "corrupt" || (bytes >= lose_bytes && (!lose_after || !lose_after--)); }
};
Machine& machine();

// One API call: holds the machine's lock, charges the calling thread, and sleeps off its debt on leaving.
struct Call {
    std::unique_lock<std::mutex> lock;
    explicit Call(double host_seconds = 0);
    ~Call();
};

// One operation on a stream. It takes effect at once; its accesses are checked against all earlier ones.
struct Op {
    Stream* stream;
    const char* what;
    bool ran = false;  // a kernel's accesses are known only afterwards
    Op(Stream*, const char* what);
    void after(const Clock&, double time);
    char* touch(u64 address, u64 size, bool write);         // from a copy engine: any memory
    char* touch_mapped(u64 address, u64 size, bool write);  // from a kernel: own or peer-mapped memory
    void occupy(double seconds, const std::vector<Engine*>&, double host_bytes = 0);
};

Gpu*& current();
Stream* new_stream(Gpu&, bool blocking);
CUresult resolve(CUstream, Stream*&);
bool is_finished(const Clock&);
void host_learns(const Clock&, double time);
void host_waits(const Clock&, double time);
void host_waits(Gpu&);
double now();

CUresult allocate(int gpu, u64 size, bool pooled, u64* address);
void pin(u64 address, u64 size);
void lend(Allocation&, u64 lo, u64 hi);
void release(Allocation&);
bool is_pinned(u64 address);
Allocation* find(u64 address);
bool can_reach(int gpu, const Allocation&);
double kernel_seconds(const Gpu&, double bytes, double threads);
CUresult count_launch(Gpu&);

void violation(const char* format, ...) __attribute__((format(printf, 1, 2)));
[[noreturn]] void halt(const char* format, ...) __attribute__((format(printf, 1, 2)));
double setting(const char* name, double otherwise, int gpu = 0);

template <class T, class V>
CUresult give(T* out, V value) {
    return *out = (T)value, CUDA_SUCCESS;
}

#define ON_STREAM(handle) \
    Stream* stream;       \
    if (CUresult error = resolve(handle, stream)) return error
#define IN_CONTEXT                                     \
    if (!current()) return CUDA_ERROR_INVALID_CONTEXT; \
    Gpu& gpu = *current()
