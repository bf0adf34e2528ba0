//! Pooling and upsampling of `[batch, channels, height, width]`, as PyTorch's.
//!
//! `Tensor`'s own methods have a wrong backward. These pick each window's elements by index, one dimension at
//! a time, and candle's backward of that is right.

use candle_core::{DType, Result, Tensor, bail};
use runtime::kernel::arithmetic_dtype;

use crate::kernel::check_float;

#[derive(Clone, Copy)]
struct Window {
    kernel: usize,
    stride: usize,
    padding: usize,
}

impl Window {
    fn checked(self, name: &str, x: &Tensor) -> Result<Self> {
        check_float(name, x)?;
        let (_, _, height, width) = x.dims4()?;
        let Self { kernel, stride, padding } = self;
        if kernel == 0 || stride == 0 || padding > kernel / 2 {
            bail!(
                "{name} got `kernel` {kernel}, `stride` {stride} and `padding` {padding}: the first two must be above 0, and the padding at most half the kernel"
            );
        }
        if height.min(width) == 0 || height.min(width) < kernel - 2 * padding {
            bail!("{name}'s `kernel` {kernel} does not fit an image of {height} x {width} with `padding` {padding}");
        }
        Ok(self)
    }

    /// `x` with `dim` replaced by its windows and their elements. Padding repeats the edge.
    fn unfold(self, x: &Tensor, dim: usize) -> Result<Tensor> {
        let len = x.dim(dim)?;
        let windows = (len + 2 * self.padding - self.kernel) / self.stride + 1;
        let place = |index: usize| {
            (index / self.kernel * self.stride + index % self.kernel).saturating_sub(self.padding).min(len - 1)
        };
        let places = Tensor::from_iter((0..windows * self.kernel).map(|index| place(index) as u32), x.device())?;
        let shape = [&x.dims()[..dim], &[windows, self.kernel], &x.dims()[dim + 1..]].concat();
        x.contiguous()?.index_select(&places, dim)?.reshape(shape)
    }
}

/// The largest value of each window. Of equal ones, the first gets the gradient.
pub fn max_pool2d(x: &Tensor, kernel: usize, stride: usize, padding: usize) -> Result<Tensor> {
    let window = Window { kernel, stride, padding }.checked("max_pool2d", x)?;
    [3, 2].into_iter().try_fold(x.clone(), |x, dim| {
        let windows = window.unfold(&x, dim)?;
        let values = windows.detach();
        // A NaN goes ahead of the largest value, and an earlier element ahead of a later one.
        let rank = (values.broadcast_eq(&values.max_keepdim(dim + 1)?)? + values.ne(&values)?.affine(2.0, 0.0)?)?
            .to_dtype(DType::F32)?;
        let mut shape = [1; 5];
        shape[dim + 1] = kernel;
        let lateness = (Tensor::arange(0f32, kernel as f32, x.device())?.reshape(&shape)? / kernel as f64)?;
        windows.gather(&rank.broadcast_sub(&lateness)?.argmax_keepdim(dim + 1)?, dim + 1)?.squeeze(dim + 1)
    })
}

/// The mean of each window, in which padding counts as zeros.
pub fn avg_pool2d(x: &Tensor, kernel: usize, stride: usize, padding: usize) -> Result<Tensor> {
    let window = Window { padding: 0, ..Window { kernel, stride, padding }.checked("avg_pool2d", x)? };
    let along = |x: Tensor, dim| window.unfold(&x.pad_with_zeros(dim, padding, padding)?, dim)?.mean(dim + 1);
    [3, 2].into_iter().try_fold(x.to_dtype(arithmetic_dtype(x.dtype()))?, along)?.to_dtype(x.dtype())
}

/// Resizes to `height` by `width`, where output `i` of `n` is input `i * size / n`, rounded down.
pub fn upsample_nearest2d(x: &Tensor, height: usize, width: usize) -> Result<Tensor> {
    let (_, _, rows, columns) = x.dims4()?;
    if [rows, columns, height, width].iter().any(|size| !(1..=1 << 20).contains(size)) {
        bail!(
            "upsample_nearest2d cannot resize {rows} x {columns} to {height} x {width}: sizes must be from 1 to 1048576"
        );
    }
    [(2, rows, height), (3, columns, width)].into_iter().try_fold(x.contiguous()?, |x, (dim, from, to)| {
        x.index_select(&Tensor::from_iter((0..to).map(|index| (index * from / to) as u32), x.device())?, dim)
    })
}
