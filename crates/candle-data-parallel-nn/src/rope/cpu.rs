use candle_core::{Result, Tensor};

use super::Layout;
use crate::kernel::{Float, ReadGuard, from_rows, rows_of, widened};

/// Turns each pair by its angle times `direction`, which is 1 or -1.
pub(super) fn rotate<A: Float>(
    layout: Layout,
    x: &Tensor,
    cos: &Tensor,
    sin: &Tensor,
    direction: f64,
) -> Result<Tensor> {
    let (_, width) = rows_of(x)?;
    let half = width / 2;
    let wide = [widened::<A>(x)?, widened::<A>(cos)?, widened::<A>(sin)?];
    let guards = wide.each_ref().map(ReadGuard::of);
    let [values, cos, sin] = [guards[0].values::<A>()?, guards[1].values()?, guards[2].values()?];
    let direction = A::from_f64(direction);
    from_rows(x.shape(), x.dtype(), |row, out: &mut [A]| {
        let x = &values[row * width..][..width];
        let angles = (row / layout.rows_per_table * layout.tokens + row / layout.rows_per_token % layout.tokens) * half;
        for pair in 0..half {
            let (first, second) = if layout.is_interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + half) };
            let cos = cos[angles + pair];
            let sin = sin[angles + pair] * direction;
            out[first] = x[first] * cos - x[second] * sin;
            out[second] = x[first] * sin + x[second] * cos;
        }
    })
}
