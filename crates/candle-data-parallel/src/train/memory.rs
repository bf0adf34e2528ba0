//! What to tell someone whose trainer has filled a GPU.

use candle_core::{DType, Device, Tensor};
use runtime::kernel::arithmetic_dtype;

use super::context::{Rule, Trained};
use super::settings::Settings;
use crate::replicate::Parameters;

const MIB: f64 = (1 << 20) as f64;

/// What a trainer needs on the primary, apart from the activations.
pub(super) struct Needs {
    bytes: usize,
    devices: Vec<Device>,
    is_fully_sharded: bool,
    offloads: bool,
}

/// The tensors of state that a rule keeps for a weight. One that may be the user's code is not asked.
fn moments_of((rule, _): &Rule) -> usize {
    let state = |_| rule.init(&Tensor::zeros(1, DType::F32, &Device::Cpu).ok()?).ok();
    rule.fused().and_then(state).map_or(1, |state| state.len())
}

impl Needs {
    pub fn of(
        settings: &Settings,
        rules: &[Rule],
        trained: &[Trained],
        parameters: &Parameters,
        devices: &[Device],
    ) -> Self {
        let ranks = devices.len();
        let on_gpu = |bytes: usize| if settings.offloads { 0 } else { bytes };
        let moments: Vec<_> = rules.iter().map(moments_of).collect();
        let mut bytes = 0;
        for (index, parameter) in parameters.list.iter().enumerate() {
            let dtype = parameter.source.dtype();
            let len = parameter.source.elem_count();
            let cast = settings.compute_dtype.filter(|&cast| cast != dtype && !parameter.is_compact);
            let cast = cast.map_or(0, |cast| cast.size_in_bytes());
            bytes += match parameters.sharded.get(&index) {
                Some(weight) if weight.trains => on_gpu(len * (weight.held_as.size_in_bytes() + cast)) / ranks,
                Some(weight) => on_gpu(len * weight.held_as.size_in_bytes()) / ranks,
                None => len * (dtype.size_in_bytes() + cast),
            };
        }
        for Trained { parameter, rule, .. } in trained {
            let source = &parameters.list[*parameter].source;
            let wide = source.elem_count() * arithmetic_dtype(source.dtype()).size_in_bytes();
            bytes += on_gpu(moments[*rule] * wide) / ranks;
            if parameters.sharded.contains_key(parameter) {
                bytes += wide / ranks;
                continue;
            }
            let computes_in = settings.compute_dtype.unwrap_or(source.dtype());
            let gradient = source.elem_count() * computes_in.size_in_bytes();
            bytes += if settings.micro_batches.unwrap_or(1) > 1 { wide } else { gradient };
            if ranks > 1 {
                // Each keeps a part of the summed gradient and of the master weights. The primary collects the new ones.
                bytes += (wide + on_gpu(wide)) / ranks + if computes_in == source.dtype() { 0 } else { wide };
            }
        }
        Self {
            bytes,
            devices: devices.to_vec(),
            is_fully_sharded: !parameters.sharded.is_empty(),
            offloads: settings.offloads,
        }
    }

    /// For the device of `rank`, which has run out in a step, or else in `build`.
    pub fn advice(&self, rank: usize, is_in_step: bool) -> String {
        let capacity = runtime::describe(&self.devices[rank]).ok().flatten();
        let capacity = capacity.map(|(_, _, total)| format!(" of its {:.1}", total as f64 / MIB)).unwrap_or_default();
        let for_state = match (self.is_fully_sharded, self.offloads) {
            (false, false) => "`DataParallel::fully_sharded` or `offload`",
            (false, true) => "`DataParallel::fully_sharded`",
            (true, false) => "`offload`, or more devices",
            (true, true) => "more devices, or fewer trained weights, as LoRA has",
        };
        let for_activations = match is_in_step {
            true => {
                "For the activations, use a smaller batch, `Recompute`, `micro_batches`, or `set_shares` to give it fewer rows"
            }
            false => "No batch has run yet, so recomputing and micro-batches do not help",
        };
        format!(
            "the weights, their gradients and the optimizer's state need about {:.1} MiB{capacity}. For those, use \
             {for_state}. {for_activations}",
            self.bytes as f64 / MIB
        )
    }
}
