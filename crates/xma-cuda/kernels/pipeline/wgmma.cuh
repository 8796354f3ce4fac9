// Hopper's matrix instructions. A warpgroup, four warps, multiplies 64 rows by N columns over 32 bytes of the summed
// axis, while its threads go on. Warp w holds rows 16w to 16w + 15, as N / 16 accumulator tiles.
#pragma once
#include "tile/memory.cuh"

namespace xma {

constexpr int WARPGROUP = 128;

// Operands lie in shared memory as panels: lines of 128 bytes, whose 16-byte pieces are swizzled by the line's number.
// A panel starts on 1024 bytes.
constexpr int LINE_BYTES = 128;
DEVICE u32 swizzled(int line, int piece) { return line * LINE_BYTES + ((piece ^ line) & 7) * 16; }

// The high word of a descriptor. For panels it says that groups of 8 lines are 1024 bytes apart, and names the swizzle.
constexpr u32 IN_PANELS = 0x40000040;
// An operand may also be cores of 8 × 16 bytes, with no swizzle. These are `bytes` apart across the summed axis, and
// `panel_bytes` apart along it.
constexpr int CORE_BYTES = 128;
DEVICE constexpr u32 cores_apart(u32 bytes) { return bytes / 16; }

// A K-major operand's lines run along the summed axis. Otherwise they run across it, with
// `panel_bytes` between each 64 rows or columns.
template <bool K_MAJOR, u32 LAYOUT = IN_PANELS> struct SharedDescriptor {
    u32 descriptor;

    static DEVICE SharedDescriptor at(u32 address, u32 panel_bytes = 16) {
        return {address % (1 << 18) / 16 | panel_bytes / 16 << 16};
    }
    DEVICE SharedDescriptor operator+(u32 bytes) const { return {descriptor + bytes / 16}; }
    // What the nth instruction within a panel reads.
    DEVICE SharedDescriptor slice(int n) const { return *this + n * (K_MAJOR ? 32 : 16 * LINE_BYTES); }
};

#define REGISTERS_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define REGISTERS_16 REGISTERS_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define REGISTERS_32                                                         \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define REGISTERS_48 REGISTERS_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define REGISTERS_64 REGISTERS_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define REGISTERS_96                                                                                  \
    REGISTERS_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
                 "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define REGISTERS_128                                                                                             \
    REGISTERS_96 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
                 "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define ACCUMULATOR_8(i)                                                                                        \
    "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3]), "+f"(c[i + 4]), "+f"(c[i + 5]), "+f"(c[i + 6]), \
        "+f"(c[i + 7])
#define ACCUMULATOR_16(i) ACCUMULATOR_8(i), ACCUMULATOR_8(i + 8)
#define ACCUMULATOR_32(i) ACCUMULATOR_8(i), ACCUMULATOR_8(i + 8), ACCUMULATOR_8(i + 16), ACCUMULATOR_8(i + 24)
#define ACCUMULATOR_48(i) ACCUMULATOR_32(i), ACCUMULATOR_16(i + 32)
#define ACCUMULATOR_64(i) ACCUMULATOR_32(i), ACCUMULATOR_32(i + 32)
#define ACCUMULATOR_96(i) ACCUMULATOR_64(i), ACCUMULATOR_32(i + 64)
#define ACCUMULATOR_128(i) ACCUMULATOR_64(i), ACCUMULATOR_64(i + 64)

#define WGMMA(COUNT, SHAPE, ADD, B, SETUP, A, OPTIONS)                                          \
    "{ .reg .pred add; .reg .b64 a, b; setp.ne.b32 add, " ADD ", 0; mov.b64 b, {" B "}; " SETUP \
    "wgmma.mma_async.sync.aligned." SHAPE " {" REGISTERS_##COUNT "}, " A ", b, add, 1, 1" OPTIONS "; }"

// c = a bᵀ, or with `add` c += a bᵀ. `a` is in shared memory or in registers. P0 to P7 are the operands after c.
#define WGMMA_FORMS(T, SHAPE, ONLY_16_BITS, COUNT, P0, P1, P2, P3, P4, P5, P6, P7)                                   \
    template <bool A, bool B>                                                                                        \
    DEVICE void wgmma(T, float (&c)[COUNT], SharedDescriptor<A> a, SharedDescriptor<B> b, bool add) {                \
        asm volatile(                                                                                                \
            WGMMA(COUNT, SHAPE, P0, P1 ", " P5, "mov.b64 a, {" P2 ", " P5 "}; ", "a", ONLY_16_BITS(", " P3 ", " P4)) \
            : ACCUMULATOR_##COUNT(0)                                                                                 \
            : "r"((int)add), "r"(b.descriptor), "r"(a.descriptor), "n"((int)!A), "n"((int)!B), "n"(IN_PANELS));      \
    }                                                                                                                \
    template <bool B, u32 LAYOUT>                                                                                    \
    DEVICE void wgmma(T, float (&c)[COUNT], const u32* a, SharedDescriptor<B, LAYOUT> b, bool add) {                 \
        asm volatile(                                                                                                \
            WGMMA(COUNT, SHAPE, P0, P1 ", " P7, "", "{" P2 ", " P3 ", " P4 ", " P5 "}", ONLY_16_BITS(", " P6))       \
            : ACCUMULATOR_##COUNT(0)                                                                                 \
            : "r"((int)add), "r"(b.descriptor), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "n"((int)!B),            \
              "n"(LAYOUT));                                                                                          \
    }
#define WGMMA_WIDTHS(T, REST, ONLY_16_BITS)                                                                      \
    WGMMA_FORMS(T, "m64n16" REST, ONLY_16_BITS, 8, "%8", "%9", "%10", "%11", "%12", "%13", "%14", "%15")         \
    WGMMA_FORMS(T, "m64n32" REST, ONLY_16_BITS, 16, "%16", "%17", "%18", "%19", "%20", "%21", "%22", "%23")      \
    WGMMA_FORMS(T, "m64n64" REST, ONLY_16_BITS, 32, "%32", "%33", "%34", "%35", "%36", "%37", "%38", "%39")      \
    WGMMA_FORMS(T, "m64n96" REST, ONLY_16_BITS, 48, "%48", "%49", "%50", "%51", "%52", "%53", "%54", "%55")      \
    WGMMA_FORMS(T, "m64n128" REST, ONLY_16_BITS, 64, "%64", "%65", "%66", "%67", "%68", "%69", "%70", "%71")     \
    WGMMA_FORMS(T, "m64n192" REST, ONLY_16_BITS, 96, "%96", "%97", "%98", "%99", "%100", "%101", "%102", "%103") \
    WGMMA_FORMS(T, "m64n256" REST, ONLY_16_BITS, 128, "%128", "%129", "%130", "%131", "%132", "%133", "%134", "%135")
#define KEPT(text) text
#define DROPPED(text) ""
WGMMA_WIDTHS(f16, "k16.f32.f16.f16", KEPT)
WGMMA_WIDTHS(bf16, "k16.f32.bf16.bf16", KEPT)
WGMMA_WIDTHS(f8e4m3, "k32.f32.e4m3.e4m3", DROPPED)

// Unsigned bytes in registers times signed ones, for 128 columns.
#define INTEGERS_4(i) "+r"(c[i]), "+r"(c[i + 1]), "+r"(c[i + 2]), "+r"(c[i + 3])
#define INTEGERS_16(i) INTEGERS_4(i), INTEGERS_4(i + 4), INTEGERS_4(i + 8), INTEGERS_4(i + 12)
DEVICE void wgmma(u8, u32 (&c)[64], const u32* a, SharedDescriptor<true> b, bool add) {
    asm volatile("{ .reg .pred add; .reg .b64 b; setp.ne.b32 add, %64, 0; mov.b64 b, {%65, %70}; "
                 "wgmma.mma_async.sync.aligned.m64n128k32.s32.u8.s8 {" REGISTERS_64 "}, {%66, %67, %68, %69}, b, add; }"
                 : INTEGERS_16(0), INTEGERS_16(16), INTEGERS_16(32), INTEGERS_16(48)
                 : "r"((int)add), "r"(b.descriptor), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "n"(IN_PANELS));
}

// Comes between a thread's own use of registers and the products that use them.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
// Closes a group of products, and waits until at most PENDING groups are unfinished.
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving uses of registers across this point, which it cannot tell from the products' own.
template <int N> DEVICE void fence_registers(float (&x)[N]) {
    UNROLL
    for (int i = 0; i < N; i++) {
        asm volatile("" : "+f"(x[i])::"memory");
    }
}
template <int N> DEVICE void fence_registers(u32 (&x)[N]) {
    UNROLL
    for (int i = 0; i < N; i++) {
        asm volatile("" : "+r"(x[i])::"memory");
    }
}

// Known to the compiler to be the same in all lanes, so that descriptors stay in uniform registers.
DEVICE int uniform(int x) { return __shfl_sync(~0u, x, 0); }
DEVICE int warpgroup() { return uniform(threadIdx.x / WARPGROUP); }

template <int REGISTERS> DEVICE void give_up_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS> DEVICE void take_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// Named barriers 1 to 15, among some of the block's threads.
DEVICE void sync_named(int barrier, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
DEVICE void arrive_named(int barrier, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

}  // namespace xma
