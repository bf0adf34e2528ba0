//! A trainer's state as named tensors, which do not depend on how it is sharded.
//! `docs/checkpoints.md` describes the format. An *island* is a device that trains on its own, under DiLoCo.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use candle_core::{DType, Device, Tensor};
use runtime::kernel::arithmetic_dtype;
use runtime::{MAX_DEVICES, Stream, copy_into, empty, flat, transfer};
use serde_json::{Value, json};

use super::State;
use super::decision::Decision;
use super::shard::Piece;
use super::strategy::Round;
use crate::checkpoint::{self, Reader};
use crate::error::{Result, invalid};
use crate::group::GroupGuard;

const EXTRA: &str = "extra/";

/// A checkpoint in host memory.
struct Saved {
    tensors: HashMap<String, Tensor>,
    learning_rate: f64,
    steps: usize,
    last: Decision,
    /// [`Decision::applied`], once or for each island.
    applied: Vec<usize>,
    unused: HashSet<String>,
    round: Round,
}

/// The name of a tensor of optimizer state. Moment 0 is an island's own weights.
fn state_name(island: Option<usize>, moment: usize, variable: &str) -> String {
    let owner = island.map_or("trainer".into(), |island| format!("trainer/island{island}"));
    let kind = if moment == 0 { "weights".into() } else { format!("moment{moment}") };
    format!("{owner}/{kind}/{variable}")
}

impl State {
    fn islands(&self) -> usize {
        if self.strategy.round().is_some() { self.strategy.shards().len() } else { 0 }
    }

    /// The tensors of state for each weight.
    fn moments(&self) -> usize {
        self.strategy.shards()[0].pieces[0].state.len()
    }

    /// Every shard's tensors that a checkpoint holds, each with its name there and its piece.
    fn stored(&self) -> impl Iterator<Item = (String, &Piece, &Tensor)> {
        let shards = self.strategy.shards().iter().enumerate();
        shards.flat_map(|(rank, shard)| shard.pieces.iter().map(move |piece| (rank, piece))).flat_map(
            |(rank, piece)| {
                let island = (self.islands() > 0).then_some(rank);
                let name = &self.setup.trained[piece.trained].name;
                let tensors = std::iter::once(&piece.weights).chain(&piece.state).enumerate();
                tensors
                    .skip(usize::from(island.is_none()))
                    .map(move |(moment, tensor)| (state_name(island, moment, name), piece, tensor))
            },
        )
    }

    pub(super) fn save(&self, guard: &GroupGuard<'_>, path: &Path, extras: &HashMap<String, Tensor>) -> Result<()> {
        self.synchronize()?;
        let last = self.status.drain()?;
        let to_host = |tensor: &Tensor| transfer(tensor, &Device::Cpu, guard.route);
        let versions = self.setup.replication.parameters.versions();
        let mut state = BTreeMap::new();
        for (name, piece, mut values) in self.stored() {
            let variable = self.setup.variable(piece.trained);
            let parameter = self.setup.trained[piece.trained].parameter;
            // After an outer step, an island copies the model's weights only when its next step starts.
            if values.id() == piece.weights.id() && self.versions[parameter] != versions[parameter] {
                values = variable;
            }
            let whole =
                state.remove(&name).map_or_else(|| empty(variable.shape(), values.dtype(), &Device::Cpu), Ok)?;
            copy_into(&piece.within(&whole)?, values, guard.route)?;
            state.insert(name, whole);
        }
        let extras = extras.iter().map(|(name, tensor)| (format!("{EXTRA}{name}"), tensor.clone()));
        let mut tensors = BTreeMap::new();
        for (name, tensor) in self.named.iter().cloned().chain(extras).chain(state) {
            if tensors.insert(name.clone(), to_host(&tensor)?).is_some() {
                invalid!("two tensors of the checkpoint would be called `{name}`: rename the variable or the extra")
            }
        }

        let mut applied = Vec::new();
        for shard in &self.strategy.shards()[..self.islands().max(1)] {
            applied.push(Decision::from_values(&to_host(&shard.decisions[self.status.parity])?.to_vec1()?).applied);
        }
        let mut fields = vec![
            ("optimizer", self.setup.optimizer.name().to_string()),
            ("learning_rate", self.learning_rate.to_string()),
            ("steps", self.status.steps().to_string()),
            ("applied", json!(applied).to_string()),
            ("skipped", last.skipped.to_string()),
            ("grad_norm", last.norm.to_string()),
            ("unused", json!(self.unused()).to_string()),
            ("islands", self.islands().to_string()),
        ];
        if let Some(round) = self.strategy.round().map(|round| round.lock()) {
            fields
                .extend([("inner_step", round.steps.to_string()), ("has_worked", json!(round.has_worked).to_string())]);
        }
        checkpoint::write(path, &tensors, fields.into_iter().map(|(key, value)| (key.to_string(), value)).collect())
    }

    /// The type and shape of every tensor that a checkpoint of this trainer has, given its islands.
    fn expected(&self, islands: usize) -> BTreeMap<String, (DType, &[usize])> {
        let mut expected: BTreeMap<_, _> =
            self.named.iter().map(|(name, tensor)| (name.clone(), (tensor.dtype(), tensor.dims()))).collect();
        for (trained, variable) in self.setup.trained.iter().zip(self.setup.variables()) {
            for island in (0..islands.max(1)).map(|island| (islands > 0).then_some(island)) {
                for moment in usize::from(islands == 0)..=self.moments() {
                    let dtype = if moment == 0 { variable.dtype() } else { arithmetic_dtype(variable.dtype()) };
                    expected.insert(state_name(island, moment, &trained.name), (dtype, variable.dims()));
                }
            }
        }
        expected
    }

    /// Refuses a checkpoint of another model or optimizer, and gives its number of islands.
    fn check(&self, reader: &Reader) -> Result<usize> {
        let refuse = |reason: String| Err(reader.refuse(reason));
        let theirs: String = reader.field("optimizer")?;
        let ours = self.setup.optimizer.name();
        if theirs != ours {
            return refuse(format!(
                "holds the state of {theirs}, but this trainer uses {ours}: build it with the same optimizer"
            ));
        }
        let islands: usize = reader.field("islands")?;
        if (islands > 0) != (self.islands() > 0) || islands > MAX_DEVICES {
            let how = if islands > 0 { "with" } else { "without" };
            return refuse(format!("was saved {how} DiLoCo: build the trainer the same way"));
        }
        let expected = self.expected(islands);
        for (name, wanted) in &expected {
            match reader.describe(name) {
                Some(found) if found == *wanted => {}
                Some(found) => {
                    return refuse(format!("does not fit the model: `{name}` is {found:?} there, and {wanted:?} here"));
                }
                None => return refuse(format!("does not fit the model: it has no `{name}`")),
            }
        }
        match reader.names().into_iter().find(|name| !expected.contains_key(name) && !name.starts_with(EXTRA)) {
            Some(name) => refuse(format!("does not fit the model: it has a `{name}`, which this trainer lacks")),
            None => Ok(islands),
        }
    }

    /// Reads and checks the whole file, and fits it to this trainer's number of islands.
    fn read(&self, path: &Path) -> Result<Saved> {
        let reader = Reader::open(path)?;
        let islands = self.check(&reader)?;
        let round = match islands {
            0 => Round { steps: 0, has_worked: Vec::new() },
            _ => Round { steps: reader.field("inner_step")?, has_worked: reader.list("has_worked", Value::as_bool)? },
        };
        let read = |name: String| reader.tensor(&name).map(|tensor| (name, tensor));
        let mut saved = Saved {
            learning_rate: reader.field("learning_rate")?,
            steps: reader.field("steps")?,
            last: Decision {
                skipped: reader.field("skipped")?,
                norm: reader.field("grad_norm")?,
                ..Decision::default()
            },
            applied: reader.list("applied", |count| count.as_u64().map(|count| count as usize))?,
            unused: reader.list("unused", |name| name.as_str().map(String::from))?.into_iter().collect(),
            tensors: reader.names().into_iter().map(read).collect::<Result<_>>()?,
            round,
        };
        if saved.applied.len() != islands.max(1) || saved.round.has_worked.len() != islands {
            return Err(reader.refuse("is damaged: its lists do not have one entry for each island"));
        }
        if islands != self.islands() {
            self.regroup(&mut saved)?;
        }
        Ok(saved)
    }

    /// Gives every island the mean of the saved ones, which keeps the round's mean change.
    fn regroup(&self, saved: &mut Saved) -> Result<()> {
        let has_worked = &saved.round.has_worked;
        let is_idle = !has_worked.contains(&true);
        let sources: Vec<usize> = (0..has_worked.len()).filter(|&island| is_idle || has_worked[island]).collect();
        for trained in &self.setup.trained {
            for moment in 0..=self.moments() {
                let name = |island| state_name(Some(island), moment, &trained.name);
                let all: Vec<&Tensor> = sources.iter().map(|&island| &saved.tensors[&name(island)]).collect();
                let mean = Tensor::stack(&all, 0)?.to_dtype(DType::F64)?.mean(0)?.to_dtype(all[0].dtype())?;
                saved.tensors.extend((0..self.islands()).map(|island| (name(island), mean.clone())));
            }
        }
        saved.applied = vec![saved.applied.iter().copied().max().unwrap_or(0); self.islands()];
        saved.round.has_worked = vec![!is_idle; self.islands()];
        Ok(())
    }

    /// The parameters that loading `tensors` changes. Another trainer's DiLoCo round goes on if its own are not among them.
    fn changed_by(&self, guard: &GroupGuard<'_>, tensors: &HashMap<String, Tensor>) -> Result<Vec<usize>> {
        let ids = self.setup.replication.parameters.ids();
        let bytes = |tensor: &Tensor| safetensors::View::data(tensor).into_owned();
        let mut changed = Vec::new();
        for (name, tensor) in &self.named {
            let Some(&parameter) = ids.get(&tensor.id()) else { continue };
            let is_trained = self.setup.trained_index[parameter].is_some();
            if is_trained || bytes(&transfer(tensor, &Device::Cpu, guard.route)?) != bytes(&tensors[name]) {
                changed.push(parameter);
            }
        }
        Ok(changed)
    }

    pub(super) fn load(&mut self, guard: &GroupGuard<'_>, path: &Path) -> Result<HashMap<String, Tensor>> {
        let saved = self.read(path)?;
        let tensors = &saved.tensors;
        let replication = &self.setup.replication;
        let is_unchanged = replication.fingerprint.matches(&replication.parameters)?;
        let changed = is_unchanged.then(|| self.changed_by(guard, tensors)).transpose()?;
        self.named.iter().try_for_each(|(name, tensor)| copy_into(tensor, &tensors[name], guard.route))?;
        self.reload(changed)?;
        self.catch_up(guard)?;
        for (name, piece, values) in self.stored() {
            copy_into(values, &piece.within(&tensors[&name])?, guard.route)?;
        }
        for (rank, shard) in self.strategy.shards().iter().enumerate() {
            let last = Decision { applied: saved.applied[rank.min(saved.applied.len() - 1)], ..saved.last };
            copy_into(&shard.decisions[self.status.parity], &Tensor::new(&last.values(), &Device::Cpu)?, guard.route)?;
            // An island's replica follows its own weights, and not the model's.
            for piece in shard.pieces.iter().filter(|piece| self.islands() > 0 && piece.is_master_copy) {
                let copy = &self.setup.weights[rank].tensors[self.setup.trained[piece.trained].parameter];
                Stream::main(&shard.device)?.convert(&flat(copy)?, &piece.weights, None)?;
            }
        }
        if let Some(round) = self.strategy.round() {
            *round.lock() = saved.round;
        }
        self.status.was_used = self.setup.trained.iter().map(|trained| !saved.unused.contains(&trained.name)).collect();
        self.status.restore(saved.steps, saved.last);
        self.learning_rate = saved.learning_rate;
        let extra = |(name, tensor): (String, Tensor)| Some((name.strip_prefix(EXTRA)?.to_string(), tensor));
        Ok(saved.tensors.into_iter().filter_map(extra).collect())
    }
}
