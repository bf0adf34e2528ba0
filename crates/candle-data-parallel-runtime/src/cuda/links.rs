//! Finds out, once for each pair of GPUs, whether a peer copy can be trusted, and whether it is the faster route.

use std::collections::BTreeMap;
use std::sync::Once;

use candle_core::{DType, Device, Tensor};
use cudarc::driver::{DriverError, result, sys};
use parking_lot::RwLock;

use super::driver::Span;
use super::{Gpu, Stream, losses};
use crate::{Error, Link, Result, warn};

/// 4 MiB. Some faults spare small copies, and a small one shows only the latency of a route.
const TEST_WORDS: u32 = 1 << 20;
/// The host route must be this many times as fast, since all GPUs share the host's memory, and one timing is noisy.
const HOST_MARGIN: f64 = 1.5;

type Pair = [&'static Gpu; 2];

static KNOWN: RwLock<BTreeMap<(usize, usize), Link>> = RwLock::new(BTreeMap::new());

fn key([a, b]: Pair) -> (usize, usize) {
    (a.ordinal.min(b.ordinal), a.ordinal.max(b.ordinal))
}

/// How bytes get from one GPU to the other, in either direction.
pub fn link(from: &'static Gpu, to: &'static Gpu) -> Result<Link> {
    if from.ordinal == to.ordinal {
        return Ok(Link::Local);
    }
    if !KNOWN.read().contains_key(&key([from, to])) {
        examine(&[from, to])?;
    }
    Ok(match KNOWN.read()[&key([from, to])] {
        Link::Peer if losses() > 0 => Link::Corrupt,
        link => link,
    })
}

/// Tests each new link among `gpus`. A grant can change how a pool behaves, so all are made before any test.
pub fn examine(gpus: &[&'static Gpu]) -> Result<()> {
    let mut known = KNOWN.write();
    let pairs = gpus.iter().flat_map(|&a| gpus.iter().map(move |&b| [a, b])).filter(|[a, b]| a.ordinal < b.ordinal);
    let new: BTreeMap<_, Pair> =
        pairs.map(|pair| (key(pair), pair)).filter(|(key, _)| !known.contains_key(key)).collect();
    let mut granted = Vec::new();
    for (key, pair) in new {
        if grant(pair)? {
            granted.push(pair);
        } else {
            known.insert(key, Link::Host);
        }
    }
    for pair in granted {
        known.insert(key(pair), judge(pair)?);
    }
    Ok(())
}

fn grant([a, b]: Pair) -> Result<bool> {
    // Granting can fail on a sound machine: a GPU has eight peers at most.
    if !claims_access(a, b)? || !claims_access(b, a)? || set_access(a, b, true).is_err() {
        return Ok(false);
    }
    if set_access(b, a, true).is_err() {
        return set_access(a, b, false).map(|()| false);
    }
    Ok(true)
}

fn judge([a, b]: Pair) -> Result<Link> {
    static WARNED: Once = Once::new();
    let trials = [try_link(a, b)?, try_link(b, a)?];
    if !trials.contains(&Link::Corrupt) {
        return Ok(if trials.contains(&Link::Slow) { Link::Slow } else { Link::Peer });
    }
    WARNED.call_once(|| {
        warn(&format!(
            "cuda:{} claims peer access to cuda:{}, but a test copy arrived corrupted; copies over such links \
             go through host memory instead. The usual cause is the IOMMU or PCIe ACS: see the `doctor` example",
            a.ordinal, b.ordinal
        ))
    });
    set_access(a, b, false).and(set_access(b, a, false)).map(|()| Link::Corrupt)
}

/// The driver names no kind of link, but only NVLink carries atomics between GPUs.
pub fn is_nvlink(from: &Gpu, to: &Gpu) -> Result<bool> {
    let atomics = sys::CUdevice_P2PAttribute::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED;
    let [source, target] = [from, to].map(|gpu| gpu.context.cu_device());
    let mut has_atomics = 0;
    // SAFETY: both devices are open, and the call writes one integer.
    to.call("asking about a link", || unsafe {
        sys::cuDeviceGetP2PAttribute(&raw mut has_atomics, atomics, source, target).result()
    })?;
    Ok(has_atomics != 0)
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

/// Sends a pattern over the link, with the same call and the same kind of memory as real traffic, and then times
/// both routes.
fn try_link(from: &'static Gpu, to: &'static Gpu) -> Result<Link> {
    let _restore = to.bind()?;
    let salt = (from.ordinal * 64 + to.ordinal) as u32;
    let pattern: Vec<u32> = (0..TEST_WORDS).map(|word| (word ^ salt).wrapping_mul(0x9e37_79b1) | 1).collect();
    let sender = from.handle(0)?;
    let receiver = to.handle(0)?;
    let no_room = |device: &Device, error| Error::Device {
        device: crate::label(device),
        message: format!(
            "the {} bytes for a test of its links were refused ({error}): free some of its memory",
            4 * TEST_WORDS
        ),
    };
    let source = Tensor::new(pattern.as_slice(), &sender).map_err(|error| no_room(&sender, error))?;
    let target = Tensor::zeros(pattern.len(), DType::U32, &receiver).map_err(|error| no_room(&receiver, error))?;
    sender.synchronize()?;
    let stream = Stream::of(receiver.as_cuda_device()?)?;
    let spans = (Span::of(&target)?, Span::of(&source)?);
    let seconds = |copy: &dyn Fn() -> Result<()>| {
        let start = stream.record(true)?;
        copy()?;
        let end = stream.record(true)?;
        stream.synchronize()?;
        end.seconds_since(&start)
    };
    let directly = || stream.copy_from_peer(spans.0, spans.1);
    let through_host = || stream.relay(spans.0, spans.1, None);
    let direct = seconds(&directly)?;
    if target.to_vec1::<u32>()? != pattern {
        return Ok(Link::Corrupt);
    }
    // The best of a few timings, since the first uses of a route set it up, and pin the relay's memory.
    let direct = direct.min(seconds(&directly)?);
    let relayed = (0..3).try_fold(f64::INFINITY, |best, _| seconds(&through_host).map(|time| time.min(best)))?;
    Ok(if direct > HOST_MARGIN * relayed { Link::Slow } else { Link::Peer })
}
