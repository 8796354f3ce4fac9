// The activations, each as its value and its slope. None overflows on the way, and NaN stays NaN.

const SILU = 1u;
const GELU = 2u;
const GELU_TANH = 3u;
const RELU = 4u;
const SIGMOID = 5u;
const TANH = 6u;

fn sigmoid(x: f32) -> vec2f {
    let small = exponential(-abs(x));
    let large = 1.0 / (1.0 + small);
    return vec2f(select(small * large, large, x >= 0.0), small * large * large);
}

fn tanh_and_slope(x: f32) -> vec2f { return vec2f(hyperbolic_tangent(x), 4.0 * sigmoid(2.0 * x).y); }

// Φ(−|x|) / exp(−x² / 2), by a least-squares fit of its relative error in t.
fn normal_tail(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.3535533906 * abs(x));
    let high = 0.187942587 + t * (-0.303907500 + t * (0.188206465 + t * (-0.049193904 + t * 0.003617441)));
    let fit = 0.141034560 + t * (0.141373146 + t * (0.119880342 + t * (0.109665909 + t * (-0.038619096 + t * high))));
    return t * fit;
}

fn activate(x: f32) -> vec2f {
    if ACTIVATION == SILU {
        let s = sigmoid(x);
        return vec2f(x * s.x, s.x + x * s.y);
    } else if ACTIVATION == GELU {
        let bell = exponential(-0.5 * x * x);
        let tail = bell * normal_tail(x);
        let below = select(1.0 - tail, tail, x < 0.0);
        return vec2f(x * below, below + x * 0.3989422804 * bell);
    } else if ACTIVATION == GELU_TANH {
        // (1 + tanh u) / 2 is sigmoid(2u), which is 0 or 1 long before |x| reaches 20.
        let near = clamp_magnitude(x, 20.0);
        let s = sigmoid(near * (1.5957691216 + 0.0713548163 * near * near));
        return vec2f(x * s.x, s.x + near * s.y * (1.5957691216 + 3.0 * 0.0713548163 * near * near));
    } else if ACTIVATION == RELU {
        return select(vec2f(), vec2f(x, 1.0), x > 0.0 || is_nan(x));
    } else if ACTIVATION == SIGMOID {
        return sigmoid(x);
    } else if ACTIVATION == TANH {
        return tanh_and_slope(x);
    }
    return vec2f(x, 1.0);
}

// The values, and then the slopes.
fn activate2(x: vec2f) -> mat2x2f { return transpose(mat2x2f(activate(x.x), activate(x.y))); }
