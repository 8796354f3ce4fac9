// Cooperative matrices of side MATRIX, on subgroups of SUBGROUP lanes. src/spirv.rs makes the fragments f16, or with
// IN_BF16 makes them and every other f16 bf16. They are loaded from units of 16 bytes, whose declared type is vec4f.
//
// Which lane has which element is not known, so whatever a thread does with elements passes through workgroup memory.

alias FragmentA = coop_matMATRIXxMATRIX<f32, A>;
alias FragmentB = coop_matMATRIXxMATRIX<f32, B>;
alias Accumulator = coop_matMATRIXxMATRIX<f32, C>;

fn lane() -> u32 { return thread % SUBGROUP; }

// The bits of eight elements of a fragment. A driver's own conversion to bf16 need not round to nearest.
fn to_operands(low: vec4f, high: vec4f) -> vec4f {
    if IN_BF16 != 0u { return bitcast<vec4f>(vec4u(narrow4(low, true), narrow4(high, true))); }
    return bitcast<vec4f>(vec4u(bitcast<vec2u>(vec4<f16>(low)), bitcast<vec2u>(vec4<f16>(high))));
}

// BLOCKS matrices side by side have CHUNK columns. A lane gets QUADS fours of one row of them.
alias Matrices = array<Accumulator, BLOCKS>;
alias LaneValues = array<vec4f, QUADS>;

// An odd pitch keeps neighbouring rows in different banks.
const OWN_PITCH = CHUNK / 4u + 1u;
var<workgroup> exchange: array<vec4f, THREADS / SUBGROUP * MATRIX * OWN_PITCH>;

fn lane_row() -> u32 { return lane() % MATRIX; }
fn lane_column(quad: u32) -> u32 { return 4u * (lane() / MATRIX * QUADS + quad); }
fn own_exchange() -> u32 { return subgroup.x * MATRIX * OWN_PITCH; }
fn row_exchange() -> u32 { return own_exchange() + lane_row() * OWN_PITCH; }

fn to_lanes(matrices: Matrices) -> LaneValues {
    subgroupBarrier();
    for b in 0..BLOCKS {
        let at = own_exchange() + b * MATRIX / 4u;
        coopStoreT(matrices[b], &exchange[at], OWN_PITCH);
    }
    subgroupBarrier();
    var own: LaneValues;
    for q in 0..QUADS { own[q] = exchange[row_exchange() + lane_column(q) / 4u]; }
    return own;
}

fn share_lanes(own: LaneValues) {
    subgroupBarrier();
    for q in 0..QUADS { exchange[row_exchange() + lane_column(q) / 4u] = own[q]; }
    subgroupBarrier();
}

fn from_lanes(own: LaneValues) -> Matrices {
    share_lanes(own);
    var matrices: Matrices;
    for b in 0..BLOCKS {
        matrices[b] = coopLoadT<Accumulator>(&exchange[own_exchange() + b * MATRIX / 4u], OWN_PITCH);
    }
    return matrices;
}

// Rounds the values, for fragments to be loaded from `operands_at` in `exchange`.
fn share_operands(own: LaneValues) {
    subgroupBarrier();
    for q in 0..QUADS {
        if q % 2u == 0u { exchange[row_exchange() + lane_column(q) / 8u] = to_operands(own[q], own[q | 1u]); }
    }
    subgroupBarrier();
}

fn operands_at(block: u32) -> u32 { return own_exchange() + block * MATRIX / 8u; }
