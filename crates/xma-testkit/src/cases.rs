//! The list that an op's cases are added to, and the cases that every op gets.

use xma_core::DType::{self, BF16, F16, F32};

use crate::Size;
use crate::case::{Case, Demand, Role};
use crate::layout::Layout;
use crate::random::Random;

pub(crate) const FLOATS: [DType; 3] = [F32, F16, BF16];

/// Rows, sequences or batches: one more than a grid's second and third axes hold, and one more again.
pub(crate) const PAST_GRID_LIMIT: usize = 65537;

/// Narrow and odd rows, and rows on both sides of each warp width.
const NARROW_SHAPES: [[usize; 2]; 6] = [[9, 1], [9, 3], [9, 12], [5, 65], [5, 96], [5, 128]];
const WIDE_SHAPES: [[usize; 2]; 9] =
    [[67, 256], [300, 1024], [5, 3420], [7, 4096], [3, 8200], [3, 16384], [3, 32768], [3, 50257], [3, 131_072]];

pub(crate) struct Cases {
    pub list: Vec<Case>,
    seed: u64,
}

impl Cases {
    pub fn new(seed: u64) -> Self {
        Self { list: Vec::new(), seed }
    }

    fn push(&mut self, size: Size, name: impl AsRef<str>, case: Case) {
        let dtype = if case.operands.is_empty() { String::new() } else { format!(" {}", case.dtype) };
        self.list.push(Case { name: format!("{}{dtype}", name.as_ref()), size, ..case });
    }

    pub fn small(&mut self, name: impl AsRef<str>, case: Case) {
        self.push(Size::Small, name, case);
    }

    pub fn medium(&mut self, name: impl AsRef<str>, case: Case) {
        self.push(Size::Medium, name, case);
    }

    /// A tiled case also runs with a few tiles, so that a mistake in the case itself shows on any machine.
    pub fn huge(&mut self, name: impl AsRef<str>, case: Case) {
        if let Demand::Tiled(_, names) = case.demand {
            self.medium(format!("three tiles of {}", name.as_ref()), case.clone().demand(Demand::Tiled(3, names)));
        }
        self.push(Size::Huge, name, case);
    }

    /// Small in bf16, and medium in the others: the small cases are those that slow tools can afford to compile.
    pub fn in_each_dtype(&mut self, name: impl AsRef<str>, case: impl Fn(DType) -> Case) {
        for dtype in FLOATS {
            self.push(if dtype == BF16 { Size::Small } else { Size::Medium }, &name, case(dtype));
        }
    }

    /// Dtypes, layouts, threads, lack of memory, and operands of a wrong dtype or stream.
    pub fn standard(&mut self, case: impl Fn(DType) -> Case) {
        for dtype in FLOATS {
            self.small("dense", case(dtype));
        }
        let all_in = |dtype, layout| {
            let mut case = case(dtype);
            case.operands.iter_mut().for_each(|operand| operand.layout = layout);
            case
        };
        for layout in &Layout::WRITABLE[1..] {
            self.in_each_dtype(format!("all {layout:?}"), |dtype| all_in(dtype, *layout));
        }
        self.small("out of memory", all_in(BF16, Layout::Spaced).demand(Demand::SurvivesOutOfMemory));
        self.small("threads", case(BF16).demand(Demand::SharedByThreads));
        self.small("in a graph", case(BF16).demand(Demand::Replayed));
        for operand in case(BF16).operands {
            let name = &operand.name;
            // One operand alone, since a kernel may judge alignment or strides by another.
            for layout in [Layout::Unaligned, Layout::Padded, Layout::Permuted] {
                self.medium(format!("{name} {layout:?}"), case(BF16).laid_out(name, layout));
            }
            if operand.role == Role::Input && operand.dtype.is_float() && operand.shape.len() > 1 {
                self.small(format!("{name} Broadcast"), case(BF16).laid_out(name, Layout::Broadcast));
            }
            if operand.role == Role::Input && name.starts_with('d') {
                self.small(format!("{name} Constant"), case(BF16).laid_out(name, Layout::Constant));
            }
            self.small(format!("{name} of another stream"), case(BF16).demand(Demand::RefusalOfForeign(name.clone())));
            if case(BF16).op != "fill" {
                self.small(format!("{name} of bytes"), case(BF16).typed(name, DType::U8).refused_for(name));
            }
        }
    }

    /// Changes the latest case whose name starts with `name`, where an op departs from the standard.
    pub fn amend(&mut self, name: &str, change: impl FnOnce(Case) -> Case) {
        let found = self.list.iter_mut().rfind(|case| case.name.starts_with(name));
        let case = found.unwrap_or_else(|| panic!("no case is called {name}"));
        *case = change(case.clone());
    }

    /// Each of `names` in turn gets a last axis that is too long.
    pub fn wrong_shapes(&mut self, case: &Case, names: &str) {
        for name in names.split(' ') {
            let wrong = case.clone().edit(name, |operand| match operand.shape.last_mut() {
                Some(width) => *width += 1,
                None => operand.shape.push(2),
            });
            self.small(format!("{name} of a wrong shape"), wrong.refused_for(name));
        }
    }

    pub fn wrong_options(&mut self, case: &Case, options: &[(&str, f64)]) {
        for &(option, value) in options {
            self.small(format!("{option} of {value}"), case.clone().set(option, value).refused_for(option));
        }
    }

    /// The shapes that every op over rows must take.
    pub fn row_shapes(&mut self, case: impl Fn(DType, &[usize]) -> Case) {
        for shape in NARROW_SHAPES {
            self.in_each_dtype(format!("{shape:?}"), |dtype| case(dtype, &shape));
        }
        self.small("one row without an axis", case(BF16, &[128]));
        self.small("no rows", case(BF16, &[2, 0, 12]));
        for (index, shape) in WIDE_SHAPES.into_iter().enumerate() {
            self.medium(format!("{shape:?}"), case(BF16, &shape));
            self.medium(format!("{shape:?}"), case(if index % 3 == 0 { F16 } else { F32 }, &shape));
        }
        self.medium("many rows", case(BF16, &[PAST_GRID_LIMIT, 3]));
        self.medium("many rows", case(F32, &[PAST_GRID_LIMIT, 1, 8]));
    }

    /// Cases drawn from the seed, whose operands each get a layout at random too.
    pub fn properties(&mut self, count: usize, draw: impl Fn(&mut Random, DType) -> Case) {
        for index in 0..count {
            let name = format!("random {index}");
            let random = &mut Random::new(self.seed, &format!("{name} after {}", self.list.len()));
            let mut case = draw(random, FLOATS[index % FLOATS.len()]);
            for operand in &mut case.operands {
                let may_repeat = operand.role == Role::Input && operand.dtype.is_float() && random.between(0, 9) == 0;
                operand.layout = if may_repeat { Layout::Broadcast } else { random.pick(&Layout::WRITABLE) };
            }
            self.medium(name, case);
        }
    }
}
