use crate::check::Check;
use crate::ops::prelude::*;
use crate::ops::{Activation, AppendKv, CopyInto, GateLayout, KvCacheMut, Linear, RmsNorm, Rope, Rotary, SwigluPacked};

const CHECK: Check = Check(Project::NAME.usual);

/// A layer's product at inference, with what comes before and after it: `h = rmsnorm(x) weightᵀ + bias`, which then
/// goes to one of three kinds of [`Projected`] output. It has no gradient.
///
/// For a few rows a GPU does all this in one kernel, which reads the weight once. Otherwise it is made of the separate
/// ops, and a GPU rounds `x` and `h` to the weight's dtype. The CPU keeps both in f32.
///
/// ```
/// # use xma::{DType, Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let x = Tensor::full(&stream, DType::F32, &[1, 4], 3.0)?;
/// let weight = Tensor::full(&stream, DType::F32, &[2, 4], 1.0)?;
/// let gain = Tensor::full(&stream, DType::F32, &[4], 1.0)?;
/// let mut residual = Tensor::full(&stream, DType::F32, &[1, 2], 10.0)?;
/// let op = Project::new(x.view(), weight.view()).rmsnorm(gain.view(), 1e-6);
/// op.add_to(residual.view_mut()).run(&stream)?;
/// assert!((residual.to_f32_vec()?[0] - 14.0).abs() < 1e-5);
/// # Ok::<(), xma::Error>(())
/// ```
#[op("project")]
pub struct Project<'a> {
    #[input([rows?, inputs], FlatRows)]
    x: View<'a>,
    #[input([outputs, inputs], FlatRows)]
    weight: View<'a>,
    #[input([outputs], Contiguous)]
    bias: Option<View<'a>>,
    /// The weight of an [`RmsNorm`]. Without it `x` is not normalised.
    #[input([inputs], Contiguous)]
    norm_weight: Option<View<'a>>,
    /// That normalisation's `eps`.
    #[option(default = 0.0, NOT_NEGATIVE)]
    eps: f32,
    /// Promises that nothing has been queued to write `weight` since the stream was last waited for. Hopper then
    /// fetches it while the kernels before are still running. After a false promise, old values may be used.
    #[option(default = false)]
    fixed_weight: bool,
}

/// What becomes of a [`Project`]'s product.
#[derive(Debug)]
#[non_exhaustive]
#[allow(clippy::large_enum_variant, reason = "it lives for one call, on the stack")]
pub enum Projected<'a> {
    /// `y = h`, or `y += h`.
    #[non_exhaustive]
    Plain {
        /// `[rows, outputs]`.
        y: ViewMut<'a>,
        /// How it is written.
        write: Write,
    },
    /// `y = activation(gate) · up`, where `h` is all of `gate` and then all of `up`.
    #[non_exhaustive]
    Gated {
        /// `[rows, outputs / 2]`.
        y: ViewMut<'a>,
        /// Applied to the gate.
        activation: Activation,
    },
    /// `h` is the heads of the queries, the keys and the values. The first two get a [`Rope`], and the last two an
    /// [`AppendKv`].
    #[non_exhaustive]
    Heads {
        /// `[rows, heads, dim]`.
        q: ViewMut<'a>,
        /// With a position for each row.
        rotary: Rotary<'a>,
        /// i32 or i64 `[rows]`.
        slots: View<'a>,
        /// Gets the keys and the values.
        cache: KvCacheMut<'a>,
    },
}

/// [`Project`] with its outputs.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct ProjectForward<'a> {
    /// The inputs.
    pub op: Project<'a>,
    /// The outputs.
    pub output: Projected<'a>,
}

/// Kernels for [`Project`]. There is at least one row. Vectors are contiguous, and other views have dense rows.
pub trait ProjectKernels {
    /// Whether [`forward`](Self::forward) can do this call. If not, the normalisation and the output's ops are run
    /// apart, and the bare product is offered. What is still refused goes to [`Linear`].
    fn takes(&self, call: &ProjectForward<'_>) -> bool;

    /// The dtype of `x` and `h` in that bare product. Unless it is `weight`, the product must be taken.
    fn operand_dtype(&self, weight: DType) -> DType {
        weight
    }

    /// Writes the outputs. A slot past the cache raises [`AppendKv::fault`].
    fn forward(&self, stream: &Stream, call: Checked<ProjectForward<'_>>) -> Result<()>;
}

impl<'a> Project<'a> {
    /// Normalises the rows of `x` first.
    pub fn rmsnorm(self, norm_weight: View<'a>, eps: f32) -> Self {
        Self { norm_weight: Some(norm_weight), eps, ..self }
    }

    /// Writes the product to `y`.
    pub fn forward(self, y: ViewMut<'a>) -> ProjectForward<'a> {
        self.plain(y, Write::Set)
    }

    /// Adds the product to a residual in `y`.
    pub fn add_to(self, y: ViewMut<'a>) -> ProjectForward<'a> {
        self.plain(y, Write::Add)
    }

    fn plain(self, y: ViewMut<'a>, write: Write) -> ProjectForward<'a> {
        ProjectForward { op: self, output: Projected::Plain { y, write } }
    }

    /// Writes [`Projected::Gated`].
    pub fn gated(self, y: ViewMut<'a>, activation: Activation) -> ProjectForward<'a> {
        ProjectForward { op: self, output: Projected::Gated { y, activation } }
    }

    /// Writes [`Projected::Heads`].
    pub fn heads(
        self,
        q: ViewMut<'a>,
        rotary: Rotary<'a>,
        slots: View<'a>,
        cache: KvCacheMut<'a>,
    ) -> ProjectForward<'a> {
        ProjectForward { op: self, output: Projected::Heads { q, rotary, slots, cache } }
    }

    /// Validates the inputs and returns the shape of `h`.
    pub fn product_shape(&self) -> Result<[usize; 2]> {
        self.sizes().map(|sizes| [sizes.size("rows"), sizes.size("outputs")])
    }

    /// The bare product, of an `x` that has the backend's operand dtype.
    fn multiply(self, stream: &Stream, kernels: &dyn ProjectKernels, y: ViewMut<'a>, write: Write) -> Result<()> {
        let call = self.plain(y, write);
        if kernels.takes(&call) {
            return kernels.forward(stream, Checked(call));
        }
        let Projected::Plain { y, .. } = call.output else { unreachable!("it was made above") };
        let linear = Linear::new(self.x, self.weight).bias(self.bias);
        if [self.x.dtype(), DType::F32].contains(&y.dtype()) {
            return linear.forward(y).write(write).run(stream);
        }
        let mut wide = Tensor::empty(stream, DType::F32, y.shape())?;
        linear.forward(wide.view_mut()).run(stream)?;
        CopyInto::new(wide.view(), y).write(write).run(stream)
    }
}

impl ProjectForward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(mut self, stream: &Stream) -> Result<()> {
        self.validate()?;
        let stream = &self.enter(CHECK.0, stream)?;
        if self.op.x.is_empty() {
            return Ok(());
        }
        let (kernels, given) = (stream.kernels(Backend::project)?, self.op.weight.buffer());
        self.dispatch(stream, &StandIns::default(), |mut call| {
            // A stand-in has only just been written.
            call.0.op.fixed_weight &= std::ptr::eq(given, call.op.weight.buffer());
            if kernels.takes(&call) { kernels.forward(stream, call) } else { call.0.in_parts(stream, kernels) }
        })
    }

    fn validate(&self) -> Result<()> {
        let ([rows, outputs], weight) = (self.op.product_shape()?, self.op.weight);
        match &self.output {
            Projected::Plain { y, .. } => CHECK.floats("y", y.view(), &[rows, outputs]),
            Projected::Gated { y, .. } => {
                CHECK.shape_is("weight", weight, outputs % 2 == 0, "an even number of rows: the gate's, then up's")?;
                CHECK.floats("y", y.view(), &[rows, outputs / 2])
            }
            Projected::Heads { q, rotary, slots, cache } => {
                let sizes = cache.sizes_for(Project::NAME)?;
                let (kv_heads, dim) = (sizes.size("kv_heads"), sizes.size("dim"));
                let expected =
                    format_args!("rows for heads of {dim}: the queries', then {kv_heads} keys and as many values");
                CHECK.shape_is("weight", weight, outputs % dim == 0 && outputs / dim > 2 * kv_heads, expected)?;
                CHECK.floats("q", q.view(), &[rows, outputs / dim - 2 * kv_heads, dim])?;
                CHECK.dtype_is("slots", *slots, slots.dtype().is_index(), "i32 or i64")?;
                CHECK.shape("slots", *slots, &[rows])?;
                CHECK.shape("positions", rotary.positions, &[rows])?;
                rotary.check_pairs(&rotary.sizes_for(Project::NAME)?, dim)
            }
        }
    }

    fn in_parts(self, stream: &Stream, kernels: &dyn ProjectKernels) -> Result<()> {
        let (Self { op, output }, mut ready) = (self, None);
        let (dtype, shape) = (kernels.operand_dtype(op.weight.dtype()), op.product_shape()?);
        if op.norm_weight.is_some() || op.x.dtype() != dtype {
            let x = ready.insert(Tensor::empty(stream, dtype, op.x.shape())?).view_mut();
            match op.norm_weight {
                Some(weight) => RmsNorm::new(op.x, op.eps).weight(weight).forward(x).run(stream)?,
                None => CopyInto::new(op.x, x).run(stream)?,
            }
        }
        let bare = Project { x: ready.as_ref().map_or(op.x, Tensor::view), norm_weight: None, ..op };
        let product = || -> Result<Tensor> {
            let mut h = Tensor::empty(stream, dtype, &shape)?;
            bare.multiply(stream, kernels, h.view_mut(), Write::Set).map(|()| h)
        };
        match output {
            Projected::Plain { y, write } => bare.multiply(stream, kernels, y, write),
            Projected::Gated { y, activation } => SwigluPacked::new(product()?.view())
                .layout(GateLayout::Halves)
                .activation(activation)
                .forward(y)
                .run(stream),
            Projected::Heads { q, rotary, slots, cache } => {
                let (h, dim) = (product()?, q.shape()[2]);
                let (queries, rest) = h.view().reshape(&[shape[0], shape[1] / dim, dim])?.split(1, q.shape()[1])?;
                let (k, v) = rest.split(1, rest.shape()[1] / 2)?;
                let mut turned = Tensor::empty(stream, dtype, k.shape())?;
                Rope::new(queries, rotary).forward(q).run(stream)?;
                Rope::new(k, rotary).forward(turned.view_mut()).run(stream)?;
                AppendKv::new(turned.view(), v, slots).forward(cache).run(stream)
            }
        }
    }
}

impl<'a> Operands<'a> for ProjectForward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        const Y: Field = Field::undeclared("y", Role::Output, Need::FlatRows);
        self.op.operands(visit)?;
        match &mut self.output {
            Projected::Plain { y, write } => visit.output(&Y, y, *write),
            Projected::Gated { y, .. } => visit.output(&Y, y, Write::Set),
            Projected::Heads { q, rotary, slots, cache } => {
                rotary.operands(visit)?;
                visit.input(&Field::undeclared("slots", Role::Input, Need::Contiguous), slots)?;
                visit.output(&Field::undeclared("q", Role::Output, Need::Rows), q, Write::Set)?;
                cache.operands(visit)
            }
        }
    }
}
