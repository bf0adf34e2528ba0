//! KV caches and CPU attention: the same values as candle's, with a gradient.

use nn::attention::{AttnMask, flash_attn};
use nn::kv_cache;

use crate::support::*;

#[test]
fn caches_pass_gradients() -> Result<()> {
    let h = var(&[[[[1f32]]]]);
    let appended = [
        kv_cache::KvCache::new(2, 4).append(&h, &h)?.0,
        kv_cache::RotatingKvCache::new(2, 4).append(&h, &h)?.1,
        kv_cache::ConcatKvCache::new(2).append(&h, &h)?.0,
    ];
    for appended in appended {
        assert_eq!(values(h.add(&appended)?.backward()?.get(&h).unwrap()), [2.]);
    }
    Ok(())
}

/// Appends pieces that outgrow the cache, to ours and to candle's.
macro_rules! assert_appends_alike {
    ($cache:ident, $($argument:expr),*) => {
        let mut ours = kv_cache::$cache::new($($argument),*);
        let mut theirs = candle_nn::kv_cache::$cache::new($($argument),*);
        let mut pieces = Vec::new();
        for (step, tokens) in [2, 1, 3, 1, 6, 2].into_iter().enumerate() {
            pieces.push(Var::from_tensor(&random(step as u64, (2, 1, tokens, 3)))?);
            let piece = &pieces[step];
            let found = ours.append(piece, piece)?.0;
            close_tensors(&found, &theirs.append(&piece.detach(), &piece.detach())?.0, 0.0);
            // Half the square's gradient is the value itself, wherever the cache still holds it.
            let store = (found.sqr()? / 2.0)?.backward()?;
            let passed: f64 = pieces.iter().filter_map(|piece| store.get(piece)).flat_map(values).map(f64::abs).sum();
            close(&[passed], &[values(&found).into_iter().map(f64::abs).sum()], 1e-6);
        }
    };
}

#[test]
fn tracked_caches_hold_what_candles_do() -> Result<()> {
    assert_appends_alike!(KvCache, 2, 4);
    assert_appends_alike!(RotatingKvCache, 2, 4);
    assert_appends_alike!(ConcatKvCache, 2);
    Ok(())
}

#[test]
fn tracked_attention_equals_the_fused_one_and_finite_differences() -> Result<()> {
    for (rows, queries, heads) in [(1, 3, 1), (1, 1, 2), (2, 3, 2), (2, 1, 1)] {
        let inputs = [(queries, 2), (4, heads), (4, heads)].into_iter().zip(0..);
        let inputs =
            inputs.map(|((tokens, heads), seed)| Var::from_tensor(&seeded::normal(seed, (rows, tokens, heads, 4))?));
        let inputs = inputs.collect::<Candle<Vec<_>>>()?;
        for is_causal in [false, true] {
            let mask = || if is_causal { AttnMask::Causal { kv_offset: 4 - queries } } else { AttnMask::None };
            let attend = |q: &Tensor, k: &Tensor, v: &Tensor| flash_attn::<f32>(q, k, v, 0.5, mask(), None, None);
            let fused = attend(&inputs[0].detach(), &inputs[1].detach(), &inputs[2].detach())?;
            close_tensors(&attend(&inputs[0], &inputs[1], &inputs[2])?, &fused, 1e-4);
            let dp = DataParallel::new(inputs.clone(), devices::cpu(1), 0)?;
            let check = dp.check_gradients(batch(0, 1), |t, _| probe(&attend(&t[0], &t[1], &t[2])?))?;
            assert_eq!(check.to_string(), "finite differences show no wrong gradient in 3 variables");
        }
    }
    Ok(())
}

#[test]
fn scattered_and_interleaved_caches_hold_what_candles_do() -> Result<()> {
    let mut ours = kv_cache::ScatteredCacheBuilder::new(2, 4, DType::F32, &primary())?;
    let mut rings = ours.make_cache(1, 3)?;
    let mut their_rings =
        candle_nn::kv_cache::ScatteredCacheBuilder::new(2, 4, DType::F32, &primary())?.make_cache(1, 3)?;
    let mut interleaved = kv_cache::InterleavedKvCache::new(3);
    let mut their_interleaved = candle_nn::kv_cache::InterleavedKvCache::new(3);
    for (step, tokens) in [2, 1, 3].into_iter().enumerate() {
        let piece = Var::from_tensor(&random(step as u64, (2, 1, tokens, 3)))?;
        let places = ours.indices_and_mask(tokens, &[true, true])?;
        let found = rings.append(&piece, &piece, &places)?.1;
        close_tensors(&found, &their_rings.append(&piece.detach(), &piece.detach(), &places)?.1, 0.0);
        close_tensors(found.sqr()?.backward()?.get(&piece).unwrap(), &(piece.as_tensor() * 2.0)?, 1e-6);

        let [k, v] = [piece.narrow(0, 0, 1)?, piece.narrow(0, 1, 1)?];
        let found = interleaved.append(&k, &v)?;
        close_tensors(&found, &their_interleaved.append(&k.detach(), &v.detach())?, 0.0);
        close_tensors(found.sqr()?.backward()?.get(&piece).unwrap(), &(piece.as_tensor() * 2.0)?, 1e-6);
    }
    Ok(())
}

#[test]
fn tracked_attention_over_packed_sequences_equals_the_fused_one() -> Result<()> {
    let lengths = Tensor::new(&[3u32, 1, 4], &Device::Cpu)?;
    let slopes = Tensor::new(&[0.5f32, 0.25], &Device::Cpu)?;
    let x = Var::from_tensor(&seeded::normal(0, (3, 8, 2, 4))?)?;
    for (is_causal, left, right, slopes) in
        [(false, None, None, None), (true, None, None, Some(&slopes)), (false, Some(1), Some(2), None)]
    {
        let attend = |x: &Tensor| {
            let [q, k, v] = [x.get(0)?, x.get(1)?, x.get(2)?];
            nn::attention::flash_attn_varlen_cpu(
                &q, &k, &v, slopes, &lengths, &lengths, 4, 4, 0.5, is_causal, left, right,
            )
        };
        close_tensors(&attend(&x)?, &attend(&x.detach())?, 1e-4);
        let dp = DataParallel::new(x.clone(), devices::cpu(1), 0)?;
        assert!(dp.check_gradients(batch(0, 1), |x, _| probe(&attend(x)?))?.is_match());
    }
    Ok(())
}
