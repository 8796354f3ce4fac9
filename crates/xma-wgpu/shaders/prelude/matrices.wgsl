// Cooperative matrices of side MATRIX, on subgroups of SUBGROUP lanes. src/spirv.rs makes the fragments f16, or with
// IN_BF16 makes them and every other f16 bf16. They are loaded from units of 16 bytes, whose declared type is vec4f.
//
// Which lane has which element is not known, so whatever a thread does with elements passes through workgroup memory.

alias FragmentA = coop_matMATRIXxMATRIX<f32, A>;
alias FragmentB = coop_matMATRIXxMATRIX<f32, B>;
alias Accumulator = coop_matMATRIXxMATRIX<f32, C>;

fn lane() -> u32 { return thread % SUBGROUP; }

// The bits of eight elements of a fragment.
fn to_operands(low: vec4f, high: vec4f) -> vec4f {
    return bitcast<vec4f>(vec4u(bitcast<vec2u>(vec4<f16>(low)), bitcast<vec2u>(vec4<f16>(high))));
}
