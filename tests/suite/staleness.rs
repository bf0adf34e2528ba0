//! Tensors that change behind the wrapper's back, or that should change and cannot.

use candle_nn::Linear;

use crate::support::*;

#[test]
fn a_tensor_that_build_computed_is_refused_in_any_step() -> Result<()> {
    let trainer = |dtype| {
        let build = |vb: VarBuilder| Ok((vb.get(1, "plain")?, vb.get(1, "cast")?.to_dtype(DType::F32)?));
        DataParallel::from_builder(builder(DType::F32).0, team(2), 0, build)?
            .trainer()
            .sgd(0.1)
            .compute_dtype(dtype)
            .build()
    };
    let file = tempfile::NamedTempFile::new()?;
    let mut first = trainer(DType::F32)?;
    first.step(batch(0, 2), |m, _| &m.0 + &m.1)?;
    first.save(&file)?;
    let mut resumed = trainer(DType::BF16)?;
    resumed.load(&file)?;
    resumed.step(batch(0, 2), |m, _| m.0.sum_all())?;
    fails(resumed.step(batch(0, 2), |m, _| m.1.sum_all()), &["first value", "in forward"]);
    Ok(())
}

#[test]
fn the_plain_loop_warns_once_of_a_tensor_that_build_computed() -> Result<()> {
    isolated(&[""], || {
        let (log, _guard) = Log::start(tracing::Level::WARN);
        let build = |vb: VarBuilder| Ok([vb.get((2, 2), "w")?.t()?, (vb.get((2, 2), "w")? + vb.get((2, 2), "a")?)?]);
        let dp = DataParallel::from_builder(builder(DType::F32).0, team(2), 0, build)?;
        let x = Var::from_tensor(&random(0, (4, 2)))?;
        for (used, warnings) in [(0, 0), (1, 1), (1, 1)] {
            dp.call(x.sqr()?, |m, x| x.matmul(&m[used]))?;
            assert_eq!(log.text().matches("keep its first value").count(), warnings, "{}", log.text());
        }
        Ok(())
    })
}

#[test]
fn a_frozen_tensor_that_changes_is_followed() -> Result<()> {
    for (n, dtype) in [(3, DType::F32), (3, DType::BF16), (1, DType::BF16)] {
        let teacher = var(&[[1f32, 2.], [3., 4.]]);
        let dp = DataParallel::new((var(0f32).into_inner(), teacher.detach().t()?), team(n), 0)?;
        let mut trainer = dp.trainer().sgd(0.0).compute_dtype(dtype).build()?;
        let loss = |(w, teacher): &(Tensor, Tensor), _| Ok(Mean((teacher.sum_all()? + w)?.to_dtype(DType::F32)?));
        for expected in [10., 20., 40.] {
            let losses = [trainer.step(batch(0, 4), loss)?, dp.call(batch(0, 4), loss)?, dp.infer(batch(0, 4), loss)?];
            assert_eq!(losses.each_ref().map(scalar), [expected; 3]);
            teacher.set(&(teacher.as_tensor() * 2.0)?)?;
        }
    }
    Ok(())
}

#[test]
fn for_each_mut_changes_any_shared_tensor_once() -> Result<()> {
    for n in [1, 4] {
        let layer = Linear::new(var(&[[64f32]]).into_inner(), Some(tensor(&[8f32])));
        let mut dp = DataParallel::new(layer, team(n), 0)?;
        dp.for_each_mut(|layer| {
            Var::from_tensor(layer.weight())?.set(&(layer.weight() * 0.5)?)?;
            layer.bias().unwrap().slice_set(&(layer.bias().unwrap() * 0.5)?, 0, 0)
        })?;
        assert_eq!([dp.module().weight(), dp.module().bias().unwrap()].map(scalar), [32., 4.]);
        assert_eq!(values(&dp.forward(&tensor(&[[1f32]; 4]))?), [36.; 4]);
    }
    Ok(())
}

#[test]
fn under_diloco_a_detached_view_follows_its_devices_weights() -> Result<()> {
    let w = var(&[[1f32, 2.], [3., 4.]]);
    let dp = DataParallel::new((w.as_tensor().clone(), w.detach().t()?), team(2), 0)?;
    let mut trainer = dp.trainer().sgd(1.0).diloco(DiLoCo { inner_steps: 2, ..Default::default() }).build()?;
    for _ in 0..4 {
        let (_, gap) = trainer.step_with(tensor(&[1f32, 3.]), |(w, view), x| {
            Ok((w.broadcast_mul(&x)?.sum_all()?, Sum((w.t()? - view)?.abs()?.sum_all()?)))
        })?;
        assert_eq!(scalar(&gap), 0.0);
    }
    Ok(())
}

#[test]
fn a_group_that_matches_no_name_is_reported() -> Result<()> {
    isolated(&[""], || {
        let (log, _guard) = Log::start(tracing::Level::WARN);
        let (dp, _) = mlp(2);
        dp.trainer().adamw(adam()).no_decay(|name| name.ends_with("bias")).build()?;
        assert_eq!(log.text(), "");
        dp.trainer().adamw(adam()).no_decay(|name| name == "fc1.bias").lr_scale(|_| 1.0).build()?;
        fails(Err::<(), _>(log.text()), &["`no_decay` matches no", "`lr_scale` matches no", "layers.0.weight"]);
        Ok(())
    })
}
