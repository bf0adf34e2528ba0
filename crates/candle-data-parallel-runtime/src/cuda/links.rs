//! Finds out, once for each pair of GPUs, whether a peer copy can be trusted.

use std::collections::BTreeMap;
use std::sync::Once;

use candle_core::{DType, Tensor};
use cudarc::driver::{DriverError, result, sys};
use parking_lot::RwLock;

use super::driver::Span;
use super::{Gpu, Stream};
use crate::{Link, Result, warn};

const TEST_WORDS: u32 = 16 << 10;

/// How bytes get from one GPU to the other, in either direction.
pub fn link(from: &'static Gpu, to: &'static Gpu) -> Result<Link> {
    static KNOWN: RwLock<BTreeMap<(usize, usize), Link>> = RwLock::new(BTreeMap::new());
    static WARNED: Once = Once::new();
    let pair = (from.ordinal.min(to.ordinal), from.ordinal.max(to.ordinal));
    if from.ordinal == to.ordinal {
        return Ok(Link::Local);
    }
    if let Some(link) = KNOWN.read().get(&pair) {
        return Ok(*link);
    }
    let mut known = KNOWN.write();
    if let Some(link) = known.get(&pair) {
        return Ok(*link);
    }
    let link = examine(from, to)?;
    if link == Link::Corrupt {
        WARNED.call_once(|| {
            warn(&format!(
                "cuda:{} claims peer access to cuda:{}, but a test copy arrived corrupted; copies over such links \
                 go through host memory instead. The usual cause is the IOMMU or PCIe ACS: see the `doctor` example",
                to.ordinal, from.ordinal
            ))
        });
    }
    Ok(*known.entry(pair).or_insert(link))
}

/// Access is granted both ways before either is tested, since a grant can change how a pool behaves.
fn examine(a: &'static Gpu, b: &'static Gpu) -> Result<Link> {
    // Granting can fail on a sound machine: a GPU has eight peers at most.
    if !claims_access(a, b)? || !claims_access(b, a)? || set_access(a, b, true).is_err() {
        return Ok(Link::Host);
    }
    if set_access(b, a, true).is_err() {
        return set_access(a, b, false).map(|()| Link::Host);
    }
    if delivers(a, b)? && delivers(b, a)? {
        return Ok(Link::Peer);
    }
    set_access(a, b, false).and(set_access(b, a, false)).map(|()| Link::Corrupt)
}

fn claims_access(owner: &Gpu, reader: &Gpu) -> Result<bool> {
    let mut claimed = 0;
    // SAFETY: both devices are open, and the call writes one integer.
    reader.call("asking about peer access", || unsafe {
        sys::cuDeviceCanAccessPeer(&raw mut claimed, reader.context.cu_device(), owner.context.cu_device()).result()
    })?;
    Ok(claimed != 0)
}

/// Plain allocations follow the context's peer access, and pooled ones the pool's.
fn set_access(owner: &Gpu, reader: &Gpu, allowed: bool) -> Result<()> {
    use sys::CUmemAccess_flags::{CU_MEM_ACCESS_FLAGS_PROT_NONE, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    reader.call("setting peer access", || {
        let peer = owner.context.cu_ctx();
        // SAFETY: both contexts are retained for the life of the process.
        let outcome =
            unsafe { if allowed { sys::cuCtxEnablePeerAccess(peer, 0) } else { sys::cuCtxDisablePeerAccess(peer) } };
        if outcome != sys::CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED {
            outcome.result()?;
        }
        if !owner.context.has_async_alloc() {
            return Ok::<_, DriverError>(());
        }
        // CUDA versions declare the location's second field differently, but lay it out alike.
        let location = [sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32, reader.ordinal as i32];
        let access = sys::CUmemAccessDesc {
            // SAFETY: a `CUmemLocation` is a valid location type followed by a device ordinal.
            location: unsafe { std::mem::transmute::<[i32; 2], sys::CUmemLocation>(location) },
            flags: if allowed { CU_MEM_ACCESS_FLAGS_PROT_READWRITE } else { CU_MEM_ACCESS_FLAGS_PROT_NONE },
        };
        // SAFETY: the device is open, and the list has the one entry that the count says.
        unsafe {
            sys::cuMemPoolSetAccess(result::device::get_mem_pool(owner.context.cu_device())?, &access, 1).result()
        }
    })
}

/// Sends a pattern over the link, with the same call and the same kind of memory as real traffic.
fn delivers(from: &'static Gpu, to: &'static Gpu) -> Result<bool> {
    let _restore = to.bind()?;
    let salt = (from.ordinal * 64 + to.ordinal) as u32;
    let pattern: Vec<u32> = (0..TEST_WORDS).map(|word| (word ^ salt).wrapping_mul(0x9e37_79b1) | 1).collect();
    let sender = from.handle(0)?;
    let receiver = to.handle(0)?;
    let source = Tensor::new(pattern.as_slice(), &sender)?;
    let target = Tensor::zeros(pattern.len(), DType::U32, &receiver)?;
    sender.synchronize()?;
    let stream = Stream::of(receiver.as_cuda_device()?)?;
    stream.copy_from_peer(Span::of(&target)?, Span::of(&source)?)?;
    stream.synchronize()?;
    Ok(target.to_vec1::<u32>()? == pattern)
}
