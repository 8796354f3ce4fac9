use xma_core::{Stream, Tensor};

use crate::Failure;
use crate::case::Role;
use crate::cases::PAST_GRID_LIMIT;
use crate::ops::prelude::*;

pub const OP: Op = Op { reference, run, cases };

/// `[blocks, block_size, kv_heads, dim]`.
const USUAL_CACHE: [usize; 4] = [4, 3, 2, 16];

/// The case's caches, once `k` and `v` are in their slots.
pub(crate) fn appended(given: &Given<'_>, k: &[f64], v: &[f64]) -> [(&'static str, Vec<f64>); 2] {
    let shape = given.case.shape("k_cache");
    let (capacity, width) = (shape[0] * shape[1], shape[2] * shape[3]);
    [("k_cache", k, "k_scale"), ("v_cache", v, "v_scale")].map(|(name, x, scales)| {
        let mut cache = given.get(name).to_vec();
        for (x, &slot) in
            x.chunks(width).zip(given.get("slots")).filter(|(_, slot)| (0.0..capacity as f64).contains(*slot))
        {
            for (at, x) in x.iter().enumerate() {
                cache[slot as usize * width + at] =
                    x / given.optional(scales).map_or(1.0, |scales| scales[at / shape[3]]);
            }
        }
        (name, cache)
    })
}

fn reference(given: &Given<'_>) -> Arrays {
    arrays(appended(given, given.get("k"), given.get("v")))
}

pub(crate) fn cache<'a>(call: &Call<'a>) -> ops::KvCacheMut<'a> {
    let cache = ops::KvCacheMut::new(call.output("k_cache"), call.output("v_cache"));
    cache.k_scale(call.optional("k_scale")).v_scale(call.optional("v_scale"))
}

/// Caches, and a different slot for each token.
pub(crate) fn with_cache(case: Case, tokens: usize, cache: [usize; 4]) -> Case {
    let slots: Vec<_> = (0..tokens).map(|token| ((token * 7919 + 5) % (cache[0] * cache[1])) as f64).collect();
    case.with(Role::InPlace, "k_cache v_cache", &cache).indices("slots", &[tokens], Values::Given(slots))
}

/// Powers of two, by which a division is exact, so that FP8 can be held to its very bits.
pub(crate) fn with_scales(case: Case) -> Case {
    let heads = case.shape("k_cache")[2];
    let case = case.input("k_scale v_scale", &[heads]).typed("k_scale v_scale", F32);
    case.holding("k_scale", &[0.25, 2.0, 0.0625]).holding("v_scale", &[0.5, 0.125])
}

fn case(dtype: DType, tokens: usize, cache: [usize; 4]) -> Case {
    with_cache(
        Case::new("append_kv", dtype, Accuracy::Exact).input("k v", &[tokens, cache[2], cache[3]]),
        tokens,
        cache,
    )
}

fn cases(cases: &mut Cases) {
    let (usual, caches) = (case(BF16, 5, USUAL_CACHE), "k_cache v_cache");
    cases.standard(|dtype| with_scales(case(dtype, 5, USUAL_CACHE)));
    cases.small("no scales", usual.clone());
    cases.small("heads before tokens", usual.clone().laid_out(caches, Layout::HeadsFirst));
    cases
        .small("padding slots", case(BF16, 2, USUAL_CACHE).holding("slots", &[0.0, -1.0]).holding(caches, &[f64::NAN]));
    for dtype in [BF16, DType::F8E4M3] {
        let twice = case(BF16, 2, [4, 3, 1, 3]).holding("slots", &[5.0]).holding("k v", &[1.0]).typed(caches, dtype);
        cases.small(format!("a slot named twice, in {dtype}"), twice);
    }
    cases.small("no tokens", case(BF16, 0, USUAL_CACHE));
    cases.small("odd heads", case(BF16, 4, [5, 1, 85, 3]));
    cases.medium("f32 into f16", case(F32, 5, USUAL_CACHE).typed(caches, F16));
    cases.in_each_dtype("FP8", |dtype| {
        let large = Values::Bell(0.0, 1.0).sprinkled(1000.0, 0.05).sprinkled(f64::NAN, 0.05).sprinkled(0.003, 0.05);
        with_scales(case(dtype, 5, USUAL_CACHE)).typed(caches, DType::F8E4M3).drawn("k", large)
    });
    cases.medium(
        "FP8 in odd heads",
        case(BF16, 5, [3, 3, 3, 13]).typed(caches, DType::F8E4M3).laid_out(caches, Layout::Spaced),
    );
    cases.medium("many tokens", case(BF16, PAST_GRID_LIMIT, [4100, 16, 1, 2]));
    for (dtype, slot) in [(DType::I32, 12.0), (DType::I64, 2f64.powi(32))] {
        let bad = case(BF16, 3, USUAL_CACHE).typed("slots", dtype).holding("slots", &[3.0, slot, 11.0]);
        cases.small(format!("a slot of {slot}"), bad.demand(Demand::Fault("slots")));
    }
    cases.wrong_shapes(&with_scales(usual), "k v slots v_cache k_scale v_scale");
    cases.properties(9, |random, dtype| {
        let cache = [random.between(2, 9), random.between(1, 20), random.between(1, 5), random.width()];
        case(dtype, random.between(1, cache[0] * cache[1]), cache).when(random.coin(), with_scales)
    });
    cases.huge("a block past 2^31", Case::custom("append_kv", huge_cache));
}

/// Appends one token to block 131072, and attends to it.
fn huge_cache(stream: &Stream) -> Result<(), Failure> {
    const LAST: usize = 131_072;
    let cache = || Tensor::full(stream, BF16, &[LAST + 1, 16, 8, 128], f64::NAN);
    let (mut k_cache, mut v_cache, x) = (cache()?, cache()?, Tensor::full(stream, BF16, &[1, 8, 128], 3.0)?);
    let number = |shape: &[usize], value: usize| Tensor::from_slice(stream, shape, &[value as i32]);
    let (slots, table, lengths) = (number(&[1], 16 * LAST)?, number(&[1, 1], LAST)?, number(&[1], 1)?);
    let cache = ops::KvCacheMut::new(k_cache.view_mut(), v_cache.view_mut());
    ops::AppendKv::new(x.view(), x.view(), slots.view()).forward(cache).run(stream)?;
    let mut y = Tensor::zeros(stream, BF16, x.shape())?;
    let op = ops::PagedAttention::new(x.view(), k_cache.view(), v_cache.view(), table.view(), lengths.view());
    op.forward(y.view_mut()).run(stream)?;
    crate::ops::expect_rows("k_cache", k_cache.view().select(0, LAST)?, &[(0, 3.0)])?;
    crate::ops::expect_rows("y", y.view(), &[(0, 3.0)])
}
