// Reads and writes the element types that the libraries take.
#pragma once
#include "kernel.h"

enum Element { I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16 };  // in NCCL's order

inline u64 size_of(Element type) {
    return type <= U8 ? 1 : type == F16 || type == BF16 ? 2 : type == I64 || type == U64 || type == F64 ? 8 : 4;
}

inline double get(const char* p, Element type, u64 i) {
    switch (type) {
        case I8:
            return ((s8*)p)[i];
        case U8:
            return ((u8*)p)[i];
        case I32:
            return ((s32*)p)[i];
        case U32:
            return ((u32*)p)[i];
        case I64:
            return ((s64*)p)[i];
        case U64:
            return ((u64*)p)[i];
        case F16:
            return from_f16(((u16*)p)[i]);
        case BF16:
            return from_bf16(((u16*)p)[i]);
        case F32:
            return ((float*)p)[i];
        default:
            return ((double*)p)[i];
    }
}

inline void put(char* p, Element type, u64 i, double x) {
    switch (type) {
        case I8:
        case U8:
            ((u8*)p)[i] = (s64)x;
            break;
        case I32:
        case U32:
            ((u32*)p)[i] = (s64)x;
            break;
        case I64:
        case U64:
            ((s64*)p)[i] = x;
            break;
        case F16:
            ((u16*)p)[i] = to_f16(x);
            break;
        case BF16:
            ((u16*)p)[i] = to_bf16(x);
            break;
        case F32:
            ((float*)p)[i] = x;
            break;
        default:
            ((double*)p)[i] = x;
    }
}
