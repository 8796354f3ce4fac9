use crate::backend::RoutedStep;
use crate::check::Check;
use crate::ops::prelude::*;
use crate::ops::{
    Activation, AppendKv, CopyInto, GateLayout, KvCacheMut, Linear, Moe, QuantizedLinear, RmsNorm, Rope, Rotary,
    SwigluPacked, Weight,
};
use crate::quantized::WeightTensor;

const CHECK: Check = Check(Project::NAME.usual);

/// A layer's product at inference, with what comes before and after it: `h = rmsnorm(x) weightᵀ + bias`, which then
/// goes to one of three kinds of [`Projected`] output. It has no gradient.
///
/// For a few rows a GPU does all this in one kernel, which reads the weight once. Otherwise it is made of several. With
/// over four rows or a quantised weight, a GPU may round `x` and `h` to the weight's dtype. The CPU keeps both in f32, except that AMD's with
/// AVX-512 round an `x` of 48 rows or more for a bf16 weight.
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
    /// `[outputs, inputs]`: a view, or a quantised weight.
    #[opaque(into)]
    weight: Weight<'a>,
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
    /// What a GPU may round `x`, `h` and a quantised weight to. By default the dtype of `x`.
    #[opaque]
    quantized_dtype: Option<DType>,
    /// As [`QuantizedLinear::quantize_x`].
    #[option(default = false)]
    quantize_x: bool,
    /// Set by [`Hidden::project`]: bytes of the backend's own, which are read in place of `x`.
    #[opaque]
    rounded_x: Option<View<'a>>,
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
        /// What else happens to the heads.
        options: HeadOptions<'a>,
    },
}

/// What some models add to [`Projected::Heads`].
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct HeadOptions<'a> {
    /// The weights, each `[dim]`, of an [`RmsNorm`] of each query and of each key, before the rotation.
    pub norm_weights: Option<[View<'a>; 2]>,
    /// Those normalisations' `eps`.
    pub eps: f32,
    /// If this is given, each query in `h` is followed by as many gates, which are copied here. It is shaped as `q`.
    pub gates: Option<ViewMut<'a>>,
}

impl<'a> HeadOptions<'a> {
    /// Normalises the queries and the keys.
    pub fn rmsnorm(self, q_weight: View<'a>, k_weight: View<'a>, eps: f32) -> Self {
        Self { norm_weights: Some([q_weight, k_weight]), eps, ..self }
    }

    /// Sets [`gates`](#structfield.gates).
    pub fn gates(self, gates: impl Into<Option<ViewMut<'a>>>) -> Self {
        Self { gates: gates.into(), ..self }
    }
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
    /// Whether [`forward`](Self::forward) can do this call. If not, the rest is offered after the normalisation, and
    /// then the bare product. What is still refused goes to [`Linear`] or [`QuantizedLinear`].
    fn takes(&self, call: &ProjectForward<'_>) -> bool;

    /// The dtype of `x` and `h` in that bare product. Unless it is `weight`, the product must be taken.
    fn operand_dtype(&self, weight: DType) -> DType {
        weight
    }

    /// Writes the outputs. A slot past the cache raises [`AppendKv::fault`].
    fn forward(&self, stream: &Stream, call: Checked<ProjectForward<'_>>) -> Result<()>;

    /// Writes a call's [`Projected::Heads`] from its contiguous product `h`, if one kernel can. Returns whether it did.
    fn split_heads(&self, _: &Stream, _h: Checked<View<'_>>, _: &Checked<ProjectForward<'_>>) -> Result<bool> {
        Ok(false)
    }

    /// Makes a call's [`Projected::Gated`] as the [`rounded_x`](Project::rounded_x) of a product with `down`, if that would
    /// round it. Every such product into [`Projected::Plain`] must then be taken.
    fn gate_rounded(&self, _: &Stream, _: &Checked<ProjectForward<'_>>, _down: Weight<'_>) -> Result<Option<Tensor>> {
        Ok(None)
    }

    /// Whether [`experts`](Self::experts) can do a [`MoeStep`](crate::ops::MoeStep) of this, whose weights have any strides.
    fn takes_experts(&self, _: &Moe<'_>) -> bool {
        false
    }

    /// Adds the weighted results of each token's experts to `y`.
    fn experts(&self, stream: &Stream, _: Checked<RoutedStep<'_>>) -> Result<()> {
        Err(stream.unsupported("experts without a sort"))
    }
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

    /// Either of those.
    pub fn plain(self, y: ViewMut<'a>, write: Write) -> ProjectForward<'a> {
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
        self.heads_with(q, rotary, slots, cache, HeadOptions::default())
    }

    /// The same, with norms of the heads, or gates.
    pub fn heads_with(
        self,
        q: ViewMut<'a>,
        rotary: Rotary<'a>,
        slots: View<'a>,
        cache: KvCacheMut<'a>,
        options: HeadOptions<'a>,
    ) -> ProjectForward<'a> {
        ProjectForward { op: self, output: Projected::Heads { q, rotary, slots, cache, options } }
    }

    /// Validates the inputs and returns the shape of `h`.
    pub fn product_shape(&self) -> Result<[usize; 2]> {
        let sizes = self.sizes()?;
        let outputs = self.weight.outputs(Self::NAME, sizes.size("inputs"))?;
        self.bias.iter().try_for_each(|bias| CHECK.shape("bias", *bias, &[outputs]))?;
        Ok([sizes.size("rows"), outputs])
    }

    /// The dtype that stands for the weight's.
    pub fn weight_dtype(&self) -> DType {
        match self.weight {
            Weight::Dense(weight) => weight.dtype(),
            _ => self.quantized_dtype.unwrap_or(self.x.dtype()),
        }
    }

    /// Where the weight's values are, to tell it from a copy.
    fn weight_buffer(&self) -> Option<*const crate::backend::Allocation> {
        match self.weight {
            Weight::Dense(weight) => Some(weight.buffer()),
            Weight::Quantized(weight) => Some(weight.tiles.buffer()),
            Weight::Stacked(_) => None,
        }
    }

    /// The bare product, of an `x` that has the backend's operand dtype.
    fn multiply(self, stream: &Stream, kernels: &dyn ProjectKernels, y: ViewMut<'a>, write: Write) -> Result<()> {
        let call = self.plain(y, write);
        if kernels.takes(&call) {
            return kernels.forward(stream, Checked(call));
        }
        let Projected::Plain { y, .. } = call.output else { unreachable!("it was made above") };
        let linear = |y: ViewMut<'_>, write| match self.weight {
            Weight::Dense(weight) => Linear::new(self.x, weight).bias(self.bias).forward(y).write(write).run(stream),
            Weight::Quantized(weight) => {
                let linear = QuantizedLinear::new(self.x, weight).bias(self.bias).quantize_x(self.quantize_x);
                linear.forward(y).write(write).run(stream)
            }
            Weight::Stacked(parts) => self.multiply_each(stream, parts, y, write),
        };
        if [self.x.dtype(), DType::F32].contains(&y.dtype()) {
            return linear(y, write);
        }
        let mut wide = Tensor::empty(stream, DType::F32, y.shape())?;
        linear(wide.view_mut(), Write::Set)?;
        CopyInto::new(wide.view(), y).write(write).run(stream)
    }

    fn multiply_each(self, stream: &Stream, parts: &[WeightTensor], mut y: ViewMut<'_>, write: Write) -> Result<()> {
        let mut first = 0;
        for weight in parts.iter().map(WeightTensor::view) {
            let outputs = weight.outputs(Self::NAME, self.x.shape()[1])?;
            let bias = self.bias.map(|bias| bias.narrow(0, first, outputs)).transpose()?;
            Project { weight, bias, ..self }.plain(y.reborrow().narrow(1, first, outputs)?, write).run(stream)?;
            first += outputs;
        }
        Ok(())
    }
}

impl HeadOptions<'_> {
    /// The columns of `h` that a query of `dim` takes, with any gates.
    pub fn query_size(&self, dim: usize) -> usize {
        if self.gates.is_some() { 2 * dim } else { dim }
    }

    fn validate(&self, q: View<'_>) -> Result<()> {
        for (name, weight) in ["q_weight", "k_weight"].into_iter().zip(self.norm_weights.into_iter().flatten()) {
            CHECK.floats(name, weight, &q.shape()[2..])?;
        }
        CHECK.number("eps", self.eps.into(), NOT_NEGATIVE)?;
        self.gates.iter().try_for_each(|gates| CHECK.floats("gates", gates.view(), q.shape()))
    }
}

impl ProjectForward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        self.run_for(stream, None).map(drop)
    }

    /// Given the weight that will multiply a gate's result, the backend may return that rounded, and leave `y` alone.
    pub(super) fn run_for(mut self, stream: &Stream, down: Option<Weight<'_>>) -> Result<Option<Tensor>> {
        self.validate()?;
        let stream = &self.enter(CHECK.0, stream)?;
        if self.op.x.is_empty() {
            return Ok(None);
        }
        let (kernels, given) = (stream.kernels(Backend::project)?, self.op.weight_buffer());
        self.dispatch(stream, &StandIns::default(), |mut call| {
            // A stand-in has only just been written.
            call.0.op.fixed_weight &= given == call.op.weight_buffer();
            if let Some(rounded) = down.map_or(Ok(None), |down| kernels.gate_rounded(stream, &call, down))? {
                return Ok(Some(rounded));
            }
            if kernels.takes(&call) {
                return kernels.forward(stream, call).map(|()| None);
            }
            let expected = "only the product that `Hidden::project` made, with a plain output";
            CHECK.value("rounded_x", "given", call.op.rounded_x.is_none(), expected)?;
            call.0.in_parts(stream, kernels).map(|()| None)
        })
    }

    fn validate(&self) -> Result<()> {
        let ([rows, outputs], dtype) = (self.op.product_shape()?, self.op.weight_dtype());
        CHECK.value("quantized_dtype", dtype, dtype.is_float(), "f32, f16 or bf16")?;
        let weight_is = |ok: bool, expected: &dyn std::fmt::Display| {
            if ok { Ok(()) } else { Err(CHECK.wrong_shape("weight", &[outputs, self.op.x.shape()[1]], expected)) }
        };
        match &self.output {
            Projected::Plain { y, .. } => CHECK.floats("y", y.view(), &[rows, outputs]),
            Projected::Gated { y, .. } => {
                weight_is(outputs % 2 == 0, &"an even number of rows: the gate's, then up's")?;
                CHECK.floats("y", y.view(), &[rows, outputs / 2])
            }
            Projected::Heads { q, rotary, slots, cache, options } => {
                let sizes = cache.sizes_for(Project::NAME)?;
                let (kv_heads, dim) = (sizes.size("kv_heads"), sizes.size("dim"));
                let expected =
                    format_args!("rows for heads of {dim}: the queries', then {kv_heads} keys and as many values");
                let (query_size, queries) = (options.query_size(dim), outputs.saturating_sub(2 * kv_heads * dim));
                weight_is(queries > 0 && queries % query_size == 0, &expected)?;
                CHECK.floats("q", q.view(), &[rows, queries / query_size, dim])?;
                options.validate(q.view())?;
                CHECK.dtype_is("slots", *slots, slots.dtype().is_index(), "i32 or i64")?;
                CHECK.shape("slots", *slots, &[rows])?;
                CHECK.shape("positions", rotary.positions, &[rows])?;
                rotary.check_pairs(&rotary.sizes_for(Project::NAME)?, dim)
            }
        }
    }

    fn in_parts(self, stream: &Stream, kernels: &dyn ProjectKernels) -> Result<()> {
        let (Self { op, output }, mut ready) = (self, None);
        let (dtype, shape) = (kernels.operand_dtype(op.weight_dtype()), op.product_shape()?);
        let mut h = None;
        if op.norm_weight.is_some() && !matches!(output, Projected::Plain { .. }) {
            // A kernel may have the norm, though not this output.
            let h = h.insert(Tensor::empty(stream, dtype, &shape)?);
            let product = op.forward(h.view_mut());
            if kernels.takes(&product) {
                kernels.forward(stream, Checked(product))?;
                return Self { op, output }.finish(stream, kernels, h.view());
            }
        }
        if op.norm_weight.is_some() || op.x.dtype() != dtype {
            let x = ready.insert(Tensor::empty(stream, dtype, op.x.shape())?).view_mut();
            match op.norm_weight {
                Some(weight) => RmsNorm::new(op.x, op.eps).weight(weight).forward(x).run(stream)?,
                None => CopyInto::new(op.x, x).run(stream)?,
            }
        }
        let bare = Project { x: ready.as_ref().map_or(op.x, Tensor::view), norm_weight: None, ..op };
        let rest = Checked(ProjectForward { op: bare, output });
        if ready.is_some() && kernels.takes(&rest) {
            return kernels.forward(stream, rest);
        }
        if let Projected::Plain { y, write } = rest.0.output {
            return bare.multiply(stream, kernels, y, write);
        }
        let mut h = h.map_or_else(|| Tensor::empty(stream, dtype, &shape), Ok)?;
        bare.multiply(stream, kernels, h.view_mut(), Write::Set)?;
        rest.0.finish(stream, kernels, h.view())
    }

    /// Writes the outputs from the product.
    fn finish(self, stream: &Stream, kernels: &dyn ProjectKernels, h: View<'_>) -> Result<()> {
        let call = Checked(self);
        if kernels.split_heads(stream, Checked(h), &call)? { Ok(()) } else { call.0.output.write_from(stream, h) }
    }
}

impl Projected<'_> {
    /// By separate ops.
    fn write_from(self, stream: &Stream, h: View<'_>) -> Result<()> {
        match self {
            Self::Plain { y, write } => CopyInto::new(h, y).write(write).run(stream),
            Self::Gated { y, activation } => {
                SwigluPacked::new(h).layout(GateLayout::Halves).activation(activation).forward(y).run(stream)
            }
            Self::Heads { q, rotary, slots, cache, options } => {
                let &[rows, heads, dim] = q.shape() else { unreachable!("it was validated") };
                let (queries, rest) = h.split(1, heads * options.query_size(dim))?;
                let (queries, gates) = queries.reshape(&[rows, heads, options.query_size(dim)])?.split(2, dim)?;
                let rest = rest.reshape(&[rows, rest.shape()[1] / dim, dim])?;
                let (k, v) = rest.split(1, rest.shape()[1] / 2)?;
                let mut turned = Tensor::empty(stream, h.dtype(), k.shape())?;
                for (which, (x, y)) in [(queries, q), (k, turned.view_mut())].into_iter().enumerate() {
                    let mut normed = None;
                    if let Some(weights) = options.norm_weights {
                        let normed = normed.insert(Tensor::empty(stream, DType::F32, x.shape())?).view_mut();
                        RmsNorm::new(x, options.eps).weight(weights[which]).forward(normed).run(stream)?;
                    }
                    Rope::new(normed.as_ref().map_or(x, Tensor::view), rotary).forward(y).run(stream)?;
                }
                options.gates.map_or(Ok(()), |target| CopyInto::new(gates, target).run(stream))?;
                AppendKv::new(turned.view(), v, slots).forward(cache).run(stream)
            }
        }
    }
}

impl<'a> Operands<'a> for ProjectForward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        const Y: Field = Field::undeclared("y", Role::Output, Need::FlatRows);
        self.op.operands(visit)?;
        self.op.weight.operands(visit)?;
        visit.input(&Field::undeclared("rounded_x", Role::Input, Need::Aligned), &mut self.op.rounded_x)?;
        match &mut self.output {
            Projected::Plain { y, write } => visit.output(&Y, y, *write),
            Projected::Gated { y, .. } => visit.output(&Y, y, Write::Set),
            Projected::Heads { q, rotary, slots, cache, options } => {
                for (name, weight) in
                    ["q_weight", "k_weight"].into_iter().zip(options.norm_weights.iter_mut().flatten())
                {
                    visit.input(&Field::undeclared(name, Role::Input, Need::Contiguous), weight)?;
                }
                visit.output(&Field::undeclared("gates", Role::Output, Need::Rows), &mut options.gates, Write::Set)?;
                rotary.operands(visit)?;
                visit.input(&Field::undeclared("slots", Role::Input, Need::Contiguous), slots)?;
                visit.output(&Field::undeclared("q", Role::Output, Need::Rows), q, Write::Set)?;
                cache.operands(visit)
            }
        }
    }
}
