use std::arch::x86_64::*;

use super::Register;
use super::pair::{Pair, intrinsics};

pub type Avx512 = __m512;
pub type Avx2 = Pair<__m256>;

pub fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")
}

pub fn has_avx512() -> bool {
    is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512vl") && is_x86_feature_detected!("avx512dq")
}

impl Register for __m512 {
    const WIDTH: usize = 16;
    const COUNT: usize = 32;

    intrinsics! {
        unsafe fn load(source: *const f32) -> Self { _mm512_loadu_ps(source) }
        unsafe fn load_f16(source: *const u16) -> Self { _mm512_cvtph_ps(_mm256_loadu_si256(source.cast())) }
        unsafe fn load_bf16(source: *const u16) -> Self {
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(source.cast()))))
        }
        unsafe fn store(self, target: *mut f32) { _mm512_storeu_ps(target, self) }
        unsafe fn store_f16(self, target: *mut u16) {
            _mm256_storeu_si256(target.cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self))
        }
        unsafe fn store_bf16(self, target: *mut u16) {
            let bits = _mm512_castps_si512(self);
            let odd = _mm512_and_si512(_mm512_srli_epi32::<16>(bits), _mm512_set1_epi32(1));
            let rounded = _mm512_add_epi32(_mm512_add_epi32(bits, odd), _mm512_set1_epi32(0x7FFF));
            let nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(self, self);
            let kept = _mm512_mask_or_epi32(rounded, nan, bits, _mm512_set1_epi32(0x40_0000));
            _mm256_storeu_si256(target.cast(), _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(kept)))
        }
    }

    intrinsics! {
        fn splat(value: f32) -> Self { _mm512_set1_ps(value) }
        fn add(self, other: Self) -> Self { _mm512_add_ps(self, other) }
        fn sub(self, other: Self) -> Self { _mm512_sub_ps(self, other) }
        fn mul(self, other: Self) -> Self { _mm512_mul_ps(self, other) }
        fn div(self, other: Self) -> Self { _mm512_div_ps(self, other) }
        fn mul_add(self, factor: Self, term: Self) -> Self { _mm512_fmadd_ps(self, factor, term) }
        fn sqrt(self) -> Self { _mm512_sqrt_ps(self) }
        fn abs(self) -> Self { _mm512_abs_ps(self) }
        fn at_least(self, bound: Self) -> Self { _mm512_max_ps(bound, self) }
        fn at_most(self, bound: Self) -> Self { _mm512_min_ps(bound, self) }
        fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self {
            _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(self, other), otherwise, then)
        }
        fn if_equal(self, other: Self, then: Self, otherwise: Self) -> Self {
            _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_EQ_OQ>(self, other), otherwise, then)
        }
        fn low_bits_to_exponent(self) -> Self {
            _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self)))
        }
        fn zip(self, other: Self) -> (Self, Self) {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            (_mm512_permutex2var_ps(self, low, other), _mm512_permutex2var_ps(self, high, other))
        }
        fn unzip(self, other: Self) -> (Self, Self) {
            let even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
            let odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
            (_mm512_permutex2var_ps(self, even, other), _mm512_permutex2var_ps(self, odd, other))
        }
        fn sum(self) -> f32 { _mm512_castps512_ps256(self).add(_mm512_extractf32x8_ps::<1>(self)).sum() }
    }
}

intrinsics! {
    fn rounded_to_bf16(values: __m256) -> __m256i {
        let bits = _mm256_castps_si256(values);
        let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
        let rounded = _mm256_add_epi32(_mm256_add_epi32(bits, odd), _mm256_set1_epi32(0x7FFF));
        // A lane of ones is a NaN too.
        let nan = _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(values, values));
        _mm256_srli_epi32::<16>(_mm256_or_si256(rounded, nan))
    }
}

impl Register for __m256 {
    const WIDTH: usize = 8;
    const COUNT: usize = 16;

    intrinsics! {
        unsafe fn load(source: *const f32) -> Self { _mm256_loadu_ps(source) }
        unsafe fn load_f16(source: *const u16) -> Self { _mm256_cvtph_ps(_mm_loadu_si128(source.cast())) }
        unsafe fn load_bf16(source: *const u16) -> Self {
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(source.cast()))))
        }
        unsafe fn store(self, target: *mut f32) { _mm256_storeu_ps(target, self) }
        unsafe fn store_f16(self, target: *mut u16) {
            _mm_storeu_si128(target.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self))
        }
        unsafe fn store_bf16(self, target: *mut u16) {
            let high = rounded_to_bf16(self);
            let packed = _mm_packus_epi32(_mm256_castsi256_si128(high), _mm256_extracti128_si256::<1>(high));
            _mm_storeu_si128(target.cast(), packed)
        }
        unsafe fn store_two_bf16(self, next: Self, target: *mut u16) {
            let packed = _mm256_packus_epi32(rounded_to_bf16(self), rounded_to_bf16(next));
            _mm256_storeu_si256(target.cast(), _mm256_permute4x64_epi64::<0xD8>(packed))
        }
    }

    intrinsics! {
        fn splat(value: f32) -> Self { _mm256_set1_ps(value) }
        fn add(self, other: Self) -> Self { _mm256_add_ps(self, other) }
        fn sub(self, other: Self) -> Self { _mm256_sub_ps(self, other) }
        fn mul(self, other: Self) -> Self { _mm256_mul_ps(self, other) }
        fn div(self, other: Self) -> Self { _mm256_div_ps(self, other) }
        fn mul_add(self, factor: Self, term: Self) -> Self { _mm256_fmadd_ps(self, factor, term) }
        fn sqrt(self) -> Self { _mm256_sqrt_ps(self) }
        fn abs(self) -> Self { _mm256_andnot_ps(_mm256_set1_ps(-0.0), self) }
        fn at_least(self, bound: Self) -> Self { _mm256_max_ps(bound, self) }
        fn at_most(self, bound: Self) -> Self { _mm256_min_ps(bound, self) }
        fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self {
            _mm256_blendv_ps(otherwise, then, _mm256_cmp_ps::<_CMP_LT_OQ>(self, other))
        }
        fn if_equal(self, other: Self, then: Self, otherwise: Self) -> Self {
            _mm256_blendv_ps(otherwise, then, _mm256_cmp_ps::<_CMP_EQ_OQ>(self, other))
        }
        fn low_bits_to_exponent(self) -> Self {
            _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self)))
        }
        fn zip(self, other: Self) -> (Self, Self) {
            let (low, high) = (_mm256_unpacklo_ps(self, other), _mm256_unpackhi_ps(self, other));
            (_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high))
        }
        fn unzip(self, other: Self) -> (Self, Self) {
            let low = _mm256_permute2f128_ps::<0x20>(self, other);
            let high = _mm256_permute2f128_ps::<0x31>(self, other);
            (_mm256_shuffle_ps::<0x88>(low, high), _mm256_shuffle_ps::<0xDD>(low, high))
        }
        fn sum(self) -> f32 {
            let four = _mm_add_ps(_mm256_castps256_ps128(self), _mm256_extractf128_ps::<1>(self));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
    }
}
