// What every recurrence shares: its sequences, and tensors with a row for each token and head. Mirrors src/sequences.rs.
#pragma once
#include "memory.cuh"

namespace xma {

// Tokens `start` to `start + length` of entry `batch`. `token` counts from the start of the whole batch.
struct Sequence { i64 batch, start, length, token; };

struct Sequences {
    // As `check_offsets` left them, or null if each entry of the batch is one sequence.
    const i64* offsets;
    i64 count, length;

    DEVICE Sequence operator[](i64 index) const {
        if (!offsets) return {index, 0, length, index * length};
        return {0, offsets[index], offsets[index + 1] - offsets[index], offsets[index]};
    }

    // The sequence that a token of the whole batch belongs to, or -1 past the last offset.
    DEVICE i64 owner(i64 token) const {
        if (!offsets) return divide(token, length);
        return token < offsets[count] ? entry_at(token, count, [&](i64 index) { return offsets[index]; }) : -1;
    }
};

// [batch, token, head, dense row]. `readers` heads share each entry.
struct Tokens {
    AnyFloats data;
    i64 batch_stride, token_stride, head_stride, readers;

    DEVICE i64 index(const Sequence& s, i64 head) const {
        return s.batch * batch_stride + s.start * token_stride + divide(head, readers) * head_stride;
    }
    template <class T> DEVICE T* first(const Sequence& s, i64 head) const { return (T*)data.address + index(s, head); }
};

}  // namespace xma
