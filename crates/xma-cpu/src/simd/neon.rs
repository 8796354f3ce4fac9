use std::arch::aarch64::*;
use std::arch::asm;

use super::Register;
use super::pair::{Pair, intrinsics};

pub type Neon = Pair<Pair<float32x4_t>>;

impl Register for float32x4_t {
    const WIDTH: usize = 4;
    const COUNT: usize = 32;

    // The f16 conversions are in every AArch64 processor, but their intrinsics need a newer Rust than this crate does.
    intrinsics! {
        unsafe fn load(source: *const f32) -> Self { vld1q_f32(source) }
        unsafe fn load_f16(source: *const u16) -> Self {
            let wide: Self;
            let narrow = vld1_u16(source);
            asm!("fcvtl {0:v}.4s, {1:v}.4h", lateout(vreg) wide, in(vreg) narrow, options(pure, nomem, nostack));
            wide
        }
        unsafe fn load_bf16(source: *const u16) -> Self { vreinterpretq_f32_u32(vshll_n_u16::<16>(vld1_u16(source))) }
        unsafe fn store(self, target: *mut f32) { vst1q_f32(target, self) }
        unsafe fn store_f16(self, target: *mut u16) {
            let narrow: uint16x4_t;
            asm!("fcvtn {0:v}.4h, {1:v}.4s", lateout(vreg) narrow, in(vreg) self, options(pure, nomem, nostack));
            vst1_u16(target, narrow)
        }
        unsafe fn store_bf16(self, target: *mut u16) {
            let bits = vreinterpretq_u32_f32(self);
            let odd = vandq_u32(vshrq_n_u32::<16>(bits), vdupq_n_u32(1));
            let rounded = vaddq_u32(vaddq_u32(bits, odd), vdupq_n_u32(0x7FFF));
            let kept = vbslq_u32(vceqq_f32(self, self), rounded, vorrq_u32(bits, vdupq_n_u32(0x40_0000)));
            vst1_u16(target, vshrn_n_u32::<16>(kept))
        }
    }

    intrinsics! {
        fn splat(value: f32) -> Self { vdupq_n_f32(value) }
        fn add(self, other: Self) -> Self { vaddq_f32(self, other) }
        fn sub(self, other: Self) -> Self { vsubq_f32(self, other) }
        fn mul(self, other: Self) -> Self { vmulq_f32(self, other) }
        fn div(self, other: Self) -> Self { vdivq_f32(self, other) }
        fn mul_add(self, factor: Self, term: Self) -> Self { vfmaq_f32(term, self, factor) }
        fn sqrt(self) -> Self { vsqrtq_f32(self) }
        fn abs(self) -> Self { vabsq_f32(self) }
        fn at_least(self, bound: Self) -> Self { vmaxq_f32(self, bound) }
        fn at_most(self, bound: Self) -> Self { vminq_f32(self, bound) }
        fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self {
            vbslq_f32(vcltq_f32(self, other), then, otherwise)
        }
        fn if_equal(self, other: Self, then: Self, otherwise: Self) -> Self {
            vbslq_f32(vceqq_f32(self, other), then, otherwise)
        }
        fn low_bits_to_exponent(self) -> Self { vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(self))) }
        fn zip(self, other: Self) -> (Self, Self) { (vzip1q_f32(self, other), vzip2q_f32(self, other)) }
        fn unzip(self, other: Self) -> (Self, Self) { (vuzp1q_f32(self, other), vuzp2q_f32(self, other)) }
        fn sum(self) -> f32 {
            let two = vadd_f32(vget_low_f32(self), vget_high_f32(self));
            vpadds_f32(two)
        }
    }
}
