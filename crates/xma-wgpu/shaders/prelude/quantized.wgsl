// The blocks of a quantised weight, in `tiles`. docs/quantization.md has their layout.
//
// A weight is (level − zero) · scale − least. The host names FORMAT, and each format that is told apart here.

const TILE_ROWS = 16u;
const BLOCK_COLUMNS = 32u;

// The bits of a row's block: its codes, and its entries among the blocks' scales, the groups' scales and the zeros.
struct Block { codes: array<u32, 8>, own: u32, of_group: u32, zero: u32 }
struct Scales { zero: f32, scale: f32, least: f32 }

// Among the tiles that this dispatch has. Another has those that are not under args.bound_tiles.
fn tile_of(matrix: u32, row: u32) -> u32 { return matrix * args.tile_count + row / TILE_ROWS - args.first_tile; }

// The entries of `bytes` of four rows from `row` on, in the part of their tile that begins at `start`.
fn four_entries(start: u32, index: u32, row: u32, bytes: u32) -> vec4u {
    let at = start + (index * TILE_ROWS + row % TILE_ROWS) * bytes;
    if bytes == 1u { return vec4u(tiles_word(at)) >> vec4u(0u, 8u, 16u, 24u); }
    if bytes == 2u { return vec2u(tiles_word(at), tiles_word(at + 4u)).xxyy >> vec4u(0u, 16u, 0u, 16u); }
    if IS_WIDE { return tiles_unit(at); }
    return vec4u(tiles_word(at), tiles_word(at + 4u), tiles_word(at + 8u), tiles_word(at + 12u));
}

// One block of four rows. `row` is a multiple of 4.
fn fetch_blocks(tile: u32, row: u32, block: u32) -> array<Block, 4> {
    let start = tile * args.tile_bytes;
    var blocks: array<Block, 4>;
    for word in 0..BITS {
        let codes = four_entries(start, block * BITS + word, row, 4u);
        for r in 0..4 { blocks[r].codes[word] = codes[r]; }
    }
    if SCALE_BYTES > 0u {
        let own = four_entries(start + args.block_scales, block, row, SCALE_BYTES);
        for r in 0..4 { blocks[r].own = own[r]; }
    }
    if HAS_GROUPS != 0u {
        let group = block / args.blocks_in_group;
        let scales = four_entries(start + args.group_scales, group, row, 4u);
        for r in 0..4 { blocks[r].of_group = scales[r]; }
        if HAS_ZEROS {
            let zeros = four_entries(start + args.zeros, group, row, 1u);
            for r in 0..4 { blocks[r].zero = zeros[r]; }
        }
    }
    return blocks;
}

const HAS_LEAST = FORMAT == Q4_K || FORMAT == Q5_K;
const HAS_ZEROS = HAS_GROUPS != 0u && !HAS_LEAST && FORMAT != Q6_K && FORMAT != NVFP4 && FORMAT != FP8;

fn scales_of(block: Block, half: u32) -> Scales {
    let bytes = (vec2u(block.own) >> vec2u(0u, 8u)) & vec2u(255u);
    let of_half = select(bytes.x, bytes.y, half == 1u);
    if FORMAT == MXFP4 {
        let power = bitcast<f32>(select(bytes.x << 23u, 1u << 22u, bytes.x == 0u));
        return Scales(0.0, select(power, not_a_number(), bytes.x == 255u), 0.0);
    }
    if HAS_GROUPS == 0u { return Scales(f32(1u << (BITS - 1u)), widen(block.own, false), 0.0); }
    let scale = bitcast<f32>(block.of_group);
    if HAS_LEAST {
        let both = unpack2x16float(block.of_group) * vec2f(bytes);
        return Scales(0.0, both.x, both.y);
    }
    if FORMAT == Q6_K { return Scales(32.0, scale * f32(bitcast<i32>(of_half << 24u) >> 24u), 0.0); }
    if FORMAT == NVFP4 { return Scales(0.0, widen_f8(of_half) * scale, 0.0); }
    if FORMAT == FP8 { return Scales(0.0, scale, 0.0); }
    return Scales(f32(block.zero & 255u), scale, 0.0);
}

fn widen_f8s(word: u32) -> vec4f {
    return vec4f(widen_f8(word), widen_f8(word >> 8u), widen_f8(word >> 16u), widen_f8(word >> 24u));
}

// An index that is no constant would take the block out of registers.
fn code_word(block: Block, index: u32) -> u32 {
    var word = 0u;
    for i in 0..BITS { word = select(word, block.codes[i], index == i); }
    return word;
}

// The levels of four columns, less `zero`.
fn levels_of(block: Block, quad: u32, zero: f32) -> vec4f {
    var bytes = code_word(block, quad);
    if BITS < 8u { bytes = (code_word(block, quad % 4u) >> (quad / 4u * 4u)) & 0x0f0f0f0fu; }
    if BITS == 5u || BITS == 6u {
        let place = quad * (BITS - 4u);
        bytes |= (code_word(block, 4u + place / 8u) >> (place % 8u) << 4u) & (((1u << BITS) - 16u) * 0x01010101u);
    }
    if FORMAT == FP8 { return widen_f8s(bytes); }
    // As E4M3, these bits are worth a 64th of their E2M1.
    if FORMAT == MXFP4 || FORMAT == NVFP4 {
        return 64.0 * widen_f8s(((bytes & 0x08080808u) << 4u) | ((bytes & 0x07070707u) << 2u));
    }
    // Converting integers is slow. So each byte becomes the units of a float that is 2²³ or 2¹⁵ more.
    let masked = vec2u(bytes, bytes >> 16u).xxyy & vec2u(0xffu, 0xff00u).xyxy;
    let biased = bitcast<vec4f>(masked | (vec2u(0x4b000000u, 0x47000000u) | vec2u(args.zero)).xyxy);
    return biased - vec2f(opaque(0x1p23f + zero), opaque(0x1p15f + zero)).xyxy;
}
