// What a translated kernel and the driver share: the launch record and number formats.
#pragma once
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long u64;
typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long s64;

// Device addresses start here. They are not host addresses: the host crashes on them, as it would on a GPU.
const u64 DEVICE_BASE = 1ul << 56;

// One allocation that a launch has used, with the byte ranges read [0] and written [1].
struct Touch {
    u64 base, size;
    char* host;
    u64 lo[2], hi[2], bytes;
};

// What threads have executed, by the unit of a multiprocessor that does it.
struct Work {
    u64 instructions, arithmetic, special, shared_bytes, tensor_flops;
};

struct Launch {
    u32 grid[3], block[3], dynamic_shared, max_blocks, first_block;
    void** params;
    Touch* (*find)(Launch*, u64 address, u64 size);  // does not return on a bad address
    void (*fail)(Launch*, const char* why);          // does not return
    Work work;
};

template <class To, class From>
inline To pun(From x) {
    return __builtin_bit_cast(To, x);
}
inline float from_f16(u16 b) { return pun<_Float16>(b); }
inline u16 to_f16(double x) { return pun<u16>((_Float16)x); }
inline float from_bf16(u16 b) { return pun<float>((u32)b << 16); }
inline u16 to_bf16(float x) {
    u32 b = pun<u32>(x);
    return x != x ? 0x7fff : (b + 0x7fff + (b >> 16 & 1)) >> 16;
}
