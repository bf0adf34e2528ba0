//! `verify` tells the usual mistakes apart, on one device too.

use crate::support::*;

#[test]
fn a_sound_model_matches_and_is_left_as_it_was() -> Result<()> {
    for n in [1, 3] {
        let (vb, vars) = builder(DType::F32);
        let dp = DataParallel::new((Mlp::new(&[4, 3], vb.clone())?, sync_batch_norm(3, 1e-5, vb)?), team(n), 0)?;
        let before = snapshot(&vars);
        let x = Var::from_tensor(&random(0, (7, 4)))?;
        let verdict =
            dp.verify(&x, |(mlp, norm), x| Ok((norm.forward_t(&mlp.forward(&x)?, true)?, Keep(x.t()?), Each(x))))?;
        assert!(verdict.is_match(), "{verdict}");
        assert_eq!(snapshot(&vars), before);
    }
    Ok(())
}

#[test]
fn each_cause_is_named() -> Result<()> {
    for n in [1, 2] {
        let dp = bare(n, 0);
        let x = random(0, (4, 6));
        let expect = |verdict: Verdict, cause, words: &[&str]| {
            assert_eq!((verdict.is_match(), verdict.cause()), (false, Some(cause)), "{verdict}");
            fails(Err::<(), _>(verdict), words);
        };
        expect(dp.verify(&x, |_, x| candle_nn::ops::dropout(&x, 0.5))?, Cause::Randomness, &["random"]);
        expect(dp.verify(&x, |_, x| x.cumsum(0))?, Cause::WrongDim(1), &["`dim` = 1", "`output`"]);
        expect(dp.verify(&x, |_, x| x.t()?.flatten_all())?, Cause::RowOrder, &["row order"]);
        expect(
            bare(n, 1).verify(&x, |_, x| Ok(Concat(0, x.cumsum(0)?.flatten_all()?)))?,
            Cause::RowOrder,
            &["row order", "Merged"],
        );
        expect(
            dp.verify(&x, |_, x| Ok(((), x.broadcast_sub(&x.mean_all()?)?)))?,
            Cause::MixesRows,
            &["mixes rows", "`output.1`"],
        );
    }
    Ok(())
}

#[test]
fn a_wrong_gradient_is_found_behind_a_right_output() -> Result<()> {
    let dp = DataParallel::new(vec![var(2f32).into_inner()], team(2), 0)?;
    let verdict =
        dp.verify(random(0, 4), |m, x| x.broadcast_mul(&if index() == 0 { m[0].clone() } else { m[0].detach() }))?;
    let text = verdict.to_string();
    assert!(!verdict.is_match() && text.contains("the gradient of `0`") && !text.contains("`output`"), "{text}");
    Ok(())
}

#[test]
fn a_kept_state_is_an_input_and_items_alone_prove_nothing() -> Result<()> {
    for n in [1, 3] {
        let dp = bare(n, 0);
        let x = random(0, (5, 2));
        let state = dp.call(&x, |_, x| Ok(Keep(x.t()?)))?;
        assert!(dp.verify((&x, &state), |_, (x, state)| x + state.t()?)?.is_match());
        fails(dp.verify(&x, |_, x| Ok(Items(x.to_vec2::<f32>()?))), &["nothing to compare"]);
    }
    Ok(())
}

#[test]
fn rounding_in_bf16_is_no_fault() -> Result<()> {
    let dp = DataParallel::new(Var::from_tensor(&random(1, 5))?, team(3), 0)?;
    let in_bf16 =
        |w: &Var, x: Tensor| x.to_dtype(DType::BF16)?.broadcast_mul(&w.to_dtype(DType::BF16)?)?.to_dtype(DType::F32);
    let verdict = dp.verify(random(0, (11, 5)), in_bf16)?;
    assert!(verdict.is_match(), "{verdict}");
    let verdict =
        dp.verify(random(0, (11, 5)), |w, x| in_bf16(w, x.broadcast_sub(&x.mean_all()?.affine(9.0, 0.0)?)?))?;
    assert_eq!(verdict.cause(), Some(Cause::MixesRows));
    Ok(())
}

#[test]
fn shares_that_leave_every_row_on_one_device_hide_nothing() -> Result<()> {
    for shares in [[1.0, 0.0], [0.0, 1.0], [100.0, 1.0]] {
        let mut dp = bare(2, 0);
        dp.set_shares(&shares)?;
        assert_eq!(dp.verify(random(0, 4), |_, x| x.broadcast_sub(&x.mean_all()?))?.cause(), Some(Cause::MixesRows));
    }
    Ok(())
}
