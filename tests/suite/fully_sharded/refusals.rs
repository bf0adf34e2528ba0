//! What a sharded model cannot do is an error that says so.

use super::*;

#[test]
fn settings_that_need_whole_weights_are_refused_at_build() -> Result<()> {
    let (dp, _) = Source::of(PLAN, DType::F32)?.start(2, true)?;
    fails(dp.trainer().optimizer(optim::Muon::default(), 0.02).build(), &["Muon", "embedding.weight", "fully sharded"]);
    fails(dp.trainer().sgd(0.1).ema(&VarMap::new(), 0.9).build(), &["`ema`", "fully sharded"]);
    fails(dp.trainer().sgd(0.1).diloco(DiLoCo::default()).build(), &["DiLoCo", "fully sharded"]);
    train(&mut dp.trainer().sgd(0.1).build()?, 1)
}

#[test]
fn only_steps_and_infer_run_it() -> Result<()> {
    let source = Source::of(PLAN, DType::F32)?;
    let (dp, weights) = source.start(2, true)?;
    let loss = |net: &Built<Net>, words| net.loss(words).map(Mean);
    fails(dp.call(words(0, 2), loss), &["fully sharded", "`infer`", "`trainer()`"]);
    fails(dp.verify(words(0, 2), loss), &["`verify`", "fully sharded"]);
    fails(dp.check_gradients(words(0, 2), loss), &["`check_gradients`", "fully sharded"]);
    fails(dp.module().loss(words(0, 2).to_device(&primary())?), &["`embedding.weight` is sharded", "`infer`"]);
    fails(replicate(dp.module(), &team(2)), &["`replicate`", "fully sharded"]);
    fails(source.wrap(&weights, team(2), false), &["fully sharded", "save them"]);
    fails(source.wrap(&weights, team(2), true), &["`weights` has already given", "open them again"]);
    Ok(())
}

#[test]
fn any_other_use_of_a_placeholder_names_its_weight_and_changes_nothing() -> Result<()> {
    type Misuse = fn(&Tensor, &Tensor) -> Candle<Tensor>;
    let misuses: [Misuse; 17] = [
        // These leave no graph that would show the weight.
        |table, _| table.sqr()?.sum(1)?.argmin(0),
        |table, _| table.ge(0.0),
        |table, x| Tensor::new(table.to_vec2::<f32>()?, x.device()),
        |table, x| x.broadcast_add(&table.detach().mean(0)?),
        |table, _| table.to_dtype(DType::F64),
        |table, _| table.t()?.contiguous(),
        |table, _| table + table,
        |table, _| Tensor::cat(&[table, table], 0),
        |table, x| table.index_select(&Tensor::new(&[1u32], x.device())?, 0),
        |table, _| nn::ops::softmax_last_dim(table),
        |table, _| Linear::new(table.clone(), None).forward(table),
        |table, x| x.flatten_to(1)?.matmul(&table.t()?),
        |table, x| x.broadcast_matmul(&table.t()?),
        |table, x| candle_nn::Linear::new(table.clone(), None).forward(x),
        |table, x| x.broadcast_add(&table.sqr()?.sum_all()?),
        |table, x| Linear::new(table.narrow(0, 0, 4)?, None).forward(x),
        |table, x| Recompute::new(table.clone()).forward_with(x, |table, x| x.broadcast_mul(&table.sum_all()?)),
    ];
    let source = Source::of(PLAN, DType::F32)?;
    for is_frozen in [false, true] {
        let weights = source.open(DType::F32)?.freeze(move |name| is_frozen && name == "embedding.weight");
        let dp = source.wrap(&weights, team(2), true)?;
        let mut trainer = dp.trainer().sgd(0.1).build()?;
        let before = trained(&weights);
        for misuse in misuses {
            let output =
                |net: &Built<Net>, words: Tensor| misuse(net.embedding.embeddings(), &net.hidden(&words, None)?);
            let named = ["`embedding.weight` is sharded", "as a tensor. Only", "`nn::Linear::new`"];
            fails(dp.infer(words(0, 2), output), &named);
            fails(trainer.step(words(0, 2), |net, words| output(net, words)?.to_dtype(DType::F32)?.mean_all()), &named);
            fails(trainer.step_with(words(0, 2), |net, x| Ok((net.loss(x.clone())?, output(net, x)?))), &named);
        }
        fails(dp.infer(words(0, 2), |net, _| net.blocks[0].layer().norm.forward(net.head.weight())), &["is sharded"]);
        assert!(dp.module().head.weight().to_vec2::<f32>().is_err());
        assert_eq!(trained(&weights), before);
    }

    let weights = Pretrained::empty(DType::F32, &primary());
    let join = |vb: VarBuilder| {
        let layers = [nn::linear(4, 4, vb.pp("a"))?, nn::linear(4, 4, vb.pp("b"))?, nn::linear(4, 4, vb.pp("c"))?];
        Tensor::cat(&[layers[0].weight(), layers[2].weight()], 0)
    };
    fails(DataParallel::fully_sharded(&weights, team(2), 0, join), &["`c.weight` is sharded", "weight (`a.weight`)"]);
    Ok(())
}

#[test]
fn weights_that_failed_to_build_can_be_used_again() -> Result<()> {
    let source = Source::of(PLAN, DType::F32)?;
    let weights = source.open(DType::F32)?;
    let wrap = |plan, devices| DataParallel::fully_sharded(&weights, devices, 0, move |vb| Net::new(plan, vb));
    fails(wrap(PLAN, Vec::new()), &["devices"]);
    fails(wrap(Plan { width: 7, ..PLAN }, team(2)), &["`embedding.weight` is [11, 6]", "[11, 7]"]);
    fails(wrap(Plan { blocks: 3, ..PLAN }, team(2)), &["has no `blocks.2.a.weight`"]);
    train(&mut wrap(PLAN, team(3))?.trainer().sgd(0.1).build()?, 1)
}

#[test]
fn a_model_without_our_layers_is_told_that_nothing_is_sharded() -> Result<()> {
    let (log, _guard) = Log::start(tracing::Level::WARN);
    let weights = Pretrained::empty(DType::F32, &primary());
    let dp = DataParallel::fully_sharded(&weights, team(2), 0, |vb| vb.get((2, 2), "table"))?;
    assert!(log.text().contains("shards only 0 of this model's 4 weights"));
    dp.trainer().sgd(1.0).build()?.step(batch(0, 2), |table, _| table.sum_all())?;
    assert_eq!(values(&weights.tensor("table")?), [-1.0; 4]);
    Ok(())
}
