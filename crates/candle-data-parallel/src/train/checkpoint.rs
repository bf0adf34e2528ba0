//! A trainer's state as named tensors, which do not depend on how it is sharded.
//! `docs/checkpoints.md` describes the format. An *island* is a device that trains on its own, under DiLoCo.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::Path;

use candle_core::{DType, Device, Shape, Tensor};
use runtime::kernel::Conversion;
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

/// A checkpoint in host memory, on its way to a file.
pub(super) struct Snapshot {
    tensors: BTreeMap<String, Tensor>,
    fields: HashMap<String, String>,
}

impl Snapshot {
    pub fn write(self, path: &Path) -> Result<()> {
        checkpoint::write(path, &self.tensors, self.fields)
    }
}

/// A checkpoint in host memory, on its way from a file.
struct Saved {
    tensors: HashMap<String, Tensor>,
    learning_rate: f64,
    steps: usize,
    /// With whether it seeds the GPUs' generators. The first files of this format have none.
    seed: Option<(u64, bool)>,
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

    /// The names of the rules in use, and if there are several, that of each trained variable by its name.
    fn rule_names(&self) -> (String, BTreeMap<&str, &str>) {
        let by_variable: BTreeMap<&str, &str> = self
            .setup
            .trained
            .iter()
            .enumerate()
            .map(|(index, one)| (one.name.as_str(), self.setup.rule(index).name()))
            .collect();
        let names: BTreeSet<&str> = by_variable.values().copied().collect();
        let by_variable = if names.len() > 1 { by_variable } else { BTreeMap::new() };
        (names.into_iter().collect::<Vec<_>>().join(" and "), by_variable)
    }

    /// The shape of a piece's tensor in a checkpoint, and whether the piece has only a part of that.
    fn stored_shape<'a>(&'a self, piece: &Piece, values: &'a Tensor) -> (&'a Shape, bool) {
        let is_like_variable = values.id() == piece.weights.id() || !self.setup.needs_whole(piece.trained);
        (if is_like_variable { self.setup.variable(piece.trained) } else { values }.shape(), is_like_variable)
    }

    /// Where a piece's tensor is within its `whole` in a checkpoint.
    fn place_of(&self, piece: &Piece, values: &Tensor, whole: &Tensor) -> Result<Tensor> {
        if self.stored_shape(piece, values).1 { piece.within(whole) } else { Ok(whole.clone()) }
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

    /// If it `outlasts` the next step, it shares no memory with a model on the CPU.
    pub(super) fn snapshot(
        &self,
        guard: &GroupGuard<'_>,
        extras: &HashMap<String, Tensor>,
        outlasts: bool,
    ) -> Result<Snapshot> {
        self.synchronize()?;
        let last = self.status.drain()?;
        guard.check_copies()?;
        let to_host = |tensor: &Tensor| transfer(tensor, &Device::Cpu, guard.route);
        let versions = self.setup.replication.parameters.versions();
        let mut state = BTreeMap::new();
        for (name, piece, mut values) in self.stored() {
            let variable = self.setup.variable(piece.trained);
            let parameter = self.setup.trained[piece.trained].parameter;
            let shape = self.stored_shape(piece, values).0;
            let whole = state.remove(&name).map_or_else(|| empty(shape, values.dtype(), &Device::Cpu), Ok)?;
            let place = self.place_of(piece, values, &whole)?;
            // After an outer step, an island copies the model's weights only when its next step starts.
            if values.id() == piece.weights.id() && self.versions[parameter] != versions[parameter] {
                values = variable;
            }
            copy_into(&place, values, guard.route)?;
            state.insert(name, whole);
        }
        let extras = extras.iter().map(|(name, tensor)| (format!("{EXTRA}{name}"), tensor.clone()));
        let mut tensors = BTreeMap::new();
        let own = |(name, tensor): (String, Tensor)| {
            Ok((name, if outlasts && tensor.device().is_cpu() { tensor.detach().force_contiguous()? } else { tensor }))
        };
        let shared = self.named.iter().cloned().chain(extras).map(own).collect::<Result<Vec<_>>>()?;
        for (name, tensor) in shared.into_iter().chain(state) {
            if tensors.insert(name.clone(), to_host(&tensor)?).is_some() {
                invalid!("two tensors of the checkpoint would be called `{name}`: rename the variable or the extra")
            }
        }

        let mut applied = Vec::new();
        for shard in &self.strategy.shards()[..self.islands().max(1)] {
            applied.push(Decision::from_values(&to_host(&shard.decisions[self.status.parity])?.to_vec1()?).applied);
        }
        let (optimizer, rules) = self.rule_names();
        let mut fields = vec![
            ("optimizer", optimizer),
            ("seed", self.seed.to_string()),
            ("seeds_gpus", self.seeds_gpus.to_string()),
            ("learning_rate", self.learning_rate.to_string()),
            ("steps", self.status.steps().to_string()),
            ("applied", json!(applied).to_string()),
            ("skipped", last.skipped.to_string()),
            ("grad_norm", last.norm.to_string()),
            ("unused", json!(self.unused()).to_string()),
            ("islands", self.islands().to_string()),
        ];
        fields.extend((!rules.is_empty()).then(|| ("rules", json!(rules).to_string())));
        if let Some(round) = self.strategy.round().map(|round| round.lock()) {
            fields
                .extend([("inner_step", round.steps.to_string()), ("has_worked", json!(round.has_worked).to_string())]);
        }
        Ok(Snapshot { tensors, fields: fields.into_iter().map(|(key, value)| (key.to_string(), value)).collect() })
    }

    /// The type and shape of every tensor that a checkpoint of this trainer has, given its islands.
    fn expected(&self, islands: usize) -> BTreeMap<String, (DType, &[usize])> {
        let mut expected: BTreeMap<_, _> =
            self.named.iter().map(|(name, tensor)| (name.clone(), (tensor.dtype(), tensor.dims()))).collect();
        let shards = &self.strategy.shards()[..if islands > 0 { 1 } else { self.strategy.shards().len() }];
        for piece in shards.iter().flat_map(|shard| &shard.pieces) {
            for island in (0..islands.max(1)).map(|island| (islands > 0).then_some(island)) {
                for (moment, values) in
                    std::iter::once(&piece.weights).chain(&piece.state).enumerate().skip(usize::from(islands == 0))
                {
                    let name = state_name(island, moment, &self.setup.trained[piece.trained].name);
                    expected.insert(name, (values.dtype(), self.stored_shape(piece, values).0.dims()));
                }
            }
        }
        expected
    }

    /// Refuses a checkpoint of another model or optimizer, and gives its number of islands.
    fn check(&self, reader: &Reader) -> Result<usize> {
        let refuse = |reason: String| Err(reader.refuse(reason));
        let theirs: String = reader.field("optimizer")?;
        let (ours, rules) = self.rule_names();
        if theirs != ours {
            return refuse(format!(
                "holds the state of {theirs}, but this trainer uses {ours}: build it with the same optimizer"
            ));
        }
        let their_rules: Value = if rules.is_empty() { Value::Null } else { reader.field("rules")? };
        let differs = |(name, rule): &(&str, &str)| their_rules[name].as_str().is_some_and(|theirs| theirs != *rule);
        if let Some((name, rule)) = rules.into_iter().find(differs) {
            let theirs = &their_rules[name];
            return refuse(format!(
                "has the rule {theirs} for `{name}`, but this trainer uses {rule}: give `optimizer_for` the same names"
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
            seed: reader
                .has_field("seed")
                .then(|| Ok::<_, crate::Error>((reader.field("seed")?, reader.field("seeds_gpus")?)))
                .transpose()?,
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
        for piece in &self.strategy.shards()[0].pieces {
            for moment in 0..=piece.state.len() {
                let name = |island| state_name(Some(island), moment, &self.setup.trained[piece.trained].name);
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
        self.synchronize()?;
        let tensors = &saved.tensors;
        let replication = &self.setup.replication;
        let is_unchanged = replication.fingerprint.matches(&replication.parameters)?;
        let changed = is_unchanged.then(|| self.changed_by(guard, tensors)).transpose()?;
        self.named.iter().try_for_each(|(name, tensor)| copy_into(tensor, &tensors[name], guard.route))?;
        self.reload(changed)?;
        self.catch_up(guard)?;
        for (name, piece, values) in self.stored() {
            copy_into(values, &self.place_of(piece, values, &tensors[&name])?, guard.route)?;
        }
        for (rank, shard) in self.strategy.shards().iter().enumerate() {
            let last = Decision { applied: saved.applied[rank.min(saved.applied.len() - 1)], ..saved.last };
            copy_into(&shard.decisions[self.status.parity], &Tensor::new(&last.values(), &Device::Cpu)?, guard.route)?;
            *shard.last_decision.lock() =
                Some(Stream::main(&shard.device)?.read_later(&shard.decisions[self.status.parity])?);
            // An island's replica follows its own weights, and not the model's.
            for piece in shard.pieces.iter().filter(|piece| self.islands() > 0 && piece.is_master_copy) {
                let copy = &self.setup.weights[rank].tensors[self.setup.trained[piece.trained].parameter];
                Stream::main(&shard.device)?.convert(&[Conversion::new(flat(copy)?, piece.weights.clone())], None)?;
            }
        }
        if let Some(round) = self.strategy.round() {
            *round.lock() = saved.round;
        }
        self.status.was_used = self.setup.trained.iter().map(|trained| !saved.unused.contains(&trained.name)).collect();
        self.status.restore(saved.steps, saved.last);
        self.learning_rate = saved.learning_rate;
        if let Some((seed, seeds_gpus)) = saved.seed {
            self.seed = seed;
            self.seeds_gpus |= seeds_gpus;
        }
        self.seed_gpus()?;
        self.accumulated = Default::default();
        self.norms.clear();
        let extra = |(name, tensor): (String, Tensor)| Some((name.strip_prefix(EXTRA)?.to_string(), tensor));
        Ok(saved.tensors.into_iter().filter_map(extra).collect())
    }
}
