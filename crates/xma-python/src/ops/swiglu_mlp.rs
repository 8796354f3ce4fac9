//! Without `w2`, the first weight, its bias and their gradients are packed: the gate's half, then the other.

use xma::{Error, View};

use super::prelude::*;

/// Both of a pair, or the halves of the first.
macro_rules! unpacked {
    ($first:expr, $second:expr, $is_packed:expr) => {
        match $first {
            Some(both) if $is_packed => {
                let half = both.shape().first().map_or(0, |rows| rows / 2);
                Some(both.split(0, half)?).unzip()
            }
            first => (first, $second),
        }
    };
}

fn op<'a>(x: View<'a>, w1: View<'a>, w2: Option<View<'a>>, w3: View<'a>) -> Result<ops::SwigluMlp<'a>> {
    let (w1, w2) = match (w2, w1.shape()) {
        (Some(w2), _) => (w1, w2),
        (None, &[rows, _]) if rows % 2 == 0 => w1.split(0, rows / 2)?,
        (None, shape) => {
            let expected = "[2 * inner, width], since `w2` is None";
            return Err(Error::invalid_argument("swiglu_mlp", "w1", format!("shape {shape:?}"), expected));
        }
    };
    Ok(ops::SwigluMlp::new(x, w1, w2, w3))
}

passes! {
    fn swiglu_mlp(x: Tensor, w1: Tensor, b1: Optional, w2: Optional, b2: Optional, w3: Tensor, b3: Optional)
        -> (y: Tensor, hidden: Optional)
    with (activation: String, allow_tf32: bool) as "swiglu_mlp", |stream| {
        let (b1, b2) = unpacked!(b1, b2, w2.is_none());
        let op = op(x, w1, w2, w3)?.b1(b1).b2(b2).b3(b3).activation(activation.parse()?);
        op.allow_tf32(allow_tf32).forward(y).hidden(hidden).run(stream)
    }

    fn swiglu_mlp_backward(x: Tensor, w1: Tensor, w2: Optional, w3: Tensor, hidden: Tensor, dy: Tensor)
        -> (dx: Optional, dw12: Optional, db1: Optional, db2: Optional, dw3: Optional, db3: Optional)
    with (activation: String, allow_tf32: bool) as "swiglu_mlp", |stream| {
        let ((dw1, dw2), (db1, db2)) = (unpacked!(dw12, None, true), unpacked!(db1, db2, w2.is_none()));
        let (op, set) = (op(x, w1, w2, w3)?.activation(activation.parse()?).allow_tf32(allow_tf32), Write::Set);
        let backward = op.backward(dy, hidden).dx(dx, set).dw1(dw1, set).dw2(dw2, set).dw3(dw3, set);
        backward.db1(db1, set).db2(db2, set).db3(db3, set).run(stream)
    }
}
