//! What candle gets wrong, with the right values worked out by hand, and bad input.

use nn::{loss, ops};

use crate::support::*;

fn gradient(output: Tensor, of: &Var) -> Result<Vec<f64>> {
    Ok(values(output.sum_all()?.backward()?.get(of).unwrap()))
}

fn ones(shape: &[usize]) -> Tensor {
    Tensor::ones(shape, DType::F32, &primary()).unwrap()
}

#[test]
fn convolutions() -> Result<()> {
    let weight = Var::from_tensor(&ones(&[2, 1, 1]))?;
    let y =
        nn::Conv1d::new(weight.as_tensor().clone(), None, Default::default()).forward(&(ones(&[2, 1, 1]) / 2.0)?)?;
    assert_eq!(gradient(y.broadcast_mul(&tensor(&[[1f32], [10.]]))?, &weight)?, [1., 10.]);

    let layer = nn::ConvTranspose1d::new(ones(&[2, 1, 2]), None, Default::default());
    let x = tensor(&[[[1f32, 2.], [3., 4.]], [[5., 6.], [7., 8.]]]);
    assert_eq!(values(&layer.forward(&x)?), [4., 10., 6., 12., 26., 14.]);

    let image = var(&[[[[1f32, 2.]]]]);
    let layer = nn::Conv2d::new(ones(&[1, 1, 1, 1]), None, nn::Conv2dConfig { stride: 2, ..Default::default() });
    assert_eq!(gradient(layer.forward(&image)?, &image)?, [1., 0.]);
    Ok(())
}

#[test]
fn linear_on_a_transposed_input() -> Result<()> {
    let x = tensor(&[[[1f32, 2.], [3., 4.]], [[5., 6.], [7., 8.]]]).transpose(0, 1)?;
    assert_eq!(values(&nn::Linear::new(ones(&[1, 2]), None).forward(&x)?), [3., 11., 7., 15.]);
    Ok(())
}

#[test]
fn binary_cross_entropy_of_a_large_logit() -> Result<()> {
    let logit = var(&[20f32]);
    assert!(scalar(&loss::binary_cross_entropy_with_logit(&logit, &tensor(&[1f32]))?).abs() < 1e-8);
    assert_eq!(gradient(loss::binary_cross_entropy_with_logit(&logit, &tensor(&[0f32]))?, &logit)?, [1.]);
    Ok(())
}

#[test]
fn pooling_and_upsampling() -> Result<()> {
    let x = var(&[[[[1f32, 2.], [3., 4.]]]]);
    assert_eq!(gradient(ops::max_pool2d(&x, 2, 2, 0)?, &x)?, [0., 0., 0., 1.]);
    assert_eq!(gradient(ops::max_pool2d(&x, 2, 1, 1)?, &x)?, [1., 2., 2., 4.]);
    let with_skip = ops::upsample_nearest2d(&x, 4, 4)?.sum_all()?.add(&x.sum_all()?)?;
    assert_eq!(gradient(with_skip, &x)?, [5.; 4]);
    let ties = Var::from_tensor(&ones(&[1, 1, 2, 3]))?;
    assert_eq!(gradient(ops::max_pool2d(&ties, 2, 2, 0)?, &ties)?, [1., 0., 0., 0., 0., 0.]);
    assert_eq!(gradient(ops::avg_pool2d(&ties, 2, 2, 0)?, &ties)?, [0.25, 0.25, 0., 0.25, 0.25, 0.]);
    Ok(())
}

#[test]
fn ignored_targets_are_left_out_of_the_mean() -> Result<()> {
    let scores = var(&[[0f32, 0.], [5., 1.]]);
    for targets in [tensor(&[1, loss::IGNORE]), tensor(&[1i64, -100])] {
        let loss = loss::cross_entropy(&scores, &targets)?;
        close(&values(&loss), &[2f64.ln()], 1e-6);
        close(&gradient(loss, &scores)?, &[0.5, -0.5, 0., 0.], 1e-6);
    }
    assert_eq!(scalar(&loss::cross_entropy(&scores, &tensor(&[loss::IGNORE; 2]))?), 0.0);
    Ok(())
}

#[test]
fn wrong_shapes_types_and_indices_are_errors() -> Result<()> {
    let x = ones(&[2, 4]);
    let image = ones(&[1, 1, 2, 4]);
    let outcomes = [
        ops::rms_norm(&x, &ones(&[3]), 1e-5),
        ops::rms_norm(&x.to_dtype(DType::U32)?, &ones(&[4]), 1e-5),
        ops::layer_norm(&x, &ones(&[4]), &ones(&[5]), 1e-5),
        ops::softmax_last_dim(&x.to_dtype(DType::U32)?),
        ops::softmax(&x, 2),
        nn::rotary_emb::rope(&image, &ones(&[1, 2]), &ones(&[1, 2])),
        nn::rotary_emb::rope(&image, &ones(&[2, 2]), &ones(&[2, 1])),
        nn::rotary_emb::rope_i(&image, &ones(&[2, 3]), &ones(&[2, 3])),
        nn::Linear::new(ones(&[2, 3]), None).forward(&x),
        nn::Linear::new(ones(&[2, 4]), Some(ones(&[3]))).forward(&x),
        loss::cross_entropy(&x, &tensor(&[0u32])),
        loss::cross_entropy(&x, &tensor(&[0u32, 4])),
        loss::cross_entropy(&x, &tensor(&[0i64, -1])),
        loss::cross_entropy(&x, &ones(&[2])),
        loss::nll(&x, &tensor(&[0u32, 4])),
        ops::max_pool2d(&image, 3, 1, 0),
        ops::avg_pool2d(&image, 2, 0, 0),
        ops::upsample_nearest2d(&x, 2, 2),
        ops::dropout(&x, 1.5),
    ];
    for (place, outcome) in outcomes.iter().enumerate() {
        assert!(outcome.is_err(), "case {place}");
    }
    Ok(())
}

#[test]
fn every_layer_is_replicated() -> Result<()> {
    use nn::RNN;
    let (vb, vars) = builder(DType::F32);
    let model = (
        (nn::conv1d(4, 4, 1, Default::default(), vb.pp("conv"))?, nn::group_norm(2, 4, 1e-5, vb.pp("group"))?),
        (nn::lstm(3, 3, Default::default(), vb.pp("lstm"))?, nn::gru(3, 3, Default::default(), vb.pp("gru"))?),
        (
            nn::layer_norm(3, 1e-5, vb.pp("layer"))?,
            nn::rms_norm(3, 1e-5, vb.pp("rms"))?,
            nn::linear(3, 2, vb.pp("head"))?,
        ),
    );
    let dp = DataParallel::new(model, team(3), 0)?;
    let verdict = dp.verify(random(0, (4, 4, 3)), |((conv, group), (lstm, gru), (layer, rms, head)), x| {
        let x = lstm.states_to_tensor(&lstm.seq(&x.apply(conv)?.apply(group)?)?)?;
        gru.seq(&x)?[3].h().apply(layer)?.apply(rms)?.apply(head)
    })?;
    assert!(verdict.is_match() && verdict.without_gradient().is_empty() && vars.all_vars().len() == 17, "{verdict}");
    Ok(())
}

#[test]
fn recurrent_layers_and_batch_norm_give_candles_values() -> Result<()> {
    use nn::RNN;
    let (vb, vars) = builder(DType::F32);
    let x = random(0, (2, 4, 3));
    macro_rules! run {
        ($library:ident) => {{
            let lstm = $library::lstm(3, 4, Default::default(), vb.pp("lstm"))?;
            let gru = $library::gru(4, 3, Default::default(), vb.pp("gru"))?;
            let states = gru.states_to_tensor(&gru.seq(&lstm.states_to_tensor(&lstm.seq(&x)?)?)?)?;
            let y = $library::batch_norm(2, 1e-2, vb.pp("norm"))?.forward_t(&states.reshape((2, 2, ()))?, true)?;
            (gradients(&vars, &probe(&y)?.backward()?), y)
        }};
    }
    let (found, expected) = (run!(nn), run!(candle_nn));
    close_tensors(&found.1, &expected.1, 1e-4);
    close_named(&found.0, &expected.0, 1e-4);
    Ok(())
}
