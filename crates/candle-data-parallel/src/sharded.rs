//! A tensor whose pieces stay on their devices between calls.

use std::sync::Arc;

use candle_core::{Device, Tensor};
use runtime::{Route, bind, empty};

use crate::axis::Axis;
use crate::error::{Result, invalid};
use crate::split::Split;

/// What a [`Keep`](crate::Keep) output becomes: one piece on each replica, without gradient. As an
/// input it gives each replica its own piece back, in a call that is split the same way.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use candle_data_parallel::{DataParallel, Keep, Sharded, devices};
///
/// let dp = DataParallel::new((), devices::cpu(2), 0)?;
/// let x = Tensor::new(&[1f32, 2., 3.], &Device::Cpu)?;
/// let mut total = None::<Sharded>;
/// for _ in 0..2 {
///     total = Some(dp.infer((&x, &total), |_, (x, total)| Ok(Keep(total.map_or(Ok(x.clone()), |t| t + &x)?)))?);
/// }
/// assert_eq!(total.unwrap().gather(0)?.to_vec1::<f32>()?, [2., 4., 6.]);
/// # Ok::<(), candle_data_parallel::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Sharded {
    pub(crate) pieces: Arc<[Tensor]>,
    /// Unknown after [`gather`](crate::gather()).
    pub(crate) split: Option<Split>,
    pub(crate) primary: Device,
    pub(crate) route: Route,
}

impl Sharded {
    /// The pieces joined along `dim`, on the primary.
    pub fn gather(&self, dim: usize) -> Result<Tensor> {
        let axis = Axis::Dim(dim);
        let first = &self.pieces[0];
        let fits = |piece: &Tensor| {
            dim < piece.rank()
                && axis.shape_with(piece, 0) == axis.shape_with(first, 0)
                && piece.dtype() == first.dtype()
        };
        if !self.pieces.iter().all(fits) {
            let shapes: Vec<_> = self.pieces.iter().map(Tensor::dims).collect();
            invalid!(
                "cannot join pieces of shapes {shapes:?} along `dim` {dim}: pass the dimension that holds the rows"
            );
        }
        let _context = bind(&self.primary);
        let rows = self.pieces.iter().map(|piece| axis.rows_of(piece)).sum();
        let whole = empty(axis.shape_with(first, rows), first.dtype(), &self.primary)?;
        let starts = self.pieces.iter().scan(0, |end, piece| Some(std::mem::replace(end, *end + axis.rows_of(piece))));
        axis.paste(&whole, starts.zip(self.pieces.iter()), self.route)?;
        Ok(whole)
    }
}
