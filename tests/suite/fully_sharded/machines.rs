//! Small GPUs, full hosts and faulty links.

use super::*;
use crate::gpus::{setting, simulated};

const LAYERS: usize = 64;
/// A layer then has 144 KiB, and all have 9 MiB.
const WIDTH: usize = 192;

fn build_stack(vb: VarBuilder<'static>) -> Candle<Vec<Linear>> {
    (0..LAYERS).map(|layer| nn::linear_no_bias(WIDTH, WIDTH, vb.pp(layer))).collect()
}

fn step_stack(dp: &DataParallel<Built<Vec<Linear>>>, rows: usize, offloads: bool) -> Result<()> {
    let builder = dp.trainer().adamw(adam());
    let mut trainer = if offloads { builder.offload() } else { builder }.build()?;
    let x = Tensor::ones((rows, WIDTH), DType::F32, &Device::Cpu)?;
    trainer.step(&x, |layers, x| layers.iter().try_fold(x, |x, layer| layer.forward(&x)?.tanh())?.mean_all())?;
    Ok(trainer.save(NamedTempFile::new()?)?)
}

#[test]
#[ignore = "needs gpusim"]
fn gpus_that_are_smaller_than_the_model_train_it_and_each_error_says_what_would_help() -> Result<()> {
    simulated(&["GPUSIM_MEMORY_MIB=6", "GPUSIM_MEMORY_MIB=6 GPUSIM_LINK=none"], || {
        let whole = Pretrained::empty(DType::F32, &primary());
        let refused = DataParallel::from_builder(whole.builder(), team(4), 0, build_stack).map(drop);
        fails(refused, &["cuda:0 is out of memory", "147456 bytes", "`DataParallel::fully_sharded`"]);
        drop(whole);

        let weights = Pretrained::empty(DType::F32, &primary());
        let dp = DataParallel::fully_sharded(&weights, team(4), 0, build_stack)?;
        let before = weights.tensor("0.weight")?;
        let needs = ["out of memory", "about 9.0 MiB of its 6.0", "use `offload`", "micro-batches do not help"];
        fails(step_stack(&dp, 4, false), &needs);
        fails(step_stack(&dp, 400, true), &["out of memory", "about 2.2 MiB", "`Recompute`", "`micro_batches`"]);
        close_tensors(&weights.tensor("0.weight")?, &before, 0.0);
        step_stack(&dp, 4, true)?;
        assert_ne!(values(&weights.tensor("0.weight")?), values(&before));
        Ok(())
    })
}

#[test]
#[ignore = "needs gpusim"]
fn gradients_leave_at_once_beside_a_loss_without_weight_or_a_collective() -> Result<()> {
    simulated(&[""], || {
        let weights = Pretrained::empty(DType::F32, &primary());
        let dp = DataParallel::fully_sharded(&weights, team(4), 0, build_stack)?;
        let mut trainer = dp.trainer().sgd(0.1).build()?;
        let x = Tensor::ones((4, WIDTH), DType::F32, &Device::Cpu)?;
        for has_collective in [false, true] {
            let peak = || (0..4).map(|gpu| simulator::counter("peak_memory", gpu).unwrap()).fold(0.0, f64::max);
            peak();
            let before = simulator::counter("memory", 1).unwrap();
            trainer.step(&x, |layers, x| {
                let y = layers.iter().try_fold(x, |x, layer| layer.forward(&x)?.tanh())?;
                let y = if has_collective { collective::all_sum(&layers[index()].forward(&y)?)? } else { y };
                Ok(Weighted(y.mean_all()?, if index() == 2 && !has_collective { 0.0 } else { 1.0 }))
            })?;
            // A quarter of the model is this GPU's sums. A sixteenth of the weights and of the gradients is under way.
            let share = (peak() - before) / (4 * LAYERS * WIDTH * WIDTH) as f64;
            assert!(share < 0.55, "{share} of the model");
        }
        Ok(())
    })
}

#[test]
#[ignore = "needs gpusim"]
fn a_tied_table_crosses_the_links_once_in_a_forward() -> Result<()> {
    simulated(&[""], || {
        let (dp, _) = Source::of(Plan { blocks: 1, ..PLAN }, DType::F32)?.start(3, true)?;
        let received = || {
            dp.infer(words(0, 1), |net, words| net.scores(words))?;
            anyhow::Ok(counted("peer_bytes_received", 1))
        };
        // The first call shows the order. The primary has 24 of the table's 66 floats, and 16 of each layer's 36 or 30.
        let before = received()?;
        assert_eq!(received()? - before, 4.0 * f64::from(42 + 2 * 20 + 3 * 14));
        Ok(())
    })
}

#[test]
#[ignore = "needs gpusim"]
fn a_host_without_room_to_pin_is_an_error_that_loses_nothing() -> Result<()> {
    simulated(&["GPUSIM_PINNED_MIB=16"], || {
        let weights = Pretrained::empty(DType::F32, &primary());
        let dp = DataParallel::fully_sharded(&weights, team(1), 0, build_stack)?;
        let before = weights.tensor("63.weight")?;
        fails(step_stack(&dp, 1, true), &["no room to pin", "more bytes", "leave out `offload`"]);
        close_tensors(&weights.tensor("63.weight")?, &before, 0.0);
        step_stack(&dp, 1, false)
    })
}

#[test]
#[ignore = "needs gpusim"]
fn offloading_under_another_trainer_is_refused() -> Result<()> {
    simulated(&[""], || {
        let (dp, _) = Source::of(PLAN, DType::F32)?.start(2, true)?;
        let first = dp.trainer().sgd(0.1).build()?;
        fails(dp.trainer().sgd(0.1).offload().build(), &["`offload` would move", "drop that trainer"]);
        drop(first);
        train(&mut dp.trainer().sgd(0.1).offload().build()?, 1)
    })
}

#[test]
#[ignore = "needs gpusim"]
fn whenever_a_link_starts_to_lose_data_the_run_is_told_and_goes_on_right() -> Result<()> {
    // The tests at start-up make 12 copies, the call about 40, `accumulate` 120, and each step 100.
    let starts = [12, 40, 60, 130, 150, 190, 260, 290, 330];
    simulated(&starts.map(|start| format!("GPUSIM_LOSE=1:{start} START={start}")), || {
        let source = Source::of(Plan { blocks: 1, ..PLAN }, DType::F32)?;
        let run = |devices, is_sharded| {
            let (dp, weights) = source.start(devices, is_sharded)?;
            let mut errors = 0;
            let mut note = |error: Error| {
                assert!(error.to_string().contains("lost data"), "{error}");
                errors += 1;
            };
            let infer = || dp.infer(words(0, 3), |net, words| net.scores(words));
            let scores = infer().map_err(&mut note).or_else(|()| infer())?;
            let mut trainer = dp.trainer().adamw(adam()).build()?;
            let loss = |net: &Built<Net>, words| net.loss(words);
            while trainer.steps() < 2 {
                let step = trainer.steps();
                let mut attempt = || {
                    if step == 0 {
                        trainer.accumulate(words(9, 3), loss)?;
                    }
                    trainer.step(words(step, 3), loss).and_then(|_| trainer.skipped())
                };
                attempt().map_err(&mut note).ok();
            }
            anyhow::Ok((trained(&weights), values(&scores), errors))
        };
        let [found, expected] = [run(3, true)?, run(1, false)?];
        assert_eq!(found.2, 1, "from copy {} on", setting("START"));
        close_named(&found.0, &expected.0, 1e-4);
        close(&found.1, &expected.1, 1e-5);
        Ok(())
    })
}
