//! A case's values on the host, which is what a reference sees.

use std::collections::BTreeMap;

use crate::case::{Case, Role};
use crate::encoding::rounded;
use crate::layout::Layout;
use crate::random::Random;

/// Tensors by name, in row-major order.
pub(crate) type Arrays = BTreeMap<String, Vec<f64>>;

pub(crate) fn arrays<const N: usize>(named: [(&str, Vec<f64>); N]) -> Arrays {
    named.into_iter().map(|(name, values)| (name.into(), values)).collect()
}

#[derive(Clone)]
pub(crate) struct Given<'a> {
    pub case: &'a Case,
    /// Everything that is read, rounded to its dtype.
    pub arrays: Arrays,
}

impl<'a> Given<'a> {
    pub fn draw(case: &'a Case, seed: u64) -> Self {
        let read = case.operands.iter().filter(|operand| operand.role != Role::Output);
        let arrays = read.map(|operand| {
            let random = &mut Random::new(seed, &format!("{}/{}", case.name, operand.name));
            let distinct = match (operand.layout, &operand.shape[..]) {
                (Layout::Constant, _) => 1,
                (Layout::Broadcast, [_, rest @ ..]) if !rest.is_empty() => rest.iter().product(),
                _ => operand.len(),
            };
            let values: Vec<_> =
                (0..distinct).map(|place| rounded(operand.dtype, operand.values.draw(random, place))).collect();
            (operand.name.clone(), values.into_iter().cycle().take(operand.len()).collect())
        });
        Self { case, arrays: arrays.collect() }
    }

    pub fn optional(&self, name: &str) -> Option<&[f64]> {
        self.arrays.get(name).map(Vec::as_slice)
    }

    pub fn get(&self, name: &str) -> &[f64] {
        self.optional(name).unwrap_or_else(|| panic!("{} needs `{name}`", self.case.op))
    }

    /// An absent tensor counts as `len` zeros.
    pub fn or_zeros(&self, name: &str, len: usize) -> Vec<f64> {
        self.optional(name).map_or_else(|| vec![0.0; len], <[f64]>::to_vec)
    }
}
