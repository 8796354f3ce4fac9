// What every recurrence shares: its sequences, and tensors with a row for each token and head.
#pragma once
#include "tile/memory.cuh"

namespace xma {

// Tokens `start` to `start + length` of entry `batch`. `token` counts from the start of the whole batch.
struct Sequence {
    i64 batch, start, length, token;
};

// A caller's `count` offsets of runs of at most `longest`, among `tokens`.
struct GivenOffsets {
    Indices given;
    i64 count, tokens, longest;
    FaultFlag fault;

    DEVICE bool is_bad_run(i64 start, i64 end) const {
        return end > tokens || end < start || (u64)end - start > longest;
    }
    DEVICE bool is_bad(i64 i) const { return i == 0 ? given[0] != 0 : is_bad_run(given[i - 1], given[i]); }
};

struct Sequences {
    // As `check_offsets` left them, or null if each entry of the batch is one sequence.
    const i64* offsets;
    i64 count, length;

    DEVICE Sequence operator[](i64 index) const {
        if (!offsets) return {index, 0, length, index * length};
        return {0, offsets[index], offsets[index + 1] - offsets[index], offsets[index]};
    }

    // The sequence that a token of the whole batch belongs to, or -1 past the last offset.
    DEVICE i64 sequence_of(i64 token) const {
        if (!offsets) return divide(token, length);
        return token < offsets[count] ? entry_at(token, count, [&](i64 index) { return offsets[index]; }) : -1;
    }
};

// One of `count` even shares of each sequence's steps.
struct Segment {
    static constexpr int GRAIN = 16;
    i64 index, count;
    // From the buffer of the even segments to that of the odd ones, in tokens.
    i64 odd_start;

    DEVICE i64 boundary(const Sequence& s, i64 at) const {
        return lesser(s.length, divide(ceil_div<i64>(s.length, GRAIN) * at, count) * GRAIN);
    }
    DEVICE i64 first(const Sequence& s) const { return boundary(s, index); }
    DEVICE i64 end(const Sequence& s) const { return boundary(s, index + 1); }

    // Where sequence number `place` starts in a buffer that holds only this segment of each.
    DEVICE i64 start_in_buffer(const Sequence& s, i64 place) const {
        return divide(s.token, count) + 2 * GRAIN * place;
    }
    DEVICE i64 buffer_start() const { return index % 2 * odd_start; }

    // The whole sequence, as if it lay there.
    DEVICE Sequence in_buffer(const Sequence& s, i64 place) const {
        return {0, count == 1 ? s.token : buffer_start() + start_in_buffer(s, place) - first(s), s.length, s.token};
    }
};

// [batch, token, head, dense row]. `readers` heads share each entry.
struct Tokens {
    AnyFloats data;
    i64 batch_stride, token_stride, head_stride, readers;
    Divisor by_readers;

    DEVICE i64 index(const Sequence& s, i64 head) const {
        return s.batch * batch_stride + s.start * token_stride + by_readers.quotient(head) * head_stride;
    }
    // For steps within a chunk. REGULAR promises that 32 bits hold their offsets.
    DEVICE Choice<REGULAR, int, i64>::Type step() const { return token_stride; }
    template <class T> DEVICE T* first(const Sequence& s, i64 head) const { return (T*)data.address + index(s, head); }
};

}  // namespace xma
