//! One format, whoever wrote it.

use std::collections::HashMap;

use super::*;

#[test]
fn a_run_resumes_sharded_or_not_on_any_devices() -> Result<()> {
    let source = Source::of(Plan { is_tied: false, ..PLAN }, DType::F32)?;
    let file = NamedTempFile::new()?;
    for (dtype, tolerance) in [(DType::F32, 1e-5), (DType::BF16, 0.03)] {
        let start = |devices, is_sharded, offloads| {
            let weights = source.open(dtype)?.freeze(|name| name == "head.weight");
            let builder = source.wrap(&weights, team(devices), is_sharded)?.trainer();
            let builder = builder.adamw(ParamsAdamW { eps: 0.01, ..adam() });
            anyhow::Ok((if offloads { builder.offload() } else { builder }.build()?, weights))
        };
        let (mut unbroken, expected) = start(1, false, false)?;
        let mut last = None;
        let legs = [(3, true, false), (2, false, false), (5, true, true), (1, true, false)];
        for (leg, (devices, is_sharded, offloads)) in legs.into_iter().enumerate() {
            let (mut trainer, weights) = start(devices, is_sharded, offloads)?;
            if let Some(last) = &last {
                let before = candle_core::safetensors::load(&file, &Device::Cpu)?;
                assert_eq!(scalar(&trainer.load_with(&file)?["leg"]), leg as f64 - 1.0);
                assert_eq!(&trained(&weights), last);
                // Every moment comes back too, bit for bit.
                trainer.save(&file)?;
                let after = candle_core::safetensors::load(&file, &Device::Cpu)?;
                assert_eq!(after.len() + 1, before.len());
                after.iter().for_each(|(name, tensor)| assert_eq!(values(tensor), values(&before[name]), "{name}"));
            }
            for trainer in [&mut trainer, &mut unbroken] {
                train(trainer, 2 * leg + 1)?;
                trainer.freeze(|name| leg == 1 && name.contains("gate"))?;
                train(trainer, 2 * leg + 2)?;
            }
            let extras = HashMap::from([("leg".to_string(), tensor(leg as f32))]);
            trainer.save_in_background(&file, &extras)?.wait()?;
            last = Some(trained(&weights));
        }
        close_named(&last.unwrap(), &trained(&expected), tolerance);
    }
    Ok(())
}

#[test]
fn going_back_to_a_checkpoint_repeats_the_run_and_a_damaged_one_changes_nothing() -> Result<()> {
    let (dp, weights) = Source::of(PLAN, DType::F32)?.start(3, true)?;
    let mut trainer = dp.trainer().adamw(adam()).compute_dtype(DType::BF16).build()?;
    let file = NamedTempFile::new()?;
    train(&mut trainer, 1)?;
    trainer.save(&file)?;
    train(&mut trainer, 3)?;
    let expected = trained(&weights);

    let whole = std::fs::read(&file)?;
    let mut damaged = whole.clone();
    *damaged.last_mut().unwrap() ^= 1;
    std::fs::write(&file, damaged)?;
    fails(trainer.load(&file), &["checksum"]);
    assert_eq!(trained(&weights), expected);

    std::fs::write(&file, whole)?;
    trainer.load(&file)?;
    assert_ne!(trained(&weights), expected);
    train(&mut trainer, 3)?;
    assert_eq!(trained(&weights), expected);
    Ok(())
}
