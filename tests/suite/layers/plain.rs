//! Each operation against its definition in candle's elementary operations.

use candle_core::D;
use nn::{loss, ops, rotary_emb};
use proptest::prelude::*;

use super::{Case, cases};
use crate::support::*;

fn plain_rms_norm(x: &Tensor, weight: &Tensor) -> Candle<Tensor> {
    x.broadcast_div(&(x.sqr()?.mean_keepdim(D::Minus1)? + 0.0625)?.sqrt()?)?.broadcast_mul(weight)
}

fn plain_layer_norm(x: &Tensor, weight: &Tensor, bias: &Tensor) -> Candle<Tensor> {
    plain_rms_norm(&x.broadcast_sub(&x.mean_keepdim(D::Minus1)?)?, weight)?.broadcast_add(bias)
}

fn plain_log_softmax(x: &Tensor, dim: usize) -> Candle<Tensor> {
    let shifted = x.broadcast_sub(&x.detach().max_keepdim(dim)?)?;
    shifted.broadcast_sub(&shifted.exp()?.sum_keepdim(dim)?.log()?)
}

/// `reduce` of each window of `[.., height, width]`, which gets them along the last dimension.
fn windows(x: &Tensor, kernel: usize, stride: usize, reduce: impl Fn(Tensor) -> Candle<Tensor>) -> Candle<Tensor> {
    let starts = |dim: usize| (0..=x.dims()[dim] - kernel).step_by(stride);
    let row = |top| {
        let window = |left| reduce(x.narrow(2, top, kernel)?.narrow(3, left, kernel)?.flatten_from(2)?);
        Tensor::stack(&starts(3).map(window).collect::<Candle<Vec<_>>>()?, 2)
    };
    Tensor::stack(&starts(2).map(row).collect::<Candle<Vec<_>>>()?, 2)
}

/// `[rows, in, height, width]` with `[out, in, height, width]`, padded by `padding` on the last dimension.
fn plain_convolution(x: &Tensor, weight: &Tensor, stride: usize, padding: [usize; 2]) -> Candle<Tensor> {
    let x = x.pad_with_zeros(2, padding[0], padding[0])?.pad_with_zeros(3, padding[1], padding[1])?;
    let (_, _, height, width) = weight.dims4()?;
    let at = |top, left| {
        let window = x.narrow(2, top, height)?.narrow(3, left, width)?.flatten_from(1)?;
        window.unsqueeze(1)?.broadcast_mul(&weight.flatten_from(1)?)?.sum(2)
    };
    let row = |top| {
        Tensor::stack(
            &(0..=x.dim(3)? - width).step_by(stride).map(|left| at(top, left)).collect::<Candle<Vec<_>>>()?,
            2,
        )
    };
    Tensor::stack(&(0..=x.dim(2)? - height).step_by(stride).map(row).collect::<Candle<Vec<_>>>()?, 2)
}

/// candle has no 16-bit matrix product on the CPU that suits every layer.
fn full_precision(case: Case) -> Case {
    Case { dtype: if case.dtype == DType::F64 { DType::F64 } else { DType::F32 }, ..case }
}

fn widths() -> impl Strategy<Value = usize> {
    prop_oneof![1..9usize, Just(33), Just(304), Just(2056), Just(2051)]
}

proptest! {
    #![proptest_config(quick())]

    #[test]
    fn norms(case in cases(), rows in 1..4usize, width in widths()) {
        let shapes: [&[usize]; 3] = [&[rows, 2, width], &[width], &[width]];
        let layer = |t: &[Tensor]| nn::LayerNorm::new(t[1].clone(), t[2].clone(), 0.0625).forward(&t[0]);
        case.check(&shapes, layer, |t| plain_layer_norm(&t[0], &t[1], &t[2])).unwrap();
        case.check(&shapes[..2], |t| ops::rms_norm(&t[0], &t[1], 0.0625), |t| plain_rms_norm(&t[0], &t[1])).unwrap();
    }

    #[test]
    fn softmaxes(case in cases(), rows in 1..4usize, width in widths(), dim in 0..2usize) {
        let shape: &[usize] = &[rows, width];
        case.check(&[shape], |t| ops::softmax_last_dim(&t[0]), |t| plain_log_softmax(&t[0], 1)?.exp()).unwrap();
        case.check(&[shape], |t| ops::softmax(&t[0], dim), |t| plain_log_softmax(&t[0], dim)?.exp()).unwrap();
        case.check(&[shape], |t| ops::log_softmax(&t[0], dim), |t| plain_log_softmax(&t[0], dim)).unwrap();
    }

    #[test]
    fn ropes(case in cases(), rows in 1..3usize, heads in 1..4usize, tokens in 1..6usize, half in prop_oneof![1..6usize, Just(16)]) {
        let shapes: [&[usize]; 3] = [&[rows, heads, tokens, 2 * half], &[tokens, half], &[tokens, half]];
        let plain = |t: &[Tensor]| rotary_emb::rope_slow(&t[0], &t[1], &t[2]);
        case.check(&shapes, |t| rotary_emb::rope(&t[0], &t[1], &t[2]), plain).unwrap();
        case.check(&shapes, |t| rotary_emb::rope_thd(&t[0].transpose(1, 2)?, &t[1], &t[2])?.transpose(1, 2), plain).unwrap();
        case.check(&shapes, |t| rotary_emb::rope_i(&t[0], &t[1], &t[2]), |t| rotary_emb::rope_i_slow(&t[0], &t[1], &t[2])).unwrap();
    }

    #[test]
    fn losses(case in cases(), rows in 1..6usize, classes in widths()) {
        let targets = seeded::indices(case.seed, rows, classes).unwrap();
        let ours = |t: &[Tensor]| loss::cross_entropy(&t[0], &targets.to_device(&primary())?);
        let plain = |t: &[Tensor]| plain_log_softmax(&t[0], 1)?.gather(&targets.unsqueeze(1)?, 1)?.mean_all()?.neg();
        case.check(&[&[rows, classes]], ours, plain).unwrap();
        let plain = |t: &[Tensor]| {
            let both = plain_log_softmax(&Tensor::stack(&[&t[0], &t[0].zeros_like()?], 0)?, 0)?;
            ((both.get(0)? * &t[1])? + (both.get(1)? * (1.0 - &t[1])?)?)?.mean_all()?.neg()
        };
        case.check(&[&[rows, 3], &[rows, 3]], |t| loss::binary_cross_entropy_with_logit(&t[0], &t[1]), plain).unwrap();
    }

    #[test]
    fn linear(case in cases(), rows in 1..4usize, tokens in 1..4usize, inputs in 1..8usize, outputs in 1..40usize) {
        let ours = |t: &[Tensor]| nn::Linear::new(t[1].clone(), Some(t[2].clone())).forward(&t[0].transpose(0, 1)?);
        let plain = |t: &[Tensor]| t[0].transpose(0, 1)?.unsqueeze(2)?.broadcast_mul(&t[1])?.sum(3)?.broadcast_add(&t[2]);
        case.check(&[&[tokens, rows, inputs], &[outputs, inputs], &[outputs]], ours, plain).unwrap();
    }

    #[test]
    fn convolutions(case in cases(), rows in 1..4usize, size in 3..7usize, kernel in 1..4usize, stride in 1..4usize, padding in 0..2usize) {
        let case = full_precision(case);
        let config = nn::Conv1dConfig { stride, padding, ..Default::default() };
        let ours = |t: &[Tensor]| nn::Conv1d::new(t[1].clone(), None, config).forward(&t[0]);
        let plain = |t: &[Tensor]| plain_convolution(&t[0].unsqueeze(2)?, &t[1].unsqueeze(2)?, stride, [0, padding])?.squeeze(2);
        case.check(&[&[rows, 2, size], &[3, 2, kernel]], ours, plain).unwrap();
        let config = nn::Conv2dConfig { stride, padding, ..Default::default() };
        let ours = |t: &[Tensor]| nn::Conv2d::new(t[1].clone(), None, config).forward(&t[0]);
        let plain = |t: &[Tensor]| plain_convolution(&t[0], &t[1], stride, [padding; 2]);
        case.check(&[&[rows, 2, size, size + 1], &[3, 2, kernel, kernel]], ours, plain).unwrap();
    }

    #[test]
    fn transposed_convolutions(case in cases(), rows in 1..4usize, size in 1..5usize, kernel in 1..4usize, stride in 1..3usize) {
        let case = full_precision(case);
        // Each input adds its multiple of the kernel, `stride` further on than the last.
        let plain = |t: &[Tensor]| {
            let term = |at: usize| {
                let spread = t[0].narrow(2, at, 1)?.unsqueeze(3)?.broadcast_mul(&t[1])?.sum(1)?;
                spread.pad_with_zeros(2, at * stride, (size - 1 - at) * stride)
            };
            (1..size).try_fold(term(0)?, |sum, at| sum + term(at)?)
        };
        let shapes: [&[usize]; 2] = [&[rows, 2, size], &[2, 3, kernel]];
        let config = nn::ConvTranspose1dConfig { stride, ..Default::default() };
        case.check(&shapes, |t| nn::ConvTranspose1d::new(t[1].clone(), None, config).forward(&t[0]), plain).unwrap();
        let config = nn::ConvTranspose2dConfig { stride, ..Default::default() };
        let ours = |t: &[Tensor]| nn::ConvTranspose2d::new(t[1].unsqueeze(2)?, None, config).forward(&t[0].unsqueeze(2)?)?.squeeze(2);
        case.check(&shapes, ours, plain).unwrap();
    }

    #[test]
    fn pooling(case in cases(), rows in 1..3usize, size in 3..7usize, kernel in 2..4usize, stride in 1..4usize, padding in 0..2usize) {
        let shape: &[usize] = &[rows, 2, size, size + 1];
        let padded = |x: &Tensor| x.pad_with_zeros(2, padding, padding)?.pad_with_zeros(3, padding, padding);
        let plain = |t: &[Tensor]| windows(&padded(&t[0])?, kernel, stride, |window| window.mean(2));
        case.check(&[shape], |t| ops::avg_pool2d(&t[0], kernel, stride, padding), plain).unwrap();
        let first_largest = |window: Tensor| window.contiguous()?.gather(&window.argmax_keepdim(2)?, 2)?.squeeze(2);
        let plain = |t: &[Tensor]| windows(&(padded(&(&t[0] + 1e3)?)? - 1e3)?, kernel, stride, first_largest);
        full_precision(case).check(&[shape], |t| ops::max_pool2d(&t[0], kernel, stride, padding), plain).unwrap();
        let nearest = |from: usize, to: usize| Tensor::from_iter((0..to).map(|at| (at * from / to) as u32), &Device::Cpu);
        let plain = |t: &[Tensor]| t[0].index_select(&nearest(size, 7)?, 2)?.index_select(&nearest(size + 1, 9)?, 3);
        case.check(&[shape], |t| ops::upsample_nearest2d(&t[0], 7, 9), plain).unwrap();
    }

    #[test]
    fn group_norm(case in cases(), rows in 1..3usize, groups in 1..4usize, size in 1..6usize) {
        let channels = 2 * groups;
        let ours = |t: &[Tensor]| nn::GroupNorm::new(t[1].clone(), t[2].clone(), channels, groups, 0.0625)?.forward(&t[0]);
        let plain = |t: &[Tensor]| {
            let one = Tensor::new(1f64, &Device::Cpu)?;
            let normal = plain_layer_norm(&t[0].reshape((rows, groups, ()))?, &one, &one.zeros_like()?)?.reshape(t[0].shape())?;
            normal.broadcast_mul(&t[1].unsqueeze(1)?)?.broadcast_add(&t[2].unsqueeze(1)?)
        };
        case.check(&[&[rows, channels, size], &[channels], &[channels]], ours, plain).unwrap();
    }

    #[test]
    fn activations(case in cases(), width in 1..9usize) {
        case.check(&[&[2, width]], |t| ops::mish(&t[0]), |t| &t[0] * (t[0].exp()? + 1.0)?.log()?.tanh()?).unwrap();
        case.check(&[&[2, width]], |t| ops::selu(&t[0], 1.5, 2.0), |t| t[0].elu(1.5)? * 2.0).unwrap();
    }
}
