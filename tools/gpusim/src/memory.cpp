// The driver API's allocations, pools and copies.
#include "machine.h"
#include <algorithm>
#include <cstring>
#include <sys/mman.h>

const u64 SMALL_COPY = 64 << 10, REAL_COPY = 16 << 20;
const double STAGED_BANDWIDTH = 12.5e9;

static bool moves_data(u64 bytes) { return !machine().dilation || bytes <= SMALL_COPY; }

// Whether anything has filled these pages of pinned memory. When modelling time, large kernels do not.
static bool is_filled(u64 address, u64 bytes) {
    u64 first = address / 4096 * 4096;
    std::vector<unsigned char> pages((address + bytes - first + 4095) / 4096);
    return mincore((void*)first, address + bytes - first, pages.data()) ||
           std::ranges::all_of(pages, [](unsigned char page) { return page & 1; });
}

static bool has_pools() {
    static bool has = setting("GPUSIM_POOLS", 1);
    return has;
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
    Call call(10 * US);
    IN_CONTEXT;
    *total = gpu.capacity, *free = gpu.capacity - gpu.counters["memory"];
    return gpu.fault;
}

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t size, CUstream handle) {
    Call call(US);
    ON_STREAM(handle);
    if (!has_pools()) return CUDA_ERROR_NOT_SUPPORTED;
    if (!size) return *address = 0, CUDA_SUCCESS;
    if (CUresult error = allocate(stream->gpu, size, true, (u64*)address)) return error;
    Op(stream, "the allocation").touch(*address, size, true);
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
    Call call(100 * US);
    IN_CONTEXT;
    return gpu.fault ?: size ? allocate(gpu.index, size, false, (u64*)address) : CUDA_ERROR_INVALID_VALUE;
}

static bool can_pin(u64 bytes) {
    static double limit = setting("GPUSIM_PINNED_MIB", 0) * 1048576;
    if (!limit) return true;
    for (auto& [base, block] : machine().memory) bytes += block.gpu == HOST ? block.size : 0;
    return bytes <= limit;
}

CUresult cuMemHostAlloc(void** address, size_t size, unsigned) {
    Call call(100 * US + size / 4e9);
    if (!can_pin(size)) return CUDA_ERROR_OUT_OF_MEMORY;
    return !current() ? CUDA_ERROR_INVALID_CONTEXT
           : size     ? allocate(HOST, size, false, (u64*)address)
                      : give(address, nullptr);
}
CUresult cuMemAllocHost(void** address, size_t size) { return cuMemHostAlloc(address, size, 0); }

CUresult cuMemHostRegister(void* address, size_t size, unsigned) {
    Call call(100 * US + size / 4e9);
    if (!current()) return CUDA_ERROR_INVALID_CONTEXT;
    if (!address || !size) return CUDA_ERROR_INVALID_VALUE;
    if (find((u64)address) ||
        machine().memory.lower_bound((u64)address) != machine().memory.lower_bound((u64)address + size))
        return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    return pin((u64)address, size), CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void* address) {
    Call call(100 * US);
    Allocation* block = find((u64)address);
    if (!block || block->base != (u64)address) return CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
    if (!block->history.empty())
        violation("race: host memory is unregistered while %s may still be using it", block->history[0].what);
    return release(*block), CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* out, void* address, unsigned) {
    Call call;
    return find((u64)address) ? give(out, address) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
    Call call;
    Allocation* block = find(address);
    if (!block) return CUDA_ERROR_INVALID_VALUE;
    if (attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
        return give((int*)value, block->gpu == HOST ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
    if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL && block->gpu != HOST) return give((int*)value, block->gpu);
    halt("pointer attribute %d is not simulated", attribute);
}

static CUresult free_on(Stream* stream, u64 address) {
    if (!address) return CUDA_SUCCESS;
    Allocation* block = find(address);
    if (!block || block->base != address) halt("a free of %#lx, which is freed or was never allocated", address);
    Op(stream, "a free").touch(address, block->size, true);
    release(*block);
    return CUDA_SUCCESS;
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream handle) {
    Call call(US);
    ON_STREAM(handle);
    return free_on(stream, address);
}

CUresult cuMemFree(CUdeviceptr address) {
    Call call(100 * US);
    ON_STREAM(nullptr);
    Allocation* block = find(address);
    if (block && !block->pooled) host_waits(machine().gpus[block->gpu == HOST ? stream->gpu : block->gpu]);
    return free_on(stream, address);
}
CUresult cuMemFreeHost(void* address) { return cuMemFree((CUdeviceptr)address); }

// Each GPU has one pool, which is the GPU itself.
CUresult cuDeviceGetDefaultMemPool(CUmemoryPool* pool, CUdevice device) {
    return cuDeviceGet(&device, device) ?: has_pools() ? give(pool, &machine().gpus[device]) : CUDA_ERROR_NOT_SUPPORTED;
}
CUresult cuDeviceGetMemPool(CUmemoryPool* pool, CUdevice device) { return cuDeviceGetDefaultMemPool(pool, device); }
CUresult cuMemPoolTrimTo(CUmemoryPool, size_t) { return CUDA_SUCCESS; }

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void* value) {
    Call call;
    return attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD ? give(&((Gpu*)pool)->release_threshold, *(u64*)value)
                                                          : CUDA_SUCCESS;
}

CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void* value) {
    Call call;
    if (attribute < CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) return *(int*)value = 1, CUDA_SUCCESS;
    bool peak = attribute == CU_MEMPOOL_ATTR_USED_MEM_HIGH || attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH;
    if (attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) return give((u64*)value, ((Gpu*)pool)->release_threshold);
    return give((u64*)value, ((Gpu*)pool)->counters[peak ? "peak_memory" : "memory"]);
}

CUresult cuMemPoolGetAccess(CUmemAccess_flags* flags, CUmemoryPool pool, CUmemLocation* location) {
    Call call;
    bool open = location->id == ((Gpu*)pool)->index || ((Gpu*)pool)->pool_mapped_by >> location->id & 1;
    return give(flags, open ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_NONE);
}

CUresult cuMemPoolSetAccess(CUmemoryPool pool, const CUmemAccessDesc* map, size_t count) {
    Call call;
    Gpu& owner = *(Gpu*)pool;
    for (size_t i = 0; i < count; i++) {
        if (map[i].location.type != CU_MEM_LOCATION_TYPE_DEVICE) return CUDA_ERROR_INVALID_VALUE;
        if (map[i].location.id != owner.index && machine().link == "none") return CUDA_ERROR_INVALID_DEVICE;
        u64 bit = 1ul << map[i].location.id;
        owner.pool_mapped_by =
            map[i].flags == CU_MEM_ACCESS_FLAGS_PROT_NONE ? owner.pool_mapped_by & ~bit : owner.pool_mapped_by | bit;
    }
    return CUDA_SUCCESS;
}

// On PCIe, host and peer traffic share a GPU's one link.
static Engine* host_link(Gpu& gpu, bool up) {
    if (machine().link == "nvlink") return up ? &gpu.upload : &gpu.download;
    return up ? &gpu.receive : &gpu.send;
}

// Only the peer calls name the two contexts.
static CUresult copy(CUstream handle, u64 to, u64 to_pitch, u64 from, u64 from_pitch, u64 width, u64 rows,
                     bool blocks_host, CUcontext to_context = nullptr, CUcontext from_context = nullptr) {
    Call call(3 * US);
    ON_STREAM(handle);
    u64 bytes = width * rows;
    if (!bytes) return CUDA_SUCCESS;
    Allocation *source = find(from), *target = find(to);
    Gpu* sender = source && source->gpu != HOST ? &machine().gpus[source->gpu] : nullptr;
    Gpu* receiver = target && target->gpu != HOST ? &machine().gpus[target->gpu] : nullptr;
    if (sender && sender->fault) return sender->fault;
    bool pooled = (source && source->pooled) || (target && target->pooled);
    bool direct = sender && receiver && (can_reach(receiver->index, *source) || can_reach(sender->index, *target));
    if (to_context || from_context) {
        if ((sender && sender != (Gpu*)from_context) || (receiver && receiver != (Gpu*)to_context))
            violation("a peer copy names a context that does not own the memory");
    } else if (pooled) {
        if (current() != &machine().gpus[stream->gpu])
            violation("pool memory is copied on gpu %d while another context is current", stream->gpu);
        if (sender && receiver && !direct) return CUDA_ERROR_INVALID_VALUE;
    }
    if (receiver && !source) blocks_host = false;  // pageable memory is only staged
    Op op(stream, !sender              ? "a copy from the host"
                  : !receiver          ? "a copy to the host"
                  : sender == receiver ? "a copy"
                                       : "a peer copy");
    char* in = op.touch(from, from_pitch * (rows - 1) + width, false);
    char* out = op.touch(to, to_pitch * (rows - 1) + width, true);
    bool lost = false;
    if (sender && sender == receiver) {
        op.occupy(kernel_seconds(*sender, 2 * bytes, bytes), {&sender->compute});
    } else if (sender && receiver) {
        lost = direct && machine().loses(bytes);
        sender->counters[direct ? "peer_bytes_sent" : "staged_bytes_sent"] += bytes;
        receiver->counters["peer_bytes_received"] += bytes, receiver->counters["peer_copies"]++;
        if (direct)
            op.occupy(3 * US + bytes / machine().link_bandwidth, {&sender->send, &receiver->receive});
        else
            op.occupy(15 * US + bytes / STAGED_BANDWIDTH, {host_link(*sender, false), host_link(*receiver, true)},
                      2 * bytes);
    } else if (Gpu* gpu = sender ?: receiver) {
        bool pinned = source && target;
        gpu->counters[sender ? "bytes_to_host" : "bytes_from_host"] += bytes;
        double seconds = 1.5 * US + bytes / (pinned ? PINNED_BANDWIDTH : STAGED_BANDWIDTH);
        if (bytes <= SMALL_COPY)
            op.occupy(seconds, {});
        else
            op.occupy(seconds, {host_link(*gpu, !sender)}, bytes);
        if (sender && !pinned) blocks_host = true;
        if (receiver && !pinned && bytes > SMALL_COPY && machine().dilation)
            host_waits({}, stream->ready);  // a delay, not a promise
    }
    bool real = (!source || source->real) && bytes <= REAL_COPY;
    if (real && !moves_data(bytes) && is_pinned(from)) real = is_filled(from, bytes);
    if (target && bytes > 1024) target->is_uploaded = !sender || source->is_uploaded;
    if (target && bytes > SMALL_COPY) target->real = real;
    for (u64 row = 0; row < rows && (real || moves_data(bytes)); row++) {
        if (lost)
            memset(out + row * to_pitch, 0, width);
        else
            memmove(out + row * to_pitch, in + row * from_pitch, width);
    }
    if (blocks_host) host_waits(stream->clock, stream->ready);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t n, CUstream s) {
    return copy(s, to, 0, from, 0, n, 1, false);
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t n, CUstream s) {
    return cuMemcpyAsync(to, from, n, s);
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t n, CUstream s) {
    return cuMemcpyAsync(to, (u64)from, n, s);
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t n, CUstream s) {
    return cuMemcpyAsync((u64)to, from, n, s);
}
CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext a, CUdeviceptr from, CUcontext b, size_t n, CUstream s) {
    return copy(s, to, 0, from, 0, n, 1, false, a, b);
}
CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t n) { return cuMemcpyAsync(to, from, n, nullptr); }
CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t n) {
    return copy(nullptr, to, 0, (u64)from, 0, n, 1, true);
}
CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t n) { return copy(nullptr, (u64)to, 0, from, 0, n, 1, true); }

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* c, CUstream handle) {
    if (c->WidthInBytes > std::min(c->srcPitch, c->dstPitch)) return CUDA_ERROR_INVALID_VALUE;
    u64 from = (c->srcMemoryType == CU_MEMORYTYPE_HOST ? (u64)c->srcHost : c->srcDevice) + c->srcY * c->srcPitch +
               c->srcXInBytes;
    u64 to = (c->dstMemoryType == CU_MEMORYTYPE_HOST ? (u64)c->dstHost : c->dstDevice) + c->dstY * c->dstPitch +
             c->dstXInBytes;
    return copy(handle, to, c->dstPitch, from, c->srcPitch, c->WidthInBytes, c->Height, false);
}

template <class T>
static CUresult fill(u64 address, T value, u64 count, CUstream handle) {
    Call call(3 * US);
    ON_STREAM(handle);
    if (address % sizeof(T)) return CUDA_ERROR_INVALID_VALUE;
    Op op(stream, "a memset");
    Gpu& gpu = machine().gpus[stream->gpu];
    T* out = (T*)op.touch_mapped(address, count * sizeof(T), true);
    if (moves_data(count * sizeof(T))) std::fill_n(out, count, value);
    op.occupy(kernel_seconds(gpu, count * sizeof(T), count), {&gpu.compute});
    return CUDA_SUCCESS;
}
CUresult cuMemsetD8Async(CUdeviceptr address, u8 value, size_t n, CUstream s) { return fill(address, value, n, s); }
CUresult cuMemsetD16Async(CUdeviceptr address, u16 value, size_t n, CUstream s) { return fill(address, value, n, s); }
CUresult cuMemsetD32Async(CUdeviceptr address, u32 value, size_t n, CUstream s) { return fill(address, value, n, s); }
CUresult cuMemsetD8(CUdeviceptr address, u8 value, size_t n) { return fill(address, value, n, nullptr); }
