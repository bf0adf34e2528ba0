//! Each kernel against values worked out by hand, on the first GPU if there is one.

use candle_core::{Device, Tensor};

use super::*;
use crate::{empty, gpu_count, handle};

fn stream() -> Result<(Stream, Device)> {
    let device = if gpu_count()? > 0 { handle(0, 0)? } else { Device::Cpu };
    Ok((Stream::main(&device)?, device))
}

fn values(tensor: &Tensor) -> Vec<f64> {
    tensor.to_dtype(DType::F64).unwrap().to_vec1().unwrap()
}

#[test]
fn a_sum_is_scaled_and_gives_its_squares() -> Result<()> {
    let (stream, device) = stream()?;
    for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64] {
        // More than one block, and more than one chunk.
        let terms = [1f32, 2., 3.].map(|value| Tensor::full(value, 20_001, &device).unwrap().to_dtype(dtype).unwrap());
        let squares = empty(squares_for(20_001), DType::F64, &device)?;
        let count = stream.sum(&terms[0], &terms, 0.5, Some(&squares))?;
        let total = empty(1, DType::F64, &device)?;
        stream.total(&total, &squares.narrow(0, 0, count)?)?;
        assert_eq!((values(&terms[0]), values(&total)), (vec![3.0; 20_001], vec![9.0 * 20_001.0]));
        assert!(stream.sum(&terms[0], &[terms[1].narrow(0, 0, 5)?], 1.0, None).is_err());
    }
    Ok(())
}

#[test]
fn a_conversion_rounds_to_even_and_obeys_its_condition() -> Result<()> {
    let (stream, device) = stream()?;
    let target = empty(2, DType::BF16, &device)?;
    stream.convert(&target, &Tensor::new(&[257f32, 259.], &device)?, None)?;
    for (condition, expected) in [(0f64, [256., 260.]), (1., [0., 0.])] {
        stream.convert(&target, &target.zeros_like()?, Some(&Tensor::new(&[condition], &device)?))?;
        assert_eq!(values(&target), expected);
    }
    Ok(())
}

#[test]
fn a_checksum_cancels_only_for_the_same_values_in_the_same_order() -> Result<()> {
    let (stream, device) = stream()?;
    for dtype in [DType::U8, DType::BF16, DType::F32, DType::F64, DType::I64] {
        for (other, is_equal) in [([1u8, 2, 3], true), ([2, 1, 3], false), ([1, 2, 4], false)] {
            let total = Tensor::zeros(1, DType::I64, &device)?;
            stream.checksum(&total, &Tensor::new(&[1u8, 2, 3], &device)?.to_dtype(dtype)?, 7, 1)?;
            stream.checksum(&total, &Tensor::new(&other, &device)?.to_dtype(dtype)?, 7, -1)?;
            assert_eq!(total.to_vec1::<i64>()? == [0], is_equal, "{dtype:?} {other:?}");
        }
    }
    Ok(())
}

/// `x = sqrt(x) * host^device - y / 2` where `y` is below 5.
struct Example;

impl Formula for Example {
    fn evaluate<A: Real>(host: &[A], device: &[A]) -> Vec<A> {
        vec![host[0].power(device[0]), A::constant(2.0)]
    }
}

impl Map<2> for Example {
    fn apply<A: Real>(uniforms: &[A], [x, y]: [A; 2]) -> [A; 2] {
        [y.is_below(A::constant(5.0)).select(x.sqrt() * uniforms[0] - y / uniforms[1], x), y + y]
    }
}

#[test]
fn a_map_writes_its_targets_and_nothing_else() -> Result<()> {
    let (stream, device) = stream()?;
    let exponent = Tensor::new(&[3i64], &device)?;
    let scalars = Scalars { host: &[2.0], device: &[&exponent] };
    let uniforms = empty(2, DType::F64, &device)?;
    stream.evaluate::<Example>(&uniforms, scalars)?;
    assert_eq!(values(&uniforms), [8., 2.]);
    for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64] {
        let x = Tensor::from_vec([4f32, 9., 16.].repeat(6001), 18_003, &device)?.to_dtype(dtype)?;
        let y = Tensor::from_vec([2f32, 4., 6.].repeat(6001), 18_003, &device)?;
        let elsewhere = empty(18_003, dtype, &device)?;
        for target in [&elsewhere, &x] {
            let operands = [Operand { source: &x, target: Some(target) }, Operand { source: &y, target: None }];
            stream.map::<Example, 2>(operands, scalars)?;
            assert_eq!((values(target), values(&y)), ([15., 22., 16.].repeat(6001), [2., 4., 6.].repeat(6001)));
        }
    }
    Ok(())
}
