//! KV caches that pass gradients.
//!
//! candle's write in place, which cuts the graph. These do the same while nothing in them depends on a variable,
//! and are as fast. From the first tracked tensor until `reset`, they also build their contents as a graph.

use std::ops::{Deref, DerefMut};

use candle_core::{DType, Device, Result, Tensor, bail};
use candle_nn::kv_cache as original;
pub use candle_nn::kv_cache::*;

/// Declares a cache of one tensor around candle's, whose other getters it has through `Deref`.
macro_rules! cache {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $name {
            inner: original::$name,
            /// The whole buffer with its graph, once there is one.
            tracked: Option<Tensor>,
        }

        impl Deref for $name {
            type Target = original::$name;

            fn deref(&self) -> &Self::Target {
                &self.inner
            }
        }

        impl $name {
            /// An empty cache with room for `max_seq_len` entries along `dim`.
            pub fn new(dim: usize, max_seq_len: usize) -> Self {
                Self { inner: original::$name::new(dim, max_seq_len), tracked: None }
            }

            /// The whole buffer, unused room included.
            pub fn all_data(&self) -> &Option<Tensor> {
                if self.tracked.is_some() { &self.tracked } else { self.inner.all_data() }
            }

            /// The part of the buffer that is in use.
            pub fn current_data(&self) -> Result<Option<Tensor>> {
                let len = self.current_seq_len().min(self.max_seq_len());
                self.all_data().as_ref().map(|data| data.narrow(self.dim(), 0, len)).transpose()
            }

            /// Empties the cache.
            pub fn reset(&mut self) {
                self.inner.reset();
                self.tracked = None;
            }

            fn check_room(&self) -> Result<()> {
                if self.max_seq_len() == 0 {
                    bail!("a cache's `max_seq_len` is 0: it must be at least 1");
                }
                Ok(())
            }
        }
    };
}

cache! {
    /// A tensor that grows along one dimension.
    Cache
}

cache! {
    /// The last entries of a tensor, in a ring.
    RotatingCache
}

impl Cache {
    /// Adds `src` at the end.
    pub fn append(&mut self, src: &Tensor) -> Result<()> {
        self.check_room()?;
        let is_tracked = self.tracked.is_some() || src.track_op();
        let earlier = if is_tracked { self.current_data()? } else { None };
        self.inner.append(&src.detach().contiguous()?)?;
        if is_tracked {
            let current = Tensor::cat(&earlier.iter().chain([src]).collect::<Vec<_>>(), self.dim())?;
            self.tracked =
                Some(current.pad_with_zeros(self.dim(), 0, self.max_seq_len() - self.current_seq_len())?.contiguous()?);
        }
        Ok(())
    }
}

impl RotatingCache {
    /// Writes `src` over the oldest entries. Gives the cache's contents, or `src` if that alone fills it.
    pub fn append(&mut self, src: &Tensor) -> Result<Tensor> {
        self.check_room()?;
        if self.tracked.is_none() && !src.track_op() {
            return self.inner.append(src);
        }
        let dim = self.dim();
        let size = self.max_seq_len();
        let added = src.dim(dim)?;
        let ring = if added >= size {
            src.narrow(dim, added - size, size)?.contiguous()?
        } else {
            let all = match self.all_data() {
                Some(old) => Tensor::cat(&[old, src], dim)?,
                None => src.pad_with_zeros(dim, size, 0)?,
            };
            let source_of = |slot: usize| {
                Some((slot + size - self.offset()) % size).filter(|&nth| nth < added).map_or(slot, |nth| size + nth)
            };
            all.contiguous()?
                .index_select(&Tensor::from_iter((0..size).map(|slot| source_of(slot) as u32), src.device())?, dim)?
        };
        self.inner.append(&src.detach())?;
        let contents = ring.narrow(dim, 0, self.current_seq_len().min(size))?;
        self.tracked = Some(ring);
        Ok(if added >= size { src.clone() } else { contents })
    }
}

/// Declares a cache of keys and values.
macro_rules! pair {
    ($(#[$doc:meta])* $name:ident, $cache:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $name {
            k: $cache,
            v: $cache,
        }

        impl $name {
            /// An empty cache with room for `max_seq_len` entries along `dim`.
            pub fn new(dim: usize, max_seq_len: usize) -> Self {
                Self { k: $cache::new(dim, max_seq_len), v: $cache::new(dim, max_seq_len) }
            }

            /// The cache of keys.
            pub fn k_cache(&self) -> &$cache {
                &self.k
            }

            /// The cache of values.
            pub fn v_cache(&self) -> &$cache {
                &self.v
            }

            /// The cache of keys, to change.
            pub fn k_cache_mut(&mut self) -> &mut $cache {
                &mut self.k
            }

            /// The cache of values, to change.
            pub fn v_cache_mut(&mut self) -> &mut $cache {
                &mut self.v
            }

            /// The keys so far.
            pub fn k(&self) -> Result<Option<Tensor>> {
                self.k.current_data()
            }

            /// The values so far.
            pub fn v(&self) -> Result<Option<Tensor>> {
                self.v.current_data()
            }

            /// The number of entries that have been added.
            pub fn current_seq_len(&self) -> usize {
                self.k.current_seq_len()
            }

            /// Empties the cache.
            pub fn reset(&mut self) {
                self.k.reset();
                self.v.reset();
            }
        }
    };
}

pair! {
    /// Keys and values that grow along one dimension.
    KvCache, Cache
}

pair! {
    /// The last keys and values, for a sliding window.
    RotatingKvCache, RotatingCache
}

impl KvCache {
    /// Adds keys and values, and gives all so far.
    pub fn append(&mut self, k: &Tensor, v: &Tensor) -> Result<(Tensor, Tensor)> {
        self.k.append(k)?;
        self.v.append(v)?;
        Ok((self.k()?.unwrap_or_else(|| k.clone()), self.v()?.unwrap_or_else(|| v.clone())))
    }
}

impl RotatingKvCache {
    /// As [`RotatingCache::append`], for both.
    pub fn append(&mut self, k: &Tensor, v: &Tensor) -> Result<(Tensor, Tensor)> {
        Ok((self.k.append(k)?, self.v.append(v)?))
    }

    /// The place in the ring of the next entry.
    pub fn offset(&self) -> usize {
        self.k.offset()
    }

    /// The mask for attending to the cache after `seq_len` more entries.
    pub fn attn_mask(&self, seq_len: usize, device: &Device) -> Result<Option<Tensor>> {
        self.k.attn_mask(seq_len, device)
    }

    /// The position of each of the cache's entries after `seq_len` more.
    pub fn positions(&self, seq_len: usize) -> Vec<usize> {
        self.k.positions(seq_len)
    }
}

fn extended(earlier: Option<&Tensor>, new: &Tensor, dim: usize) -> Result<Tensor> {
    let new = new.contiguous()?;
    earlier.map_or(Ok(new.clone()), |earlier| Tensor::cat(&[earlier, &new], dim))
}

/// Keys and values that are joined anew at each step.
#[derive(Clone, Debug)]
pub struct ConcatKvCache {
    contents: Option<(Tensor, Tensor)>,
    dim: usize,
}

impl ConcatKvCache {
    /// An empty cache that grows along `dim`.
    pub fn new(dim: usize) -> Self {
        Self { contents: None, dim }
    }

    /// The number of entries.
    pub fn current_seq_len(&self) -> usize {
        self.k().and_then(|k| k.dims().get(self.dim).copied()).unwrap_or(0)
    }

    /// Whether nothing has been added.
    pub fn is_empty(&self) -> bool {
        self.contents.is_none()
    }

    /// The dimension along which it grows.
    pub fn dim(&self) -> usize {
        self.dim
    }

    /// Adds keys and values, and gives all so far.
    pub fn append(&mut self, k: &Tensor, v: &Tensor) -> Result<(Tensor, Tensor)> {
        let contents = (extended(self.k(), k, self.dim)?, extended(self.v(), v, self.dim)?);
        Ok(self.contents.insert(contents).clone())
    }

    /// Empties the cache.
    pub fn reset(&mut self) {
        self.contents = None;
    }

    /// The keys so far.
    pub fn k(&self) -> Option<&Tensor> {
        self.contents.as_ref().map(|(k, _)| k)
    }

    /// The values so far.
    pub fn v(&self) -> Option<&Tensor> {
        self.contents.as_ref().map(|(_, v)| v)
    }

    /// The keys, to change.
    pub fn k_mut(&mut self) -> Option<&mut Tensor> {
        self.contents.as_mut().map(|(k, _)| k)
    }

    /// The values, to change.
    pub fn v_mut(&mut self) -> Option<&mut Tensor> {
        self.contents.as_mut().map(|(_, v)| v)
    }

    /// The keys and the values.
    pub fn into_inner(self) -> Option<(Tensor, Tensor)> {
        self.contents
    }
}

/// One sequence's keys and values side by side, as `[tokens, heads, 2 * head_dim]`.
#[derive(Clone, Debug)]
pub struct InterleavedKvCache {
    kv: Option<Tensor>,
    head_dim: usize,
}

impl InterleavedKvCache {
    /// An empty cache.
    pub fn new(head_dim: usize) -> Self {
        Self { kv: None, head_dim }
    }

    /// The number of tokens.
    pub fn current_seq_len(&self) -> usize {
        self.kv().map_or(0, |kv| kv.dims()[0])
    }

    /// Whether nothing has been added.
    pub fn is_empty(&self) -> bool {
        self.kv.is_none()
    }

    /// Adds `[1, heads, tokens, head_dim]` keys and values, and gives all so far.
    pub fn append(&mut self, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        let by_token = |x: &Tensor| x.squeeze(0)?.transpose(0, 1)?.contiguous();
        let all = extended(self.kv(), &Tensor::cat(&[by_token(k)?, by_token(v)?], 2)?, 0)?;
        Ok(self.kv.insert(all).clone())
    }

    /// The contents.
    pub fn kv(&self) -> Option<&Tensor> {
        self.kv.as_ref()
    }

    /// The width of a head.
    pub fn head_dim(&self) -> usize {
        self.head_dim
    }

    /// Empties the cache.
    pub fn reset(&mut self) {
        self.kv = None;
    }
}

/// Keys and values in a ring for each row of a batch, whose rows may be at different positions.
#[derive(Clone, Debug)]
pub struct ScatteredKvCache {
    inner: original::ScatteredKvCache,
    /// The keys and the values with their graphs, once there are any.
    tracked: Option<(Tensor, Tensor)>,
}

impl ScatteredKvCache {
    /// Writes `[batch, heads, tokens, width]` keys and values where `iam` says, and gives the rings.
    pub fn append(&mut self, k: &Tensor, v: &Tensor, iam: &IndicesAndMask) -> Result<(Tensor, Tensor)> {
        let (batch, _, context, _) = self.k().dims4()?;
        let added = k.dim(2)?;
        if added >= context || self.tracked.is_none() && !k.track_op() && !v.track_op() {
            return self.inner.append(k, v, iam);
        }
        // `iam` hides its indices, so a cache of token numbers, counted from 1, shows where each token goes.
        let device = k.device();
        let numbers =
            Tensor::arange(1f32, (added + 1) as f32, device)?.reshape((1, 1, added, 1))?.repeat((batch, 1, 1, 1))?;
        let mut probe = original::ScatteredCacheBuilder::new(batch, context, DType::F32, device)?.make_cache(1, 1)?;
        let (placed, _) = probe.append(&numbers, &numbers, iam)?;
        let unchanged =
            Tensor::arange(0f32, context as f32, device)?.reshape((1, 1, context, 1))?.broadcast_as(placed.shape())?;
        let sources =
            placed.gt(0.0)?.where_cond(&(&placed + (context - 1) as f64)?, &unchanged)?.to_dtype(DType::U32)?;
        let write = |old: &Tensor, new: &Tensor| {
            Tensor::cat(&[old, new], 2)?.contiguous()?.gather(&sources.broadcast_as(old.shape())?.contiguous()?, 2)
        };
        let rings = (write(self.k(), k)?, write(self.v(), v)?);
        Ok(self.tracked.insert(rings).clone())
    }

    /// The rings of keys.
    pub fn k(&self) -> &Tensor {
        self.tracked.as_ref().map_or(self.inner.k(), |(k, _)| k)
    }

    /// The rings of values.
    pub fn v(&self) -> &Tensor {
        self.tracked.as_ref().map_or(self.inner.v(), |(_, v)| v)
    }
}

/// Makes [`ScatteredKvCache`]s, and keeps each row's position. It has the methods of candle's through `Deref`.
#[derive(Clone, Debug)]
pub struct ScatteredCacheBuilder(original::ScatteredCacheBuilder);

impl ScatteredCacheBuilder {
    /// For `batch_size` rings of `context` tokens.
    pub fn new(batch_size: usize, context: usize, dtype: DType, device: &Device) -> Result<Self> {
        original::ScatteredCacheBuilder::new(batch_size, context, dtype, device).map(Self)
    }

    /// An empty cache.
    pub fn make_cache(&self, num_heads: usize, head_dim: usize) -> Result<ScatteredKvCache> {
        Ok(ScatteredKvCache { inner: self.0.make_cache(num_heads, head_dim)?, tracked: None })
    }
}

impl Deref for ScatteredCacheBuilder {
    type Target = original::ScatteredCacheBuilder;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for ScatteredCacheBuilder {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}
