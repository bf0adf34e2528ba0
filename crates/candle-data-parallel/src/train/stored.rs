//! A checkpoint in host memory. `docs/checkpoints.md` describes the format.
//!
//! An *island* is a device that trains on its own, and so has optimizer state of its own for every variable.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use candle_core::Tensor;
use serde_json::{Value, json};

use super::context::Setup;
use super::decision::Decision;
use super::loss_scale::LossScale;
use super::rates::Proportions;
use crate::checkpoint::{self, Entry, Reader};
use crate::error::Result;

/// The start of the name of a tensor of the user's own.
pub(super) const EXTRA: &str = "extra/";

/// Text in a checkpoint's header, by its key.
pub(super) type Fields = Vec<(&'static str, String)>;

/// The name of a tensor of optimizer state. Moment 0 is the optimizer's own weights.
pub(super) fn state_name(island: Option<usize>, moment: usize, variable: &str) -> String {
    let owner = island.map_or("trainer".into(), |island| format!("trainer/island{island}"));
    let kind = if moment == 0 { "weights".into() } else { format!("moment{moment}") };
    format!("{owner}/{kind}/{variable}")
}

/// The name of a 16-bit variable's full-precision weights at the start of DiLoCo's round.
pub(super) fn outer_weights_name(variable: &str) -> String {
    format!("trainer/outer_weights/{variable}")
}

#[derive(Clone, Copy)]
pub(super) struct Seed {
    /// For dropout.
    pub value: u64,
    /// Whether it is for the GPUs' generators too.
    pub seeds_gpus: bool,
}

/// How far a run has come.
pub(super) struct Progress {
    pub learning_rate: f64,
    /// Older files of this format have neither these nor a seed.
    pub proportions: Option<Proportions>,
    pub steps: usize,
    pub seed: Option<Seed>,
    pub last: Decision,
    pub unused: Vec<String>,
    pub frozen: Vec<String>,
    pub loss_scale: Option<LossScale>,
}

impl Progress {
    pub fn fields(&self) -> Fields {
        let mut fields = vec![
            ("learning_rate", self.learning_rate.to_string()),
            ("steps", self.steps.to_string()),
            ("skipped", self.last.skipped.to_string()),
            ("grad_norm", self.last.norm.to_string()),
            ("unused", json!(self.unused).to_string()),
            ("frozen", json!(self.frozen).to_string()),
        ];
        if let Some(Proportions { first, others }) = &self.proportions {
            // As text, which reads back to the same bits.
            let others: BTreeMap<_, _> = others.iter().map(|(name, rate)| (name, rate.to_string())).collect();
            fields.extend([("built_rate", first.to_string()), ("group_rates", json!(others).to_string())]);
        }
        if let Some(LossScale { value, age }) = self.loss_scale {
            fields.extend([("loss_scale", value.to_string()), ("loss_scale_age", age.to_string())]);
        }
        if let Some(Seed { value, seeds_gpus }) = self.seed {
            fields.extend([("seed", value.to_string()), ("seeds_gpus", seeds_gpus.to_string())]);
        }
        fields
    }

    pub fn read(reader: &Reader) -> Result<Self> {
        let seed = || Result::Ok(Seed { value: reader.field("seed")?, seeds_gpus: reader.field("seeds_gpus")? });
        let rate = |(name, rate): (&String, &Value)| Some((name.clone(), rate.as_str()?.parse().ok()?));
        let proportions = || {
            let others = reader.json("group_rates", |rates| rates.as_object()?.iter().map(rate).collect())?;
            Result::Ok(Proportions { first: reader.field("built_rate")?, others })
        };
        let loss_scale =
            || Result::Ok(LossScale { value: reader.field("loss_scale")?, age: reader.field("loss_scale_age")? });
        let names = |key| reader.list(key, |name| name.as_str().map(String::from));
        Ok(Self {
            learning_rate: reader.field("learning_rate")?,
            proportions: reader.has_field("group_rates").then(proportions).transpose()?,
            loss_scale: reader.has_field("loss_scale").then(loss_scale).transpose()?,
            frozen: if reader.has_field("frozen") { names("frozen")? } else { Vec::new() },
            steps: reader.field("steps")?,
            seed: reader.has_field("seed").then(seed).transpose()?,
            last: Decision {
                skipped: reader.field("skipped")?,
                norm: reader.field("grad_norm")?,
                ..Decision::default()
            },
            unused: names("unused")?,
        })
    }

    /// For each trained variable.
    pub fn is_frozen(&self, setup: &Setup) -> Arc<[bool]> {
        listed_in(&self.frozen, setup).collect()
    }

    pub fn was_used(&self, setup: &Setup) -> Vec<bool> {
        listed_in(&self.unused, setup).map(|is_unused| !is_unused).collect()
    }
}

fn listed_in(names: &[String], setup: &Setup) -> impl Iterator<Item = bool> {
    let names: HashSet<_> = names.iter().collect();
    setup.trained.iter().map(move |trained| names.contains(&trained.name))
}

/// On its way to a file.
pub(super) struct Snapshot {
    pub tensors: BTreeMap<String, Entry>,
    pub fields: Fields,
}

impl Snapshot {
    pub fn write(self, path: &Path) -> Result<()> {
        checkpoint::write(
            path,
            &self.tensors,
            self.fields.into_iter().map(|(key, value)| (key.into(), value)).collect(),
        )
    }
}

/// On its way from a file, or from one layout of shards to another.
pub(super) struct Saved {
    pub tensors: HashMap<String, Tensor>,
    /// Where the tensors of sharded weights still are.
    pub file: Option<Reader>,
    pub progress: Progress,
    /// [`Decision::applied`], once or for each island.
    pub applied: Vec<usize>,
    /// In the same way, the steps that each trained variable has taken.
    pub counts: Vec<Vec<usize>>,
    /// The steps since the islands last had the same weights.
    pub inner_steps: usize,
    /// Whether each island has had rows in those.
    pub has_worked: Vec<bool>,
}

impl Saved {
    pub fn into_extras(self) -> HashMap<String, Tensor> {
        let extra = |(name, tensor): (String, Tensor)| Some((name.strip_prefix(EXTRA)?.to_string(), tensor));
        self.tensors.into_iter().filter_map(extra).collect()
    }
}
