//! The choice of how bytes travel between GPUs.

use candle_core::Device;
use runtime::{Link, Nccl, Route, examine_links, link, ordinal};

use crate::error::{Result, invalid};

/// How weights and gradients travel between GPUs. CPU replicas share memory, and ignore it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// [`Nccl`](Self::Nccl) if that feature is on and the devices allow it, otherwise [`Peer`](Self::Peer).
    #[default]
    Auto,
    /// Peer copies over each link that passes a test at start-up and beats the host, and pinned host memory elsewhere.
    Peer,
    /// Pinned host memory for every pair of GPUs. Peer access is not even tested.
    Host,
    /// NCCL for the trainer's collectives, and [`Peer`](Self::Peer) for the rest.
    Nccl,
}

impl Transport {
    /// The way that plain copies take under this transport.
    pub(crate) fn route(self) -> Route {
        if self == Self::Host { Route::Host } else { Route::Direct }
    }

    /// Tests every link, and gives the transport that `self` means on these devices, and why.
    pub(crate) fn resolve(self, devices: &[Device]) -> Result<(Self, String)> {
        if self == Self::Host {
            // Where a peer copy hangs, even the test must not run.
            return Ok((self, "it was asked for".into()));
        }
        examine_links(devices)?;
        let mut links = Vec::new();
        if ordinal(&devices[0]).is_some() {
            for (index, from) in devices.iter().enumerate() {
                for to in devices[..index].iter().chain(&devices[index + 1..]) {
                    links.push(link(from, to)?);
                }
            }
        }
        let count = |kind| links.iter().filter(|&&link| link == kind).count();
        let [peer, host, corrupt, slow] = [Link::Peer, Link::Host, Link::Corrupt, Link::Slow].map(count);
        let against_nccl = if !Nccl::IS_AVAILABLE {
            Some("the `nccl` feature is off")
        } else if count(Link::Local) > 0 {
            Some("NCCL cannot use a GPU twice")
        } else if corrupt > 0 {
            Some("NCCL would trust a link that corrupts data")
        } else if slow > 0 {
            Some("NCCL would use a link that is slower than the host")
        } else if std::env::var_os("CUDA_LAUNCH_BLOCKING").is_some_and(|value| value == "1") {
            Some("under CUDA_LAUNCH_BLOCKING=1, NCCL can hang when one thread calls it for several GPUs")
        } else {
            None
        };
        let tally = format!(
            "{peer} links passed the peer test, {corrupt} failed it, {slow} are slower than the host, and {host} have no peer access"
        );
        Ok(match (self, against_nccl) {
            _ if links.is_empty() => (Self::Peer, "the replicas share one memory, so nothing travels".into()),
            (Self::Nccl, Some(reason)) => invalid!("`Transport::Nccl` cannot be used: {reason}; use `Transport::Auto`"),
            (Self::Auto | Self::Nccl, None) => (Self::Nccl, format!("the `nccl` feature is on; {tally}")),
            (_, against) => {
                let chosen = if peer == 0 && host + corrupt + slow > 0 { Self::Host } else { Self::Peer };
                (chosen, against.map_or(tally.clone(), |reason| format!("{tally}; {reason}")))
            }
        })
    }
}
