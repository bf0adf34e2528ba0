//! `offload` moves the optimizer's memory, and changes no result.

use optim::Muon;

use crate::gpus::simulated;
use crate::support::*;

type Configure = fn(TrainerBuilder<Mlp>) -> TrainerBuilder<Mlp>;

#[test]
fn a_run_is_the_same_bit_for_bit_and_resumes_either_way() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let settings: [(DType, Configure); 5] = [
        (DType::F32, |b| b.adamw(adam())),
        (DType::F32, |b| b.sgd(0.05).momentum(0.9).clip_norm(0.5).compute_dtype(DType::BF16).micro_batches(2)),
        (DType::BF16, |b| b.adamw(adam())),
        (DType::F32, |b| b.adamw(adam()).optimizer_for(|name| name.ends_with("weight"), Muon::default(), 0.02)),
        (DType::BF16, |b| b.adamw(adam()).diloco(DiLoCo { inner_steps: 2, ..Default::default() })),
    ];
    for (index, (dtype, configure)) in settings.into_iter().enumerate() {
        for devices in [1, 3] {
            // Three steps, a checkpoint, and three more in a new trainer. The fifth batch is skipped.
            let run = |offloads: [bool; 2]| {
                let mut weights = Named::new();
                for (offloads, end) in offloads.into_iter().zip([3, 6]) {
                    let (vb, vars) = builder(dtype);
                    let dp = DataParallel::new(Mlp::new(&[4, 6, 3], vb)?, team(devices), 0)?;
                    let builder = configure(dp.trainer().vars(&vars));
                    let mut trainer = if offloads { builder.offload() } else { builder }.build()?;
                    if end == 6 {
                        trainer.load(&file)?;
                    }
                    for step in trainer.steps()..end {
                        let x = (batch(step, 9) * if step == 4 { f64::NAN } else { 1.0 })?;
                        trainer.step(&x, mlp_loss)?;
                    }
                    trainer.save(&file)?;
                    weights = snapshot(&vars);
                }
                anyhow::Ok(weights)
            };
            let expected = run([false, false])?;
            for offloads in [[true, false], [false, true]] {
                assert_eq!(run(offloads)?, expected, "setting {index} on {devices} devices, offloading {offloads:?}");
            }
        }
    }
    Ok(())
}

/// 256 weights of 4 KiB, and a trainer with twice that in state.
fn train(offloads: bool) -> Result<Vec<f64>> {
    let dp = DataParallel::new((0..256).map(|_| var(&[1f32; 1024])).collect::<Vec<_>>(), team(1), 0)?;
    let builder = dp.trainer().adamw(ParamsAdamW { lr: 0.25, weight_decay: 0.0, ..Default::default() });
    let mut trainer = if offloads { builder.offload() } else { builder }.build()?;
    trainer.step(batch(0, 4), |weights, _| weights[7].sum_all())?;
    Ok(values(&dp.module()[7]))
}

#[test]
#[ignore = "needs gpusim"]
fn state_that_fills_the_gpu_fits_when_offloaded_and_its_memory_comes_back() -> Result<()> {
    simulated(&["GPUSIM_MEMORY_MIB=2.5 GPUSIM_PINNED_MIB=3"], || {
        fails(train(false), &["cuda:0", "out of memory", "about 4.0 MiB of its 2.5", "fully_sharded` or `offload`"]);
        for _ in 0..2 {
            close(&train(true)?, &[0.75; 1024], 1e-6);
        }
        Ok(())
    })
}

#[test]
#[ignore = "needs gpusim"]
fn a_host_without_room_is_an_error_that_loses_nothing() -> Result<()> {
    simulated(&["GPUSIM_PINNED_MIB=1.5"], || {
        fails(train(true), &["cuda:0", "no room to pin 4096 more bytes", "leave out `offload`"]);
        close(&train(false)?, &[0.75; 1024], 1e-6);
        Ok(())
    })
}
