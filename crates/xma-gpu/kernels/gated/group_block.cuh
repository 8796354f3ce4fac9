// The shared memory of each kernel of group.cuh after the first, with the code that runs in it.
#pragma once
#include "gated/group_keys.cuh"
#include "gated/group_states.cuh"
#include "gated/group_values.cuh"

namespace xma {

template <int KIND, int DEPTH, int STAGES>
using GroupBlock =
    typename Choice<KIND == GROUP_STATES, GroupStates<DEPTH, STAGES>,
                    typename Choice<KIND == GROUP_KEYS, GroupKeys<DEPTH, STAGES>, GroupValues<DEPTH>>::Type>::Type;

}  // namespace xma
