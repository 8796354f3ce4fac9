//! SPIR-V for a kernel with cooperative matrices.
//!
//! They need Vulkan's memory model. naga declares it, but leaves accesses private and barriers without availability, so
//! that under it no thread need see another's writes (wgpu issue 8805). This adds both for workgroup memory.
//!
//! naga also loads a matrix only from memory of its own type, and has no bf16. So kernels declare their operands' matrices
//! as f32, and those become 16-bit here.

use std::collections::{HashMap, HashSet};

use naga::back::spv;
use naga::valid::{Capabilities, ValidationFlags, Validator};

const HEADER_WORDS: usize = 5;
/// The header's word that is larger than every id.
const BOUND: usize = 3;

const OP_EXTENSION: u32 = 10;
const OP_MEMORY_MODEL: u32 = 14;
const OP_CAPABILITY: u32 = 17;
const OP_TYPE_FLOAT: u32 = 22;
const OP_TYPE_POINTER: u32 = 32;
const OP_CONSTANT: u32 = 43;
const OP_FUNCTION: u32 = 54;
const OP_FUNCTION_PARAMETER: u32 = 55;
const OP_VARIABLE: u32 = 59;
const OP_LOAD: u32 = 61;
const OP_STORE: u32 = 62;
const OP_ACCESS_CHAIN: u32 = 65;
const OP_CONTROL_BARRIER: u32 = 224;
const OP_MEMORY_BARRIER: u32 = 225;
const OP_TYPE_MATRIX: u32 = 4456;
const OP_MATRIX_LOAD: u32 = 4457;
const OP_MATRIX_STORE: u32 = 4458;

const VULKANS_MODEL: u32 = 3;
const SUBGROUP_SCOPE: u32 = 3;
const WORKGROUP: u32 = 4;
const NON_PRIVATE_POINTER: u32 = 0x20;
const MAKE_AVAILABLE_AND_VISIBLE: u32 = 0x6000;
const SUBGROUP_MEMORY: u32 = 0x80;
const WORKGROUP_MEMORY: u32 = 0x100;
/// The capability that atomics on buffers need under the model.
const DEVICE_SCOPE: u32 = 5346;

const ACCUMULATOR: u32 = 2;
const FLOAT16: u32 = 9;
const BF16_CAPABILITIES: [u32; 2] = [5116, 5118];
const BF16_ENCODING: u32 = 0;
/// In whole words, with its terminator.
const BF16_EXTENSION: &[u8; 20] = b"SPV_KHR_bfloat16\0\0\0\0";

/// An opcode, and then its operands.
type Instruction = Vec<u32>;

/// No index is clamped, as for a tuned kernel.
pub(crate) fn translate(source: &str, is_software: bool, in_bf16: bool) -> Result<Vec<u32>, String> {
    let words = from_naga(source, is_software)?;
    let (mut header, mut all) = (words[..HEADER_WORDS].to_vec(), instructions(&words));
    share_workgroup_memory(&mut header, &mut all)?;
    if is_software {
        drop_subgroup_waits(&mut all);
    }
    narrow_operands(&mut header, &mut all);
    if in_bf16 {
        turn_f16_into_bf16(&mut all);
    }
    all.iter_mut().for_each(|instruction| instruction[0] |= (instruction.len() as u32) << 16);
    Ok([header, all.concat()].concat())
}

/// lavapipe runs a subgroup in step, and takes a second to compile each wait. The order of memory accesses is kept.
fn drop_subgroup_waits(all: &mut [Instruction]) {
    let scopes = all.iter().filter(|instruction| matches!(instruction[..], [OP_CONSTANT, _, _, SUBGROUP_SCOPE]));
    let scopes: HashSet<_> = scopes.map(|constant| constant[2]).collect();
    for instruction in all {
        if let [OP_CONTROL_BARRIER, execution, memory, semantics] = instruction[..]
            && scopes.contains(&execution)
        {
            *instruction = vec![OP_MEMORY_BARRIER, memory, semantics];
        }
    }
}

/// Makes every matrix that is no accumulator one of f16.
fn narrow_operands(header: &mut [u32], all: &mut Vec<Instruction>) {
    let declared = all.iter().position(|instruction| matches!(instruction[..], [OP_TYPE_FLOAT, _, 16]));
    let half = declared.map(|place| all.remove(place)).unwrap_or_else(|| {
        header[BOUND] += 1;
        vec![OP_TYPE_FLOAT, header[BOUND] - 1, 16]
    });
    let mut constants = HashMap::new();
    for instruction in all.iter_mut() {
        match instruction[..] {
            [OP_CONSTANT, _, id, value] => _ = constants.insert(id, value),
            [OP_TYPE_MATRIX, .., role] if constants.get(&role) != Some(&ACCUMULATOR) => instruction[2] = half[1],
            _ => {}
        }
    }
    let first_float = all.iter().take_while(|instruction| instruction[0] != OP_TYPE_FLOAT).count();
    all.insert(first_float, half);
    all.insert(0, vec![OP_CAPABILITY, FLOAT16]);
}

/// The kernel may convert f16 and multiply matrices of it, but do no other arithmetic in it.
fn turn_f16_into_bf16(all: &mut Vec<Instruction>) {
    let types = all.iter_mut().filter(|instruction| matches!(instruction[..], [OP_TYPE_FLOAT, _, 16]));
    types.for_each(|instruction| instruction.push(BF16_ENCODING));
    let name = BF16_EXTENSION.as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes));
    let declared = BF16_CAPABILITIES.map(|capability| vec![OP_CAPABILITY, capability]);
    let end = all.iter().take_while(|instruction| instruction[0] == OP_CAPABILITY).count();
    all.splice(end..end, declared.into_iter().chain([[OP_EXTENSION].into_iter().chain(name).collect()]));
}

fn from_naga(source: &str, force_loop_bounding: bool) -> Result<Vec<u32>, String> {
    let module = naga::front::wgsl::parse_str(source).map_err(|error| error.emit_to_string(source))?;
    // naga cannot tell that a loop is uniform if its bounds are in private variables.
    let checks = ValidationFlags::all() - ValidationFlags::CONTROL_FLOW_UNIFORMITY;
    let info = Validator::new(checks, Capabilities::all()).validate(&module);
    let options = spv::Options {
        lang_version: (1, 3),
        flags: spv::WriterFlags::empty(),
        zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
        force_loop_bounding,
        ..Default::default()
    };
    let info = info.map_err(|error| error.emit_to_string(source))?;
    spv::write_vec(&module, &info, &options, None).map_err(|error| error.to_string())
}

fn instructions(words: &[u32]) -> Vec<Instruction> {
    let (mut rest, mut all) = (&words[HEADER_WORDS..], Vec::new());
    while let Some(&first) = rest.first() {
        let (own, later) = rest.split_at((first >> 16) as usize);
        all.push([&[first & 0xffff], &own[1..]].concat());
        rest = later;
    }
    all
}

fn share_workgroup_memory(header: &mut [u32], all: &mut Vec<Instruction>) -> Result<(), String> {
    // naga overlooks a matrix type that only expressions have, and the driver is given these words unchecked.
    if !all.iter().any(|instruction| matches!(instruction[..], [OP_MEMORY_MODEL, _, VULKANS_MODEL])) {
        return Err("it lacks Vulkan's memory model, which takes a variable or a parameter that is a matrix".into());
    }
    let (mut types, mut pointers, mut constants) = (HashSet::new(), HashSet::new(), HashMap::new());
    let mut new_constants = Vec::new();
    for instruction in all.iter_mut() {
        match instruction[..] {
            [OP_TYPE_POINTER, id, WORKGROUP, _] => _ = types.insert(id),
            [OP_VARIABLE | OP_ACCESS_CHAIN | OP_FUNCTION_PARAMETER, ty, id, ..] if types.contains(&ty) => {
                pointers.insert(id);
            }
            [OP_CONSTANT, ty, id, value] => _ = constants.insert(id, (ty, value)),
            [OP_LOAD, _, _, pointer]
            | [OP_STORE, pointer, _]
            | [OP_MATRIX_LOAD, _, _, pointer, _, _]
            | [OP_MATRIX_STORE, pointer, _, _, _]
                if pointers.contains(&pointer) =>
            {
                instruction.push(NON_PRIVATE_POINTER)
            }
            [OP_CONTROL_BARRIER, _, _, semantics] => {
                let &(ty, bits) = constants.get(&semantics).ok_or("a barrier's semantics are no constant")?;
                // A subgroup's barrier is there for its share of workgroup memory.
                let bits = bits & !SUBGROUP_MEMORY | WORKGROUP_MEMORY | MAKE_AVAILABLE_AND_VISIBLE;
                new_constants.push(vec![OP_CONSTANT, ty, header[BOUND], bits]);
                instruction[3] = header[BOUND];
                header[BOUND] += 1;
            }
            _ => {}
        }
    }
    let functions = all.iter().take_while(|instruction| instruction[0] != OP_FUNCTION).count();
    all.splice(functions..functions, new_constants);
    all.insert(0, vec![OP_CAPABILITY, DEVICE_SCOPE]);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const SOURCE: &str = "
        enable wgpu_cooperative_matrix;
        @group(0) @binding(0) var<storage, read_write> y: array<f32>;
        var<workgroup> tile: array<f32, 64>;
        @compute @workgroup_size(64) fn main(@builtin(local_invocation_index) lane: u32) {
            tile[lane] = y[lane];
            workgroupBarrier();
            var matrix = coopLoadT<coop_mat8x8<f32, C>>(&tile[0], 8u);
            coopStore(matrix, &tile[0], 8u);
            workgroupBarrier();
            y[lane] = tile[lane];
        }";

    #[test]
    fn every_access_to_workgroup_memory_is_shared_and_every_barrier_publishes() {
        let all = instructions(&translate(SOURCE, false, false).unwrap());
        let is_shared = |instruction: &&Instruction| {
            matches!(
                instruction[..],
                [OP_LOAD, _, _, _, NON_PRIVATE_POINTER]
                    | [OP_STORE, _, _, NON_PRIVATE_POINTER]
                    | [OP_MATRIX_LOAD, _, _, _, _, _, NON_PRIVATE_POINTER]
                    | [OP_MATRIX_STORE, _, _, _, _, NON_PRIVATE_POINTER]
            )
        };
        let shared: Vec<_> = all.iter().filter(is_shared).map(|instruction| instruction[0]).collect();
        assert_eq!(shared, [OP_STORE, OP_MATRIX_LOAD, OP_MATRIX_STORE, OP_LOAD]);
        let value_of = |id: u32| all.iter().find(|it| it[0] == OP_CONSTANT && it[2] == id).unwrap()[3];
        let semantics: Vec<_> = all.iter().filter(|it| it[0] == OP_CONTROL_BARRIER).map(|it| value_of(it[3])).collect();
        // With acquire, release and workgroup memory.
        assert_eq!(semantics, [0x6108; 2]);
    }

    #[test]
    fn only_a_kernel_with_cooperative_matrices_takes_vulkans_model() {
        let model = |source: &str| {
            instructions(&from_naga(source, false).unwrap()).iter().find(|it| it[0] == OP_MEMORY_MODEL).unwrap()[2]
        };
        let plain: Vec<_> = SOURCE.lines().filter(|line| !line.contains("coop")).collect();
        // Vulkan, and GLSL450.
        assert_eq!([model(SOURCE), model(&plain.join("\n"))], [3, 1]);
    }

    #[test]
    fn operands_become_16_bit_and_accumulators_stay() {
        let source = SOURCE.replace(
            "coopStore(matrix,",
            "var a = coopLoadT<coop_mat8x8<f32, A>>(&tile[0], 8u);
            var b = coopLoadT<coop_mat8x8<f32, B>>(&tile[0], 8u);
            matrix = coopMultiplyAdd(a, b, matrix);
            coopStore(matrix,",
        );
        for (in_bf16, half) in [(false, &[16][..]), (true, &[16, BF16_ENCODING])] {
            let all = instructions(&translate(&source, false, in_bf16).unwrap());
            let float_of = |id: u32| &all.iter().find(|it| it[0] == OP_TYPE_FLOAT && it[1] == id).unwrap()[2..];
            let mut elements =
                Vec::from_iter(all.iter().filter(|it| it[0] == OP_TYPE_MATRIX).map(|it| float_of(it[2])));
            elements.sort();
            assert_eq!(elements, [half, half, &[32]]);
            assert_eq!(all.contains(&vec![OP_CAPABILITY, BF16_CAPABILITIES[0]]), in_bf16);
        }
    }

    #[test]
    fn a_kernel_that_naga_leaves_without_the_model_is_refused() {
        let refusal = translate(&SOURCE.replace("var matrix", "let matrix"), false, false).unwrap_err();
        assert!(refusal.contains("lacks Vulkan's memory model"), "{refusal}");
    }
}
