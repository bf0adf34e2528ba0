//! DiLoCo against a plain implementation on one device.

use crate::support::*;

const SETTINGS: DiLoCo = DiLoCo { inner_steps: 3, outer_lr: 0.7, outer_momentum: 0.9 };

#[test]
fn it_equals_the_algorithm_written_out() -> Result<()> {
    // In the last case one device never has rows.
    for (n, sizes) in [(1, &[4][..]), (3, &[3, 2, 2]), (3, &[1, 1])] {
        let (dp, found) = mlp(n);
        let mut trainer = dp.trainer().adamw(adam()).diloco(SETTINGS).build()?;
        let islands: Vec<_> = sizes.iter().map(|_| mlp(1)).collect();
        let mut optimizers =
            islands.iter().map(|(_, vars)| AdamW::new(vars.all_vars(), adam())).collect::<Candle<Vec<_>>>()?;
        let mut outer = snapshot(&found);
        let mut velocity: Named = outer.iter().map(|(name, values)| (name.clone(), vec![0.0; values.len()])).collect();

        for step in 1..=10 {
            let x = random(step as u64, (sizes.iter().sum::<usize>(), 4));
            let mut start = 0;
            let mut wanted = 0.0;
            for (((island, _), optimizer), &rows) in islands.iter().zip(&mut optimizers).zip(sizes) {
                let loss = mlp_loss(island.module(), x.narrow(0, start, rows)?)?;
                optimizer.backward_step(&loss)?;
                (start, wanted) = (start + rows, wanted + scalar(&loss) * rows as f64 / x.dim(0)? as f64);
            }
            close(&[scalar(&trainer.step(&x, mlp_loss)?)], &[wanted], 1e-4);
            if step % SETTINGS.inner_steps == 0 {
                let all: Vec<Named> = islands.iter().map(|(_, vars)| snapshot(vars)).collect();
                for ((name, weights), velocity) in outer.iter_mut().zip(velocity.values_mut()) {
                    for (at, (weight, velocity)) in weights.iter_mut().zip(velocity).enumerate() {
                        let change =
                            *weight - all.iter().map(|island| island[name][at]).sum::<f64>() / all.len() as f64;
                        *velocity = SETTINGS.outer_momentum * *velocity + change;
                        *weight -= SETTINGS.outer_lr * (change + SETTINGS.outer_momentum * *velocity);
                    }
                    for var in islands.iter().map(|(_, vars)| vars.data().lock().unwrap()[name].clone()) {
                        var.set(
                            &tensor(weights.iter().map(|&weight| weight as f32).collect::<Vec<_>>())
                                .reshape(var.shape())?,
                        )?;
                    }
                }
            }
            close_named(&snapshot(&found), &outer, 1e-5);
        }
        // Mid-round, calls use the last outer step's weights.
        let x = random(0, (3, 4));
        close_tensors(&dp.forward(&x)?, &dp.module().forward(&x)?, 1e-5);
    }
    Ok(())
}

#[test]
fn in_bf16_it_stays_close_to_f32() -> Result<()> {
    let train = |dtype| {
        let (dp, vars) = mlp(2);
        let mut trainer = dp.trainer().sgd(0.05).diloco(SETTINGS).compute_dtype(dtype).build()?;
        (0..6).try_for_each(|step| trainer.step(batch(step, 8), mlp_loss).map(drop)).map(|()| snapshot(&vars))
    };
    assert_ne!(train(DType::BF16)?, train(DType::F32)?);
    close_named(&train(DType::BF16)?, &train(DType::F32)?, 3e-2);
    Ok(())
}

#[test]
fn a_round_survives_another_trainers_load_and_for_each_mut() -> Result<()> {
    let train = |is_disturbed: bool| {
        let maps = [builder(DType::F32), builder(DType::F32)];
        let mut dp = DataParallel::new(
            maps.each_ref().map(|(vb, _)| Var::from_tensor(&vb.get((), "w").unwrap()).unwrap()),
            team(2),
            0,
        )?;
        let mut trainers =
            maps.each_ref().map(|(_, vars)| dp.trainer().vars(vars).sgd(0.5).diloco(SETTINGS).build().unwrap());
        let files = [tempfile::NamedTempFile::new()?, tempfile::NamedTempFile::new()?];
        for step in 0..3 {
            if is_disturbed && step == 2 {
                trainers.iter().zip(&files).try_for_each(|(trainer, file)| trainer.save(file))?;
                trainers.iter_mut().zip(&files).try_for_each(|(trainer, file)| trainer.load(file))?;
                dp.for_each_mut(|_| Ok(()))?;
            }
            trainers.iter_mut().try_for_each(|trainer| trainer.step(batch(0, 2), |[a, b], _| a.add(b)).map(drop))?;
        }
        anyhow::Ok(dp.module().each_ref().map(|w| scalar(w)))
    };
    // Three steps of 0.5, and an outer step of 0.7 * (1 + 0.9) times that.
    [false, true]
        .into_iter()
        .try_for_each(|is_disturbed| train(is_disturbed).map(|found| close(&found, &[-1.995; 2], 1e-6)))
}
