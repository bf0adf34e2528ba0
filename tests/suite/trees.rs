//! Every input and output wrapper, the containers, and the derives.

use std::collections::{BTreeMap, HashMap};

use candle_nn::rnn::{GRUState, LSTMState};
use proptest::prelude::*;

use crate::support::*;

fn rows_of(dp: &DataParallel<()>, rows: usize) -> Vec<(usize, usize)> {
    let sizes = |_: &(), items: Vec<()>| Ok(Items(vec![(index(), items.len())]));
    dp.infer(Items(vec![(); rows]), sizes).unwrap()
}

proptest! {
    #![proptest_config(quick())]

    #[test]
    fn gather_undoes_scatter(shape in prop::collection::vec(1..7usize, 1..4), dim in 0..3usize, n in 1..9usize, turned: bool) {
        let dim = dim % shape.len();
        let source = Var::from_tensor(&random(3, shape.as_slice()))?;
        let x = source.transpose(0, if turned { shape.len() - 1 } else { 0 })?;
        let shards = scatter(&x, &team(n), dim)?;
        let sizes: Vec<usize> = shards.iter().map(|shard| shard.dims()[dim]).collect();
        prop_assert_eq!(sizes.len(), n.min(x.dims()[dim]));
        prop_assert!(sizes.is_sorted_by(|a, b| a >= b) && sizes[0] - sizes[sizes.len() - 1] <= 1 && shards.iter().all(Tensor::is_contiguous));
        let joined = gather(shards, &primary(), dim)?;
        close_tensors(&joined, &x, 0.0);
        close_tensors(probe(&joined)?.backward()?.get(&source).unwrap(), probe(&x)?.backward()?.get(&source).unwrap(), 0.0);
    }

    #[test]
    fn merged_rows_come_back_in_order(steps in 1..5usize, rows in 1..8usize, n in 1..6usize) {
        let source = Var::from_tensor(&random(4, (steps * rows, 2)))?;
        let (same, unmerged) = bare(n, 0).call(Merged(steps, &source), |_, x| Ok((Merged(steps, x.clone()), Along(1, x.reshape((steps, (), 2))?))))?;
        close_tensors(&same, &source, 0.0);
        close_tensors(&unmerged.flatten_to(1)?, &source, 0.0);
        close_tensors(probe(&same)?.backward()?.get(&source).unwrap(), probe(&source)?.backward()?.get(&source).unwrap(), 0.0);
    }

    #[test]
    fn shares_lose_no_row(shares in prop::collection::vec(0.01..10f64, 3), rows in 1..200usize) {
        let mut dp = bare(3, 0);
        dp.set_shares(&shares)?;
        let found = rows_of(&dp, rows);
        prop_assert_eq!(found.iter().map(|(_, rows)| rows).sum::<usize>(), rows);
        for (rank, count) in found {
            prop_assert!((count as f64 - rows as f64 * shares[rank] / shares.iter().sum::<f64>()).abs() < 1.0);
        }
    }

    #[test]
    fn two_level_shards_are_disjoint_and_complete(len in 0..300usize, islands in 1..5usize, each in 1..5usize, seed: Option<u64>, epoch in 0..3usize) {
        for (islands, each) in [(islands, each), (2, 4), (3, 2)] {
            let all = seed.map_or(Sampler::new(len), |seed| Sampler::new(len).shuffle(seed));
            let shards = (0..islands * each).map(|at| Ok(all.shard(at / each, islands)?.shard(at % each, each)?.epoch(epoch)));
            let shards = shards.collect::<candle_data_parallel::Result<Vec<_>>>()?;
            prop_assert!(shards.iter().all(|a| shards.iter().all(|b| a.len() <= b.len() + 1)));
            let mut seen = shards.concat();
            seen.sort();
            prop_assert_eq!(seen, (0..len).collect::<Vec<_>>());
        }
    }
}

#[test]
fn a_sampler_shuffles_by_seed_and_epoch() {
    let all = Sampler::new(50);
    assert_eq!(all.epoch(3), (0..50).collect::<Vec<_>>());
    assert_eq!(all.shuffle(1).epoch(0), all.shuffle(1).epoch(0));
    assert!(all.shuffle(1).epoch(0) != all.shuffle(1).epoch(1) && all.shuffle(1).epoch(0) != all.shuffle(2).epoch(0));
    fails(all.shard(2, 2), &["`index` 2", "`count` 2"]);
    fails(all.shard(0, 0), &["at least one"]);
}

#[test]
fn rows_go_by_largest_remainder() -> Result<()> {
    let mut dp = bare(4, 0);
    assert_eq!(rows_of(&dp, 9), [(0, 3), (1, 2), (2, 2), (3, 2)]);
    assert_eq!(dp.infer(Items(vec![(); 2]), |_, _| Ok(Items(vec![replica().unwrap().count()])))?, [2, 2]);
    dp.set_shares(&[2.0, 2.0, 2.0, 1.0])?;
    assert_eq!(rows_of(&dp, 8), [(0, 3), (1, 2), (2, 2), (3, 1)]);
    dp.set_shares(&[0.0, 1.0, 0.0, 3.0])?;
    assert_eq!(rows_of(&dp, 8), [(1, 2), (3, 6)]);
    assert!(replica().is_none());
    Ok(())
}

#[test]
fn a_resting_primary_still_gets_the_gradient() -> Result<()> {
    let (mut dp, vars) = mlp(3);
    dp.set_shares(&[0.0, 1.0, 2.0])?;
    let x = random(0, (5, 4));
    close_named(
        &gradients(&vars, &probe(&dp.forward(&x)?)?.backward()?),
        &gradients(&vars, &probe(&dp.module().forward(&x)?)?.backward()?),
        1e-5,
    );
    Ok(())
}

#[test]
fn containers_nest_in_both_directions() -> Result<()> {
    let x = random(0, (5, 2));
    let input = (
        vec![x.clone()],
        [&x, &x],
        Some(&x),
        None::<Tensor>,
        HashMap::from([("k", &x)]),
        BTreeMap::from([(7, (&x,))]),
        (),
    );
    let (list, array, some, none, hashed, sorted, ()) = bare(3, 0).call(&input, |_, shard| Ok(shard))?;
    for found in [&list[0], &array[1], &some.unwrap(), &hashed["k"], &sorted[&7].0] {
        close_tensors(found, &x, 0.0);
    }
    assert!(none.is_none());
    Ok(())
}

#[test]
fn recurrent_states_keep_their_rows_on_zero() -> Result<()> {
    let h = random(0, (5, 3));
    let x = random(1, (2, 5));
    let input = (&x, LSTMState::new(h.clone(), h.clone()), GRUState { h: h.clone() });
    let (_, lstm, gru) = bare(2, 1).call(input, |_, shard| Ok(shard))?;
    [lstm.c, gru.h].iter().for_each(|found| close_tensors(found, &h, 0.0));
    Ok(())
}

#[test]
fn host_inputs_and_items() -> Result<()> {
    let x = var(&[[1f32, 2., 3.]]);
    let lengths = tensor(&[4u32, 5, 6]);
    let input = (Host(&x), Host(Along(0, &lengths)), Items(vec!["a", "b", "c"]));
    let (doubled, labels) = bare(2, 1).call(input, |_, (x, lengths, names)| {
        assert!(x.device().is_cpu() && lengths.device().is_cpu());
        Ok((
            (x * 2.0)?,
            Items(
                names.iter().zip(lengths.to_vec1::<u32>()?).map(|(name, length)| format!("{name}{length}")).collect(),
            ),
        ))
    })?;
    assert_eq!(labels, ["a4", "b5", "c6"]);
    assert!(doubled.device().same_device(&primary()));
    assert_eq!(values(doubled.backward()?.get(&x).unwrap()), [2., 2., 2.]);
    Ok(())
}

#[test]
fn concat_each_and_sum_carry_gradients() -> Result<()> {
    let x = var(&[1f32, 2., 3.]);
    let (ragged, each, sum) =
        bare(2, 0).call(&x, |_, x| Ok((Concat(0, x.repeat(index() + 1)?), Each(x.sqr()?), Sum(x.sum_all()?))))?;
    assert_eq!(
        (values(&ragged), values(&each[0]), values(&each[1]), scalar(&sum)),
        (vec![1., 2., 3., 3.], vec![1., 4.], vec![9.], 6.0)
    );
    let loss = ((ragged.sum_all()? + each[1].sum_all()?)? + (sum * 10.0)?)?;
    assert_eq!(values(loss.backward()?.get(&x).unwrap()), [11., 11., 18.]);
    Ok(())
}

#[test]
fn a_shard_of_weight_zero_is_left_out() -> Result<()> {
    let dp = bare(2, 0);
    let x = var(&[4f32, f32::NAN]);
    let mean = |weights: [f64; 2]| dp.call(&x, |_, x| Ok(Weighted(x.sqr()?.sum_all()?, weights[index()])));
    assert_eq!(
        (scalar(&mean([2.0, 0.0])?), values(mean([2.0, 0.0])?.backward()?.get(&x).unwrap())),
        (16.0, vec![8., 0.])
    );
    // One device would give zeros, and so weight decay, to a weight that only such rows use.
    let weights = DataParallel::new(vec![var(1f32).into_inner(), var(1f32).into_inner()], team(2), 0)?;
    let store = weights
        .call(x.detach(), |w, x| Ok(Weighted(x.sum_all()?.mul(&w[index()])?, [1.0, 0.0][index()])))?
        .backward()?;
    assert_eq!(weights.module().iter().map(|w| scalar(store.get(w).unwrap())).collect::<Vec<_>>(), [4., 0.]);
    fails(mean([1.0, -1.0]), &["-1", "replica 1"]);
    fails(mean([0.0, 0.0]), &["0 on every replica"]);
    Ok(())
}

#[test]
fn outputs_are_checked_on_any_number_of_devices() -> Result<()> {
    for n in [1, 2] {
        let dp = bare(n, 0);
        let x = random(0, (6, 2));
        close_tensors(&dp.call(&x, |_, x| x.flatten_all())?, &x.flatten_all()?, 0.0);
        fails(dp.call(&x, |_, x| Ok((x.clone(), x.mean_all()?))), &["`output.1`", "shape []", "`Mean(t)`", "`Sum(t)`"]);
        fails(dp.call(&x, |_, x| x.t()), &["`Along(1, t)`"]);
        fails(dp.call((&x, Along(1, x.t()?)), |_, (x, _)| x.flatten_all()), &["`Merged(2, t)`"]);
        fails(dp.call(Merged(3, &x), |_, x| Ok(x)), &["`Merged(3, t)`"]);
        fails(dp.call(Merged(4, &x), |_, _| Ok(())), &["[6, 2]", "4 steps"]);
        fails(dp.call(&x, |_, x| Ok(Merged(0, x))), &["0 steps"]);
    }
    Ok(())
}

#[test]
fn replicas_must_return_the_same_structure() {
    let dp = bare(2, 0);
    let x = random(0, (4, 2));
    fails(dp.call(&x, |_, x| Ok(vec![x; index() + 1])), &["same structure", "length"]);
    fails(dp.call(&x, |_, x| Ok(((), (index() == 1).then_some(x)))), &["`output.1`", "None"]);
    fails(dp.call(&x, |_, x| Ok(HashMap::from([(index(), x)]))), &["keys"]);
    fails(dp.call(&x, |_, x| x.narrow(1, 0, index() + 1)), &["[2, 1]", "[2, 2]"]);
    fails(dp.call(&x, |_, x| x.to_dtype([DType::F32, DType::F64][index()])), &["F32", "F64"]);
}

#[test]
fn a_kept_state_stays_in_place_and_fits_one_split() -> Result<()> {
    let mut dp = bare(3, 1);
    let x = var(&[[1f32, 2., 3., 4.]]);
    let add = |_: &(), (x, total): (Tensor, Option<Tensor>)| {
        assert!(total.iter().all(|total| !total.track_op() && total.device().same_device(x.device())));
        Ok(Keep(total.map_or(Ok(x.clone()), |total| total + &x)?))
    };
    let first = dp.call((&x, None::<Sharded>), add)?;
    let second = dp.call((&x, Some(first.clone())), add)?;
    fails(dp.call((x.narrow(1, 0, 3)?, Some(&second)), add), &["`input.1`", "Sharded"]);
    dp.set_shares(&[1.0, 1.0, 2.0])?;
    fails(dp.call((&x, Some(&second)), add), &["[2, 1, 1]", "[1, 1, 2]"]);
    drop(dp);
    assert_eq!((values(&first.gather(1)?), values(&second.gather(1)?)), (vec![1., 2., 3., 4.], vec![2., 4., 6., 8.]));
    fails(second.gather(0), &["`dim` 0"]);
    Ok(())
}

#[derive(Scatter)]
struct Request<T> {
    x: T,
    #[scatter(dim = 1)]
    state: Option<Tensor>,
    #[scatter(whole)]
    scale: Tensor,
}

#[derive(Gather)]
struct Reply(Tensor, #[gather(dim = 1)] Option<Tensor>, #[gather(mean)] Tensor, #[gather(sum)] Tensor);

#[test]
fn derived_inputs_and_outputs() -> Result<()> {
    let request = Request { x: tensor(&[1f32, 2., 6.]), state: Some(random(0, (2, 3))), scale: tensor(&[10f32]) };
    let Reply(scaled, state, mean, sum) = bare(2, 0)
        .call(&request, |_, r| Ok(Reply(r.x.broadcast_mul(&r.scale)?, r.state, r.x.mean_all()?, r.x.sum_all()?)))?;
    close(&[values(&scaled), values(&mean), values(&sum)].concat(), &[10., 20., 60., 3., 9.], 1e-6);
    close_tensors(&state.unwrap(), request.state.as_ref().unwrap(), 0.0);
    fails(scatter(Request { state: Some(random(0, (2, 4))), ..request }, &team(2), 0), &["`input.x`", "`input.state`"]);
    Ok(())
}
