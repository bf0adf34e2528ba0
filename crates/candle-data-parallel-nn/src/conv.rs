//! Convolutions.
//!
//! candle's gradients of these are wrong or fail for many shapes. Here all four are made of three products on
//! contiguous images, for which candle's forward is right. A 1-D signal is an image of one row.

use candle_core::conv::CudnnFwdAlgo;
use candle_core::{Module, Result, Tensor, bail};
use candle_nn::VarBuilder;
pub use candle_nn::conv::{Conv1dConfig, Conv2dConfig, ConvTranspose1dConfig, ConvTranspose2dConfig};

use crate::graph::{any_tracked, attach, if_tracked};
use crate::kernel::{check_device, check_float, packed};

/// How a kernel moves over a large image to give a small one.
#[derive(Clone, Copy)]
struct Geometry {
    /// Along the height and the width.
    padding: [usize; 2],
    stride: usize,
    dilation: usize,
    algorithm: Option<CudnnFwdAlgo>,
}

fn size_of_image(x: &Tensor) -> [usize; 2] {
    [x.dims()[2], x.dims()[3]]
}

/// `size` rows and columns from `start` on, with zeros where `x` ends before that.
fn crop(x: Tensor, start: [usize; 2], size: [usize; 2]) -> Result<Tensor> {
    (0..2)
        .try_fold(x, |x, axis| {
            let missing = (start[axis] + size[axis]).saturating_sub(x.dim(2 + axis)?);
            x.pad_with_zeros(2 + axis, 0, missing)?.narrow(2 + axis, start[axis], size[axis])
        })?
        .contiguous()
}

impl Geometry {
    fn correlate(self, large: &Tensor, kernel: &Tensor, stride: usize, dilation: usize) -> Result<Tensor> {
        // candle has one padding for both directions.
        let [height, width] = self.padding;
        let large = packed(&large.detach().pad_with_zeros(3, width - height, width - height)?)?;
        large.conv2d_with_algo(&packed(kernel)?, height, stride, dilation, 1, self.algorithm)
    }

    fn shrink(self, large: &Tensor, kernel: &Tensor) -> Result<Tensor> {
        self.correlate(large, kernel, self.stride, self.dilation)
    }

    /// The transpose of [`shrink`](Self::shrink), to a large image of this `size`.
    fn spread(self, small: &Tensor, kernel: &Tensor, size: [usize; 2]) -> Result<Tensor> {
        crop(packed(small)?.conv_transpose2d(&packed(kernel)?, 0, 0, self.stride, self.dilation)?, self.padding, size)
    }

    /// The gradient of a kernel like `kernel`, from one image and the gradient of the other.
    fn kernel_gradient(self, large: &Tensor, small: &Tensor, kernel: &Tensor) -> Result<Tensor> {
        let plain = Self { algorithm: None, ..self };
        let sums = plain.correlate(&large.transpose(0, 1)?, &small.transpose(0, 1)?, self.dilation, self.stride)?;
        crop(sums.transpose(0, 1)?, [0, 0], size_of_image(kernel))
    }

    /// How far the kernel reaches along each axis.
    fn reach(self, kernel: &Tensor) -> [usize; 2] {
        size_of_image(kernel).map(|size| self.dilation * (size - 1) + 1)
    }

    fn convolve(self, x: &Tensor, kernel: &Tensor) -> Result<Tensor> {
        if (0..2).any(|axis| size_of_image(x)[axis] + 2 * self.padding[axis] < self.reach(kernel)[axis]) {
            bail!(
                "a convolution's kernel of {:?} does not fit its input of {:?}: pad the input",
                kernel.dims(),
                x.dims()
            );
        }
        attach("convolution", self.shrink(x, kernel)?, [x, kernel], move |[x, kernel], _, gradient| {
            let of_x = if_tracked(x, || self.spread(gradient, kernel, size_of_image(x)))?;
            Ok([of_x, if_tracked(kernel, || self.kernel_gradient(x, gradient, kernel))?])
        })
    }

    fn convolve_transposed(self, x: &Tensor, kernel: &Tensor, output_padding: [usize; 2]) -> Result<Tensor> {
        let full =
            |axis: usize| (size_of_image(x)[axis] - 1) * self.stride + self.reach(kernel)[axis] + output_padding[axis];
        let size = [0, 1].map(|axis| full(axis).saturating_sub(2 * self.padding[axis]));
        if size.contains(&0) {
            bail!("a transposed convolution's padding leaves nothing of its input of {:?}", x.dims());
        }
        attach("transposed convolution", self.spread(x, kernel, size)?, [x, kernel], move |[x, kernel], _, gradient| {
            let of_x = if_tracked(x, || crop(self.shrink(gradient, kernel)?, [0, 0], size_of_image(x)))?;
            Ok([of_x, if_tracked(kernel, || self.kernel_gradient(gradient, x, kernel))?])
        })
    }

    /// A whole layer on images. It is transposed if it has an `output_padding`.
    fn layer(self, x: &Tensor, kernel: &Tensor, groups: usize, output_padding: Option<[usize; 2]>) -> Result<Tensor> {
        check_float("a convolution", x)?;
        check_device("a convolution", x, [kernel])?;
        let (_, channels, _, _) = x.dims4()?;
        let (first, second, _, _) = kernel.dims4()?;
        if [self.stride, self.dilation, groups, x.elem_count(), kernel.elem_count()].contains(&0) {
            bail!(
                "a convolution needs a `stride`, `dilation` and `groups` above 0, and an input and a kernel that are not empty"
            );
        }
        if first % groups != 0 || channels != if output_padding.is_some() { first } else { second * groups } {
            bail!(
                "shape mismatch in a convolution: an input of {channels} channels, a kernel of {:?} and {groups} groups",
                kernel.dims()
            );
        }
        let one = |x: &Tensor, kernel: &Tensor| match output_padding {
            None => self.convolve(x, kernel),
            Some(output_padding) => self.convolve_transposed(x, kernel, output_padding),
        };
        let parts = x.chunk(groups, 1)?.into_iter().zip(kernel.chunk(groups, 0)?).map(|(x, kernel)| one(&x, &kernel));
        Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 1)
    }

    /// As [`layer`](Self::layer), on `[batch, channels, length]`.
    fn layer_1d(self, x: &Tensor, kernel: &Tensor, groups: usize, output_padding: Option<usize>) -> Result<Tensor> {
        x.dims3()?;
        self.layer(&x.unsqueeze(2)?, &kernel.unsqueeze(2)?, groups, output_padding.map(|width| [0, width]))?.squeeze(2)
    }
}

fn add_bias(y: Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let Some(bias) = bias else { return Ok(y) };
    let mut shape = vec![1; y.rank()];
    shape[1] = bias.dims1()?;
    y.broadcast_add(&bias.reshape(shape)?)
}

macro_rules! convolution {
    ($(#[$doc:meta])* $name:ident, $config:ident, $build:ident, $build_no_bias:ident, |$x:ident, $kernel:ident, $settings:ident| $product:expr) => {
        crate::wrapper! { $(#[$doc])* $name }

        impl $name {
            /// A layer with this kernel and bias.
            pub fn new(weight: Tensor, bias: Option<Tensor>, config: $config) -> Self {
                Self(candle_nn::$name::new(weight, bias, config))
            }
        }

        impl Module for $name {
            fn forward(&self, $x: &Tensor) -> Result<Tensor> {
                if $x.device().is_metal() && !any_tracked([$x, self.weight()]) {
                    return self.0.forward($x);
                }
                let $kernel = self.weight();
                let $settings = self.config();
                add_bias($product?, self.bias())
            }
        }

        #[doc = concat!("A [`", stringify!($name), "`] with the weights `weight` and `bias`.")]
        pub fn $build(in_channels: usize, out_channels: usize, kernel_size: usize, cfg: $config, vb: VarBuilder) -> Result<$name> {
            candle_nn::$build(in_channels, out_channels, kernel_size, cfg, vb).map($name)
        }

        #[doc = concat!("A [`", stringify!($name), "`] without a bias.")]
        pub fn $build_no_bias(in_channels: usize, out_channels: usize, kernel_size: usize, cfg: $config, vb: VarBuilder) -> Result<$name> {
            candle_nn::$build_no_bias(in_channels, out_channels, kernel_size, cfg, vb).map($name)
        }
    };
}

convolution! {
    /// A convolution of `[batch, channels, length]`.
    Conv1d, Conv1dConfig, conv1d, conv1d_no_bias,
    |x, kernel, config| {
        let Conv1dConfig { padding, stride, dilation, groups, cudnn_fwd_algo: algorithm } = *config;
        Geometry { padding: [0, padding], stride, dilation, algorithm }.layer_1d(x, kernel, groups, None)
    }
}

convolution! {
    /// A convolution of `[batch, channels, height, width]`.
    Conv2d, Conv2dConfig, conv2d, conv2d_no_bias,
    |x, kernel, config| {
        let Conv2dConfig { padding, stride, dilation, groups, cudnn_fwd_algo: algorithm } = *config;
        Geometry { padding: [padding; 2], stride, dilation, algorithm }.layer(x, kernel, groups, None)
    }
}

convolution! {
    /// The transpose of a [`Conv1d`].
    ConvTranspose1d, ConvTranspose1dConfig, conv_transpose1d, conv_transpose1d_no_bias,
    |x, kernel, config| {
        let ConvTranspose1dConfig { padding, output_padding, stride, dilation, groups } = *config;
        Geometry { padding: [0, padding], stride, dilation, algorithm: None }.layer_1d(x, kernel, groups, Some(output_padding))
    }
}

convolution! {
    /// The transpose of a [`Conv2d`].
    ConvTranspose2d, ConvTranspose2dConfig, conv_transpose2d, conv_transpose2d_no_bias,
    |x, kernel, config| {
        let ConvTranspose2dConfig { padding, output_padding, stride, dilation } = *config;
        Geometry { padding: [padding; 2], stride, dilation, algorithm: None }.layer(x, kernel, 1, Some([output_padding; 2]))
    }
}

impl Conv2d {
    /// One layer that equals this one followed by `bn` with its running statistics.
    pub fn absorb_bn(&self, bn: &candle_nn::BatchNorm) -> Result<Self> {
        self.0.absorb_bn(bn).map(Self)
    }
}
