//! Small cases that PyTorch's DataParallel gets wrong, or that its users trip over.

use candle_nn::batch_norm;

use crate::support::*;

#[test]
fn a_state_with_its_batch_on_another_dimension() -> Result<()> {
    let shards = scatter((random(0, (4, 5, 3)), Along(1, random(1, (2, 4, 7)))), &team(2), 0)?;
    assert_eq!(shards.iter().map(|(x, h)| [x.dims(), h.dims()]).collect::<Vec<_>>(), [[[2, 5, 3], [2, 2, 7]]; 2]);
    Ok(())
}

#[test]
fn flattened_time_major_output() -> Result<()> {
    let dp = bare(2, 1);
    let x = tensor(&[[0f32, 1., 2., 3.], [4., 5., 6., 7.]]);
    assert_eq!(values(&dp.call(&x, |_, x| Ok(Merged(2, x.flatten_all()?)))?), [0., 1., 2., 3., 4., 5., 6., 7.]);
    fails(dp.call(&x, |_, x| x.flatten_all()), &["`output`", "[4]", "`Merged(2, t)`"]);
    fails(dp.call(&x, |_, x| Ok(((), Along(0, x.flatten_all()?)))), &["`output.1`", "`Merged(2, t)`"]);
    Ok(())
}

#[test]
fn a_mean_over_uneven_shards() -> Result<()> {
    let losses = tensor(&[1f32, 1., 1., 5., 7.]);
    for (dim, x) in [(0, losses.clone()), (1, losses.unsqueeze(0)?)] {
        close(&values(&bare(2, dim).call(&x, |_, x| Ok(Mean(x.mean_all()?)))?), &[3.0], 1e-6);
    }
    Ok(())
}

#[test]
fn a_mean_over_tokens() -> Result<()> {
    let input = (tensor(&[[1f32, 1., 1.], [5., 0., 0.]]), Items(vec![3.0, 1.0]));
    assert_eq!(
        scalar(&bare(2, 0).call(input, |_, (x, count)| Ok(Weighted((x.sum_all()? / count[0])?, count[0])))?),
        2.0
    );
    Ok(())
}

#[test]
fn running_statistics_come_from_every_replica() -> Result<()> {
    let dp = DataParallel::new(batch_norm(1, 1e-5, builder(DType::F32).0)?, team(2), 0)?;
    dp.forward_t(&tensor(&[[0f32], [2.], [10.], [12.]]), true)?;
    close(&values(dp.module().running_mean()), &[0.6], 1e-6);
    Ok(())
}

#[test]
fn a_weight_that_is_used_twice() -> Result<()> {
    let w = var(3f32);
    let dp = DataParallel::new((w.as_tensor().clone(), w.as_tensor().clone()), team(2), 0)?;
    let y = dp.call(tensor(&[1f32, 2.]), |(a, b), x| x.broadcast_mul(&(a * b)?))?;
    assert_eq!(scalar(y.sum_all()?.backward()?.get(&w).unwrap()), 18.0);
    Ok(())
}

#[test]
fn an_unused_weight_does_not_decay() -> Result<()> {
    let used = var(1f32);
    let unused = var(1f32);
    let dp = DataParallel::new((used.clone(), unused.clone()), team(2), 0)?;
    let y = dp.call(tensor(&[1f32, 2.]), |(w, _), x| x.broadcast_mul(w))?;
    AdamW::new(vec![used.clone(), unused.clone()], adam())?.backward_step(&y.sum_all()?)?;
    assert!(scalar(&used) < 1.0 && scalar(&unused) == 1.0);
    Ok(())
}

#[test]
fn two_forwards_through_batch_norm_and_one_backward() -> Result<()> {
    let (vb, vars) = builder(DType::F32);
    let dp = DataParallel::new(batch_norm(3, 1e-5, vb)?, team(2), 0)?;
    let loss = |seed| probe(&dp.forward_t(&random(seed, (6, 3)), true)?);
    let mut separate = loss(1)?.backward()?;
    separate.extend(loss(2)?.backward()?)?;
    close_named(&gradients(&vars, &(loss(1)? + loss(2)?)?.backward()?), &gradients(&vars, &separate), 1e-5);
    Ok(())
}

#[test]
fn dropout_masks_differ_and_repeat() -> Result<()> {
    isolated(&[""], || {
        let dp = bare(4, 0);
        let x = Tensor::ones((4, 128), DType::F32, &primary())?;
        let masks = || Ok::<_, Error>(dp.call(&x, |_, x| candle_nn::ops::dropout(&x, 0.5))?.to_vec2::<f32>()?);
        let seeded = |seed| dp.set_seed(seed).and_then(|()| masks());
        let unseeded = masks()?;
        let first = seeded(5)?;
        for masks in [&unseeded, &first] {
            assert!((0..4).all(|row| !masks[..row].contains(&masks[row])));
        }
        assert_ne!(seeded(6)?, first);
        assert_eq!(seeded(5)? == first, on_gpu());
        Ok(())
    })
}

#[test]
fn a_captured_variable() -> Result<()> {
    for n in [1, 2] {
        let dp = bare(n, 0);
        let w = var(2f32);
        let x = tensor(&[1f32, 2.]);
        // Only the primary can compute with it.
        let y = dp.call(&x, |_, x| if index() == 0 { x.broadcast_mul(&w) } else { Ok(x) })?;
        fails(y.backward(), &["replica 0", "Whole"]);
        let y = dp.call((&x, Whole(&w)), |_, (x, w)| x.broadcast_mul(&w))?;
        assert_eq!(scalar(y.backward()?.get(&w).unwrap()), 3.0);
    }
    Ok(())
}

#[test]
fn inputs_that_disagree() {
    for n in [1, 2] {
        fails(
            bare(n, 0).call((random(0, (4, 2)), random(0, (6, 3))), |_, _| Ok(())),
            &["`input.0`", "[4, 2]", "`input.1`", "[6, 3]"],
        );
    }
}

#[test]
fn bad_arguments_say_what_to_do() -> Result<()> {
    fails(DataParallel::new((), [], 0), &["`devices` is empty", "devices::all()"]);
    fails(DataParallel::new((), std::iter::repeat(Device::Cpu), 0), &["64", "fewer"]);
    fails(
        bare(2, 0).call(Tensor::zeros((0, 3), DType::F32, &Device::Cpu)?, |_, x| Ok(x)),
        &["empty", "at least one row"],
    );
    fails(bare(2, 2).call(random(0, (4, 3)), |_, x| Ok(x)), &["[4, 3]", "no dimension 2", "`dim`"]);
    fails(bare(2, 0).call(Whole(random(0, 3)), |_, x| Ok(x)), &["nothing to split"]);
    fails(
        devices::parse("cuda:99"),
        &["cuda:99", if cfg!(feature = "cuda") { "does not exist" } else { "--features cuda" }],
    );
    if on_gpu() {
        let on_cpu = Tensor::new(1f32, &Device::Cpu)?;
        fails(DataParallel::new(vec![on_cpu], team(2), 0), &["`0` is on cpu", "cuda:", "devices[0]"]);
        fails(DataParallel::new((), [primary(), Device::Cpu], 0), &["mixes"]);
    }
    for (shares, words) in [
        (&[1.0][..], "1 entries for 2"),
        (&[1.0, -1.0], "shares[1]"),
        (&[f64::NAN, 1.0], "shares[0]"),
        (&[0.0, 0.0], "all 0"),
    ] {
        fails(bare(2, 0).set_shares(shares), &[words]);
    }
    Ok(())
}

#[test]
fn device_lists_as_people_type_them() -> Result<()> {
    assert_eq!(devices::parse(" CPU ,cpu,\tCpu")?.len(), 3);
    assert_eq!(devices::parse(" Auto ")?.len(), devices::all()?.len());
    for bad in ["", "gpu", "0,,1", "3-1", "cuda:", "cuda0", "-1", "0 1"] {
        fails(devices::parse(bad), &["cannot read", "0-3"]);
    }
    fails(devices::parse("cpu,0"), &["mixes"]);
    fails(devices::parse("0-99999999999"), &["64"]);
    if devices::all()?.iter().filter(|device| device.is_cuda()).count() >= 3 {
        for (list, expected) in
            [("0,2", "cuda:0,cuda:2"), ("0 - 2", "cuda:0,cuda:1,cuda:2"), (" CUDA : 2, Cuda:2", "cuda:2,cuda:2")]
        {
            assert_eq!(common::cli::names(&devices::parse(list)?), expected);
        }
        assert!(devices::all()?[1].same_device(&devices::parse("1")?[0]));
    }
    Ok(())
}
