// wgmma in 16 bits for the multiples of 8 from 72 to 160 that wgmma.cuh lacks. Other kernels need not parse them.
#pragma once
#include "pipeline/wgmma.cuh"

namespace xma {

#define REGISTERS_36 REGISTERS_32 ", %32, %33, %34, %35"
#define REGISTERS_40 REGISTERS_36 ", %36, %37, %38, %39"
#define REGISTERS_44 REGISTERS_40 ", %40, %41, %42, %43"
#define REGISTERS_52 REGISTERS_48 ", %48, %49, %50, %51"
#define REGISTERS_56 REGISTERS_52 ", %52, %53, %54, %55"
#define REGISTERS_60 REGISTERS_56 ", %56, %57, %58, %59"
#define REGISTERS_68 REGISTERS_64 ", %64, %65, %66, %67"
#define REGISTERS_72 REGISTERS_68 ", %68, %69, %70, %71"
#define REGISTERS_76 REGISTERS_72 ", %72, %73, %74, %75"
#define REGISTERS_80 REGISTERS_76 ", %76, %77, %78, %79"
#define ACCUMULATOR_4(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define ACCUMULATOR_36(i) ACCUMULATOR_32(i), ACCUMULATOR_4(i + 32)
#define ACCUMULATOR_40(i) ACCUMULATOR_36(i), ACCUMULATOR_4(i + 36)
#define ACCUMULATOR_44(i) ACCUMULATOR_40(i), ACCUMULATOR_4(i + 40)
#define ACCUMULATOR_52(i) ACCUMULATOR_48(i), ACCUMULATOR_4(i + 48)
#define ACCUMULATOR_56(i) ACCUMULATOR_52(i), ACCUMULATOR_4(i + 52)
#define ACCUMULATOR_60(i) ACCUMULATOR_56(i), ACCUMULATOR_4(i + 56)
#define ACCUMULATOR_68(i) ACCUMULATOR_64(i), ACCUMULATOR_4(i + 64)
#define ACCUMULATOR_72(i) ACCUMULATOR_68(i), ACCUMULATOR_4(i + 68)
#define ACCUMULATOR_76(i) ACCUMULATOR_72(i), ACCUMULATOR_4(i + 72)
#define ACCUMULATOR_80(i) ACCUMULATOR_76(i), ACCUMULATOR_4(i + 76)
#define FURTHER_WGMMA_WIDTHS(T, REST)                                                                \
    WGMMA_FORMS(T, "m64n72" REST, KEPT, 36, "%36", "%37", "%38", "%39", "%40", "%41", "%42", "%43")  \
    WGMMA_FORMS(T, "m64n80" REST, KEPT, 40, "%40", "%41", "%42", "%43", "%44", "%45", "%46", "%47")  \
    WGMMA_FORMS(T, "m64n88" REST, KEPT, 44, "%44", "%45", "%46", "%47", "%48", "%49", "%50", "%51")  \
    WGMMA_FORMS(T, "m64n104" REST, KEPT, 52, "%52", "%53", "%54", "%55", "%56", "%57", "%58", "%59") \
    WGMMA_FORMS(T, "m64n112" REST, KEPT, 56, "%56", "%57", "%58", "%59", "%60", "%61", "%62", "%63") \
    WGMMA_FORMS(T, "m64n120" REST, KEPT, 60, "%60", "%61", "%62", "%63", "%64", "%65", "%66", "%67") \
    WGMMA_FORMS(T, "m64n136" REST, KEPT, 68, "%68", "%69", "%70", "%71", "%72", "%73", "%74", "%75") \
    WGMMA_FORMS(T, "m64n144" REST, KEPT, 72, "%72", "%73", "%74", "%75", "%76", "%77", "%78", "%79") \
    WGMMA_FORMS(T, "m64n152" REST, KEPT, 76, "%76", "%77", "%78", "%79", "%80", "%81", "%82", "%83") \
    WGMMA_FORMS(T, "m64n160" REST, KEPT, 80, "%80", "%81", "%82", "%83", "%84", "%85", "%86", "%87")
FURTHER_WGMMA_WIDTHS(f16, "k16.f32.f16.f16")
FURTHER_WGMMA_WIDTHS(bf16, "k16.f32.bf16.bf16")

}  // namespace xma
