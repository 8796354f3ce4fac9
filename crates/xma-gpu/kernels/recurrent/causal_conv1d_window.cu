// The convolution of a small width, in one pass over memory each way. A thread takes N channels of a run of tokens, and
// slides a window of the last WIDTH inputs along them in registers.
#include "recurrent/causal_conv1d.cuh"

namespace xma {

// Tokens whose loads are in flight together.
constexpr int BATCH = REGULAR ? 8 : 1;

// The last WIDTH values, oldest first.
template <int N, int WIDTH> struct Window {
    Floats<N> v[WIDTH];

    DEVICE void push(const Floats<N>& newest) {
        UNROLL
        for (int j = 0; j + 1 < WIDTH; j++) {
            v[j] = v[j + 1];
        }
        v[WIDTH - 1] = newest;
    }

    DEVICE Floats<N> convolved(const Window& taps, Floats<N> sum) const {
        UNROLL
        for (int j = 0; j < WIDTH; j++) {
            add_product(sum, taps.v[j], v[j]);
        }
        return sum;
    }

    // A weight and a state have COUNT neighbours in memory for each channel, so a thread's come as whole packs of
    // PIECE. They are the window's newest values.
    template <int COUNT, int PIECE = N, class PackAt> static DEVICE Window of_packs(PackAt pack_at) {
        Window window = {};
        UNROLL
        for (int first = 0; first < COUNT * N; first += PIECE) {
            const Floats<PIECE> pack = pack_at(first / PIECE);
            UNROLL
            for (int i = 0; i < PIECE; i++) {
                window.v[WIDTH - COUNT + (first + i) % COUNT].v[(first + i) / COUNT] = pack.v[i];
            }
        }
        return window;
    }

    // The reverse of that.
    template <int COUNT, int PIECE> DEVICE Floats<PIECE> pack_at(int index) const {
        Floats<PIECE> pack;
        UNROLL
        for (int i = 0; i < PIECE; i++) {
            pack.v[i] = v[WIDTH - COUNT + (index * PIECE + i) % COUNT].v[(index * PIECE + i) / COUNT];
        }
        return pack;
    }

    static DEVICE Window of_taps(const ConvolutionArguments& a, i64 channel, i64 left) {
        return of_packs<WIDTH>(
            [&](int index) { return a.given_weight.load<N>(channel * WIDTH + index * N, left * WIDTH - index * N); });
    }

    template <class T> static DEVICE Window before(const Channels<N, T>& c, i64 t) {
        Window inputs = {};
        UNROLL
        for (int j = 1; j < WIDTH; j++) {
            inputs.v[j] = c.input(t - WIDTH + j);
        }
        return inputs;
    }
};

template <int N, int WIDTH, int ACTIVATION, class T> KERNEL void convolution_window(const ConvolutionArguments& a) {
    using Values = Window<N, WIDTH>;
    for_each_pack<N>(Extent{ceil_div(a.tokens, a.run_length), a.channels}, [&](i64 run, i64 channel, i64 left) {
        const Values taps = Values::of_taps(a, channel, left);
        for_each_share<N, T>(a, run, channel, [&](const Channels<N, T>& c, i64 first, i64 end) {
            const Floats<N> bias = c.bias();
            Values inputs = Values::before(c, first);
            const T* x = c.at(a.x, first);
            T* y = c.at(a.y, first);
            NO_UNROLL
            for (int count = end - first; count > 0; count -= BATCH) {
                Pack<T, N> loaded[BATCH] = {};
                UNROLL
                for (int i = 0; i < BATCH; i++) {
                    if (i < count) loaded[i] = load<N>(x + i * a.x.step(), left);
                }
                UNROLL
                for (int i = 0; i < BATCH; i++) {
                    inputs.push(widen(loaded[i]));
                    const Floats<N> result = activated<ACTIVATION>(inputs.convolved(taps, bias));
                    if (i < count) store_floats(y + i * a.y.step(), result, left);
                }
                x += BATCH * a.x.token_stride;
                y += BATCH * a.y.token_stride;
            }
        });
    });
}

// Sets dx, and the run's parts if there is room for them. dx lags WIDTH − 1 tokens behind the slopes, so a thread also
// works out that many of the next run's.
template <int N, int WIDTH, int ACTIVATION, class T>
KERNEL void convolution_window_backward(const ConvolutionArguments& a) {
    using Values = Window<N, WIDTH>;
    constexpr int LAG = WIDTH - 1;
    for_each_pack<N>(Extent{ceil_div(a.tokens, a.run_length), a.channels}, [&](i64 run, i64 channel, i64 left) {
        const Values taps = Values::of_taps(a, channel, left);
        Values dtaps = {};
        Floats<N> dbias = {};
        for_each_share<N, T>(a, run, channel, [&](const Channels<N, T>& c, i64 first, i64 end) {
            const Floats<N> bias = c.bias();
            Values inputs = Values::before(c, first);
            Values slopes = {};
            // From the share's first token: those that are its own, those that it reads, and the first in the final
            // state.
            const int own = end - first;
            const int read = lesser<i64>(own + LAG, c.s.length - first);
            const int first_kept = a.dfinal_state.address ? lesser<i64>(own, c.s.length - LAG - first) : own;
            const T* x = c.at(a.x, first);
            const T* dy = c.at(a.y, first);
            T* dx = c.at(a.dx, first - LAG);
            const auto input_gradient = [&](Floats<N> sum) {
                UNROLL
                for (int j = 0; j < WIDTH; j++) {
                    add_product(sum, taps.v[LAG - j], slopes.v[j]);
                }
                return sum;
            };
            const auto advance = [&](int t, const Pack<T, N>& input, const Pack<T, N>& gradient) {
                inputs.push(widen(input));
                const Floats<N> slope = slopes_of<ACTIVATION>(inputs.convolved(taps, bias), widen(gradient));
                slopes.push(t < read ? slope : Floats<N>{});
                if (t >= own) return;
                UNROLL
                for (int j = 0; j < WIDTH; j++) {
                    add_product(dtaps.v[j], slope, inputs.v[j]);
                }
                UNROLL
                for (int i = 0; i < N; i++) {
                    dbias.v[i] += slope.v[i];
                }
            };

            // Whole batches go first. The rest, and what the final state adds to, go a token at a time.
            int t = 0;
            NO_UNROLL
            for (; BATCH > 1 && t + BATCH <= lesser(own, first_kept + LAG); t += BATCH) {
                Pack<T, N> loaded[2][BATCH];
                UNROLL
                for (int i = 0; i < BATCH; i++) {
                    loaded[0][i] = load<N>(x + (t + i) * a.x.step(), left);
                    loaded[1][i] = load<N>(dy + (t + i) * a.y.step(), left);
                }
                UNROLL
                for (int i = 0; i < BATCH; i++) {
                    advance(-1, loaded[0][i], loaded[1][i]);
                    if (t + i >= LAG) store_floats(dx + (t + i) * a.dx.step(), input_gradient({}), left);
                }
            }
            NO_UNROLL
            for (; t < own + LAG; t++) {
                const auto at = [&](const T* row) { return t < read ? load<N>(row, left) : Pack<T, N>{}; };
                advance(t, at(x + t * a.x.token_stride), at(dy + t * a.y.token_stride));
                if (t < LAG) continue;
                store_floats(dx + t * a.dx.token_stride, input_gradient(c.passed_back(first + t - LAG)), left);
            }
        });
        if (!a.parts) return;
        UNROLL
        for (int j = 0; j <= WIDTH; j++) {
            store_floats(a.parts + (run * (WIDTH + 1) + j) * a.channels + channel,
                         j < WIDTH ? dtaps.v[j % WIDTH] : dbias, left);
        }
    });
}

// A thread's N channels of a weight or a state, as they are stored. Where it can, it moves 16 bytes at a time: smaller
// pieces of its run would each take a trip through the caches for part of a sector.
template <int N, int COUNT, class E> struct StoredWindow {
    static constexpr int JOINED = sizeof(E) == 2 && COUNT % 2 == 0 ? 2 : 1;
    static constexpr int PIECE = JOINED * N;
    Pack<E, PIECE> pieces[COUNT / JOINED];

    // `left` is the number of channels that exist.
    DEVICE void fetch(const E* at, i64 left) {
        UNROLL
        for (int i = 0; i < COUNT / JOINED; i++) {
            pieces[i] = load<PIECE>(at + i * PIECE, left * COUNT - i * PIECE);
        }
    }

    template <int WIDTH> DEVICE Window<N, WIDTH> widened() const {
        return Window<N, WIDTH>::template of_packs<COUNT, PIECE>([&](int i) { return widen(pieces[i]); });
    }

    template <int WIDTH> static DEVICE void write(E* at, const Window<N, WIDTH>& window, i64 left) {
        UNROLL
        for (int i = 0; i < COUNT / JOINED; i++) {
            store_floats(at + i * PIECE, window.template pack_at<COUNT, PIECE>(i), left * COUNT - i * PIECE);
        }
    }
};

// The step for a pool whose slots are dense, and keep WIDTH inputs or one fewer. S is its dtype, W the weight's,
// and B the bias's.
template <int N, int WIDTH, int KEPT, int ACTIVATION, bool INDEXED, class S, class W, class B, class T>
KERNEL void convolution_window_step(const ConvolutionStepArguments& step) {
    using Values = Window<N, WIDTH>;
    const ConvolutionArguments& a = step.scan;
    let_later_kernels_start();
    await_earlier_kernels();
    const StepIndex packs = ceil_div<StepIndex>(a.channels, N);
    for_each_step_item<THREADS>(a.sequences.count * packs, thread(), [&](StepIndex item) {
        const u32 entry = step.by_packs.quotient(item);
        const StepIndex channel = (item - entry * packs) * N;
        const i64 left = a.channels - channel;
        const StoredSlot stored_slot = step.slots.fetch<INDEXED>(entry);
        const T* x = step_token<T>(a.x, entry, 0, 0) + channel;
        Pack<T, N> next = load<N>(x, left);
        StoredWindow<N, WIDTH, W> weights;
        weights.fetch((const W*)a.given_weight.address + channel * WIDTH, left);
        const Slot slot = step.slots.find<INDEXED>(stored_slot, entry);
        S* state = (S*)a.state.address + slot.index * step.slot_stride + channel * KEPT;
        StoredWindow<N, KEPT, S> kept = {};
        if (slot.is_read) kept.fetch(state, left);
        Floats<N> bias = {};
        if constexpr (present<B>) bias = load_floats<N>((const B*)a.bias.address + channel, left);

        const Values taps = weights.template widened<WIDTH>();
        Values inputs = kept.template widened<WIDTH>();
        T* y = step_token<T>(a.y, entry, 0, 0) + channel;
        NO_UNROLL
        for (u32 count = a.sequences.length;; y += a.y.token_stride) {
            inputs.push(widen(next));
            x += a.x.token_stride;
            if (count > 1) next = load<N>(x, left);
            const Floats<N> result = activated<ACTIVATION>(inputs.convolved(taps, bias));
            store_floats(y, slot.is_written ? result : Floats<N>{}, left);
            if (--count == 0) break;
        }
        if (slot.is_written) kept.write(state, inputs, left);
        step.slots.report(slot);
    });
}

}  // namespace xma

#include "platform/entry.cuh"
